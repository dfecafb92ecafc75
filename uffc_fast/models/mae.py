"""The masked autoencoder (He et al., CVPR 2022), for 256 px images and a mask of our choosing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast.ops import frozen_linear, frozen_linear_parts
from uffc_fast.settings import check_ranges

SIDE = 256
PATCH = 16
GRID = SIDE // PATCH
_MOMENTS = ((0.485, 0.229), (0.456, 0.224), (0.406, 0.225))


@dataclass(frozen=True)
class MaeConfig:
    """Named as in transformers' `ViTMAEConfig`. The defaults are ViT-B's."""

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    decoder_hidden_size: int = 512
    decoder_num_hidden_layers: int = 8
    decoder_num_attention_heads: int = 16
    decoder_intermediate_size: int = 2048
    layer_norm_eps: float = 1e-12

    def __post_init__(self) -> None:
        check_ranges(self, num_hidden_layers=(1, 64), decoder_num_hidden_layers=(1, 64))


def normalise(image: Tensor) -> Tensor:
    """ImageNet's normalisation, from scalars so that nothing is copied from the host."""
    planes = zip(image.unbind(1), _MOMENTS, strict=True)
    return torch.stack([(plane - mean) / deviation for plane, (mean, deviation) in planes], dim=1)


def denormalise(image: Tensor) -> Tensor:
    """The inverse of `normalise`."""
    return torch.stack([image[:, i] * s + m for i, (m, s) in enumerate(_MOMENTS)], dim=1)


def resize(image: Tensor) -> Tensor:
    """[B, C, H, W] at 256 x 256, with antialiasing."""
    if tuple(image.shape[2:]) == (SIDE, SIDE):
        return image
    return F.interpolate(image, (SIDE, SIDE), mode="bilinear", antialias=True)


def patches(image: Tensor) -> Tensor:
    """[B, C, 256, 256] -> [B, 256, 16 * 16 * C]."""
    cut = image.unflatten(3, (GRID, PATCH)).unflatten(2, (GRID, PATCH))
    return cut.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def unpatch(x: Tensor) -> Tensor:
    """The inverse of `patches`, for three channels."""
    cut = x.reshape(-1, GRID, GRID, PATCH, PATCH, 3)
    return cut.permute(0, 5, 1, 3, 2, 4).reshape(-1, 3, SIDE, SIDE)


def attend(q: Tensor, k: Tensor, v: Tensor, keys: Tensor | None = None) -> Tensor:
    """Attention between [B, heads, tokens, width] tensors, to the tokens where `keys` is true."""
    if not q.is_cpu or q.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(q, k, v, keys)
    # At 257 tokens this is three times as fast as the CPU's fused bfloat16 kernel.
    scores = (q * q.shape[3] ** -0.5) @ k.transpose(2, 3)
    if keys is not None:
        scores += torch.where(keys, 0.0, -torch.inf).to(q.dtype)
    return scores.softmax(3) @ v


class Layer(nn.Module):
    """A transformer layer, with its normalisation before each half."""

    def __init__(self, width: int, heads: int, mlp_width: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, eps)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, eps)
        self.expand = nn.Linear(width, mlp_width)
        self.reduce = nn.Linear(mlp_width, width)

    def split_heads(self, x: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [B, heads, tokens, width / heads]."""
        qkv = frozen_linear_parts(self.attention_norm(x), self.qkv, parts=3)
        return tuple(part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in qkv)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """The rest of the layer, from its input `x` and the heads' outputs."""
        x = frozen_linear(attended.transpose(1, 2).flatten(2), self.project, residual=x)
        return frozen_linear(self.mlp_norm(x), self.expand, self.reduce, residual=x)

    def forward(self, x: Tensor, keys: Tensor | None = None) -> Tensor:
        q, k, v = self.split_heads(x)
        return self.finish(x, attend(q, k, v, keys))


class Mae(nn.Module):
    """The encoder and the decoder. Images are [B, 3, H, W] in [0, 1]."""

    resize = staticmethod(resize)  # of the priors' inputs; an exporter replaces it

    def __init__(self, config: MaeConfig) -> None:
        super().__init__()
        self.config = c = config
        self.digest = ""  # set by whoever loads its weights
        # Whether `priors` may count a mask's patches, on the CPU, to leave the hidden ones out.
        self.drops_hidden_tokens = True
        width, narrow, eps = c.hidden_size, c.decoder_hidden_size, c.layer_norm_eps
        self.embed = nn.Linear(3 * PATCH * PATCH, width)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Buffer(torch.zeros(1, GRID * GRID + 1, width))
        self.layers = nn.ModuleList(
            Layer(width, c.num_attention_heads, c.intermediate_size, eps)
            for _ in range(c.num_hidden_layers)
        )
        self.norm = nn.LayerNorm(width, eps)
        self.decoder_embed = nn.Linear(width, narrow)
        self.mask_token = nn.Parameter(torch.zeros(1, 1, narrow))
        self.decoder_positions = nn.Buffer(torch.zeros(1, GRID * GRID + 1, narrow))
        self.decoder_layers = nn.ModuleList(
            Layer(narrow, c.decoder_num_attention_heads, c.decoder_intermediate_size, eps)
            for _ in range(c.decoder_num_hidden_layers)
        )
        self.decoder_norm = nn.LayerNorm(narrow, eps)
        self.pixels = nn.Linear(narrow, 3 * PATCH * PATCH)

    def tokens(self, image: Tensor) -> Tensor:
        """The class token and the 256 patches of a 256 px image in [0, 1]."""
        x = self.embed(patches(normalise(image)).to(self.embed.weight.dtype))
        return (
            torch.cat((self.class_token.to(x.dtype).expand(x.shape[0], -1, -1), x), dim=1)
            + self.positions
        )

    def features(self, image: Tensor, depths: Sequence[int]) -> list[Tensor]:
        """The encoder's patch features after each of `depths` layers, with nothing hidden."""
        x, found = self.tokens(resize(image)), []
        for depth, layer in enumerate(self.layers[: max(depths)], 1):
            x = layer(x)
            if depth in depths:
                found.append(x[:, 1:])
        return found

    def keep_only_features(self, depth: int) -> None:
        """Free the layers that `features` up to `depth` does not run. Nothing else works then."""
        del self.layers[depth:], self.decoder_layers[:]

    def _decoder_input(self, image: Tensor, hidden: Tensor, visible: int | None) -> Tensor:
        """`hidden` is boolean [B, 256]. At most `visible` patches of any image are not."""
        shown = F.pad(~hidden, (1, 0), value=True)[..., None]
        # Zeroed, so that not even a NaN under a hidden patch reaches the rest.
        x = torch.where(shown, self.tokens(image), 0)
        keys = shown
        if visible is not None:  # the shown tokens first, and the tail cut off
            order = (~shown).byte().argsort(dim=1, stable=True)[:, : visible + 1]
            x, keys = x.take_along_dim(order, 1), shown.take_along_dim(order, 1)
        for layer in self.layers:
            x = layer(x, keys.transpose(1, 2)[:, None])
        x = self.decoder_embed(self.norm(x))
        if visible is not None:
            x = x.new_zeros(*shown.shape[:2], x.shape[2]).scatter(1, order.expand_as(x), x)
        return torch.where(shown, x, self.mask_token) + self.decoder_positions

    def reconstruct(self, image: Tensor, hidden: Tensor, visible: int | None = None) -> Tensor:
        """Every patch's normalised pixels, as `patches` lays them out."""
        x = self._decoder_input(image, hidden, visible)
        for layer in self.decoder_layers:
            x = layer(x)
        return self.pixels(self.decoder_norm(x))[:, 1:]

    def priors(
        self, image: Tensor, mask: Tensor, features: bool, attention_layers: int
    ) -> tuple[Tensor | None, Tensor | None]:
        """The decoder's features [B, D, 16, 16] and its mean attention [B, 256, 256].

        The mask is resized with the image, so every patch that a hole's pixel would bleed into
        is hidden; and those pixels are zeroed before the resize.
        """
        hidden = patches(self.resize(mask)).amax(2) > 0
        inside = patches(self.resize(1 - mask)).amax(2) == 0  # wholly in the hole
        # Asking a GPU for the count would stall it, so there the hidden tokens ride along, masked.
        countable = self.drops_hidden_tokens and hidden.is_cpu and not torch.compiler.is_compiling()
        visible = int((~hidden).sum(1).max()) if countable else None
        x = self._decoder_input(self.resize(torch.where(mask > 0, 0, image)), hidden, visible)
        removed = (inside & ~inside.all(1, keepdim=True))[:, None, None]
        removed = torch.where(removed, -torch.inf, 0.0)
        total = None
        layers = self.decoder_layers if features else self.decoder_layers[:attention_layers]
        for depth, layer in enumerate(layers):
            assert isinstance(layer, Layer)
            q, k, v = layer.split_heads(x)
            if depth < attention_layers:
                scores = (q[:, :, 1:] * q.shape[3] ** -0.5) @ k[:, :, 1:].transpose(2, 3)
                weights = scores.add_(removed.to(x.dtype)).softmax(3)
                share = weights.mean(1).float() / attention_layers
                total = share if total is None else total + share
            x = layer.finish(x, attend(q, k, v))
        grid = self.decoder_norm(x)[:, 1:].unflatten(1, (GRID, GRID)).permute(0, 3, 1, 2)
        return grid if features else None, total

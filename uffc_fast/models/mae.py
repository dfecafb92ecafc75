"""The masked autoencoder (He et al., CVPR 2022), for 256 px images and a mask of our choosing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast.settings import check_ranges

SIDE = 256
PATCH = 16
GRID = SIDE // PATCH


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
    moments = ((0.485, 0.229), (0.456, 0.224), (0.406, 0.225))
    return torch.stack([(image[:, i] - m) / s for i, (m, s) in enumerate(moments)], dim=1)


def resize(image: Tensor) -> Tensor:
    if tuple(image.shape[2:]) == (SIDE, SIDE):
        return image
    return F.interpolate(image, (SIDE, SIDE), mode="bilinear", antialias=True)


def patches(image: Tensor) -> Tensor:
    """[B, C, 256, 256] -> [B, 256, 16 * 16 * C]."""
    cut = image.unflatten(3, (GRID, PATCH)).unflatten(2, (GRID, PATCH))
    return cut.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, eps)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, eps)
        self.expand = nn.Linear(width, inner)
        self.reduce = nn.Linear(inner, width)

    def split_heads(self, x: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [B, heads, tokens, width / heads]."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))
        return qkv.permute(2, 0, 3, 1, 4).unbind()

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.reduce(F.gelu(self.expand(self.mlp_norm(x))))

    def forward(self, x: Tensor, keys: Tensor | None = None) -> Tensor:
        q, k, v = self.split_heads(x)
        return self.finish(x, F.scaled_dot_product_attention(q, k, v, keys))


class Mae(nn.Module):
    def __init__(self, config: MaeConfig) -> None:
        super().__init__()
        self.config = c = config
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
        return torch.cat((self.class_token.expand(len(x), -1, -1), x), dim=1) + self.positions

    def features(self, image: Tensor, depths: Sequence[int]) -> list[Tensor]:
        """The encoder's patch features after each of `depths` layers, with nothing hidden."""
        x, found = self.tokens(resize(image)), []
        for depth, layer in enumerate(self.layers[: max(depths)], 1):
            x = layer(x)
            if depth in depths:
                found.append(x[:, 1:])
        return found

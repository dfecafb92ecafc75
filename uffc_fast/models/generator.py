"""LaMa's generator, with the unit of one's choice."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from uffc_fast import ops
from uffc_fast.errors import InputError
from uffc_fast.models.blocks import FourierBlock, SpatialBlock, can_be_lean, streams
from uffc_fast.models.config import STRIDE, ModelConfig
from uffc_fast.models.equalize import equalize
from uffc_fast.models.layers import ConvNormRelu, ReflectConv2d, Upsample
from uffc_fast.models.mae import Mae
from uffc_fast.models.padding import known_equal
from uffc_fast.models.priors import FrozenMae, Priors
from uffc_fast.ops import Activation
from uffc_fast.ops.dispatch import is_unmodified, uses_reference

Result = TypeVar("Result")


class Encoder(nn.Module):
    """A 7x7 stem of `width` channels, and three halvings that each double them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        down = [ConvNormRelu(width << i, 2 * width << i, 3, stride=2) for i in range(3)]
        self.stages = nn.ModuleList([ConvNormRelu(4, width, 7), *down])

    def forward(
        self, image: Tensor, mask: Tensor, priors: Sequence[Tensor] = (), roomy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The last two stages' activations. `priors` are added to the first three.

        With `roomy`, the backward pass keeps each activation, and so need not rebuild it.
        """
        x: Tensor | Activation = torch.cat((image * (1 - mask), mask), dim=1)
        for stage, prior in itertools.zip_longest(self.stages, priors):
            previous, x = x, stage(x, prior)
            if roomy or prior is not None:  # to rebuild a sum would save nothing
                x = ops.value(x)
        return ops.value(previous), ops.value(x)

    def frozen(self, dtype: torch.dtype) -> list[ops.Comparison] | None:
        """Comparisons that lead to each result of `forward` in turn, from an image and its mask.

        They are in evaluation mode, with the weights held fixed, and keep only sign bits for the
        backward pass. It is None where the fast path cannot serve.
        """
        stages = cast(Sequence[ConvNormRelu], self.stages)
        if not (
            is_unmodified(self, Encoder) and all(is_unmodified(s, ConvNormRelu) for s in stages)
        ):
            return None
        *early, last = [(stage.conv, stage.norm) for stage in stages]
        to_quarter, to_eighth = ops.frozen_chain(early, dtype), ops.frozen_chain([last], dtype)
        return [to_quarter, to_eighth] if to_quarter and to_eighth else None


class Decoder(nn.Module):
    """Three doublings, and a 7x7 head to RGB in [0, 1], which is at least float32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stages = nn.Sequential(*[Upsample(2 * width << i, width << i) for i in (2, 1, 0)])
        self.head = ReflectConv2d(width, 3, 7, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        logits = ops.convolve(self.stages(x), self.head, widen=True)
        return torch.sigmoid(logits.contiguous())


class Generator(nn.Module):
    """The inpainting network that `config` describes.

    Images are [B, 3, H, W] in [0, 1]; masks are [B, 1, H, W], 1 in the hole. H and W are multiples
    of 8, and any other shape raises `InputError`.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.position_size is None:
            config = replace(config, position_size=(config.size // STRIDE,) * 2)
        self.config = config
        block = SpatialBlock if config.unit == "spatial" else FourierBlock
        self.encoder = Encoder(config.width)
        self.blocks = nn.ModuleList(block(config) for _ in range(config.blocks))
        self.decoder = Decoder(config.width)
        self.priors = Priors(config) if config.has_priors else None
        self.frozen = FrozenMae()
        # How many parts the backward pass runs again: first the encoder and what a `lean`
        # block rebuilds, which free the most for their time; then the blocks, and then the decoder.
        self.recompute = 0

    def attach(self, mae: Mae) -> None:
        """Take the priors from `mae`.

        Raises:
            InputError: its decoder has another width, or too few layers.
        """
        config, theirs = self.config, mae.config
        if config.prior_attention > theirs.decoder_num_hidden_layers or (
            config.prior_features and config.mae_width != theirs.decoder_hidden_size
        ):
            raise InputError(
                f"this MAE needs model.mae_width={theirs.decoder_hidden_size} and "
                f"model.prior_attention of at most {theirs.decoder_num_hidden_layers}"
            )
        self.frozen.mae = mae

    def _encode(
        self, image: Tensor, mask: Tensor, features: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The bottleneck, and the prior feature that belongs to it."""
        if self.priors is None or features is None:
            # If it alone runs again, it has the memory that the blocks have freed by then.
            roomy = self.recompute == 1 and is_unmodified(self.encoder, Encoder)
            encode = functools.partial(self.encoder, roomy=True) if roomy else self.encoder
            _, bottleneck = encode(image, mask)
            return bottleneck, None
        _, _, height, width = image.shape
        priors = self.priors(features, height, width)
        _, bottleneck = self.encoder(image, mask, priors.stages)
        return bottleneck, priors.bottleneck

    def _run(self, rank: int, part: Callable[..., Result], *inputs: object) -> Result:
        """`rank` is the part's place in the order of `recompute`."""
        if rank < self.recompute and torch.is_grad_enabled():
            return ops.recomputed(self, part, *inputs)
        return part(*inputs)

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        """The network's raw output, before equalization and compositing."""
        _check(image, mask)
        if known_equal(image.shape[0], 0):
            return image.clone()
        mask = mask.to(image.dtype)
        features = attention = None
        if self.priors is not None:
            features, attention = self.frozen.extract_priors(image, mask, self.config)
        x, prior = self._run(0, self._encode, image, mask, features)
        if self.priors is not None and attention is not None:
            x = self.priors.attend(x, attention, place=0)
        x = x if prior is None else x + prior
        parts = [
            part.contiguous(memory_format=torch.channels_last)
            for part in x.split(streams(self.config), dim=1)
        ]
        lean = self.recompute > 0 and not uses_reference() and all(map(can_be_lean, self.blocks))
        for rank, block in enumerate(self.blocks, start=1):
            if lean and rank >= self.recompute:
                parts = block(*parts, lean=True)
            else:
                parts = self._run(rank, block, *parts)
        x = torch.cat([ops.value(part) for part in parts], dim=1)
        if self.priors is not None and attention is not None:
            x = self.priors.attend(x, attention, place=1)
        return self._run(len(self.blocks) + 1, self.decoder, x)

    def predict(self, image: Tensor, mask: Tensor) -> Tensor:
        """The whole output as the losses see it: equalized, if the model was made so."""
        raw = self(image, mask)
        return equalize(raw, image, mask) if self.config.equalize else raw

    def complete(self, image: Tensor, mask: Tensor) -> Tensor:
        """The image's own pixels outside the hole, and the prediction inside."""
        return torch.where(mask > 0, self.predict(image, mask).clamp(0, 1), image)


def _check(image: Tensor, mask: Tensor) -> None:
    if image.dim() != 4 or image.shape[1] != 3 or mask.shape != image[:, :1].shape:
        raise InputError(
            "the generator takes [B, 3, H, W] and [B, 1, H, W], "
            f"not {list(image.shape)} and {list(mask.shape)}"
        )
    height, width = image.shape[2:]
    if height % STRIDE or width % STRIDE or height < 3 * STRIDE or width < 4 * STRIDE:
        raise InputError(
            f"the generator takes sides that are multiples of {STRIDE}, from 32x24, not "
            f"{width}x{height}; uffc_fast.inpaint takes any size"
        )

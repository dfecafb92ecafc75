"""LaMa's generator, with the unit of one's choice."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from uffc_fast import ops
from uffc_fast.errors import InputError
from uffc_fast.models import config as configs
from uffc_fast.models.blocks import FourierBlock, SpatialBlock, streams
from uffc_fast.models.config import STRIDE, ModelConfig
from uffc_fast.models.equalize import equalize
from uffc_fast.models.layers import Conv, ConvNormRelu, Upsample
from uffc_fast.ops import Activation
from uffc_fast.ops.primitives import wide
from uffc_fast.settings import updated


class Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        down = [ConvNormRelu(width << i, 2 * width << i, 3, stride=2) for i in range(3)]
        self.stages = nn.ModuleList([ConvNormRelu(4, width, 7), *down])

    def forward(self, image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The last two stages' activations."""
        x: Tensor | Activation = torch.cat((image * (1 - mask), mask), dim=1)
        for stage in self.stages:
            previous, x = x, stage(x)
        return ops.value(previous), ops.value(x)


class Decoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.stages = nn.Sequential(*[Upsample(2 * width << i, width << i) for i in (2, 1, 0)])
        self.head = Conv(width, 3, 7, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.head(self.stages(x)).contiguous()
        assert self.head.bias is not None
        return torch.sigmoid(logits.to(wide(logits.dtype)) + self.head.bias[:, None, None])


class Generator(nn.Module):
    """Images are [B, 3, H, W] in [0, 1]; masks are [B, 1, H, W], 1 in the hole."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.position_size is None:
            config = replace(config, position_size=(config.size // STRIDE,) * 2)
        self.config = config
        block = SpatialBlock if config.unit == "spatial" else FourierBlock
        self.encoder = Encoder(config.width)
        self.blocks = nn.ModuleList(block(config) for _ in range(config.blocks))
        self.decoder = Decoder(config.width)
        # How many parts the backward pass runs again: blocks first, then the encoder, then the
        # decoder.
        self.recompute = 0

    def _run(self, rank: int, part: nn.Module, *inputs: Any) -> Any:
        if rank < self.recompute and torch.is_grad_enabled():
            return ops.recomputed(part, *inputs)
        return part(*inputs)

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        """The network's raw output, before equalization and compositing."""
        _check(image, mask)
        x = self._run(len(self.blocks), self.encoder, image, mask.to(image.dtype))[1]
        parts = [
            part.contiguous(memory_format=torch.channels_last)
            for part in x.split(streams(self.config), dim=1)
        ]
        for rank, block in enumerate(self.blocks):
            parts = self._run(rank, block, *parts)
        x = torch.cat(parts, dim=1)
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


def create_model(preset: str = "uffc", **overrides: Any) -> Generator:
    """A new generator. `overrides` are fields of `ModelConfig`, such as `width` and `blocks`."""
    return Generator(updated(configs.preset(preset), overrides))

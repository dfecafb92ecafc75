"""Prior features and prior attention from a frozen MAE (Cao, Dong and Fu, ECCV 2022)."""

import contextlib
import copy
import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast import ops
from uffc_fast.errors import InputError
from uffc_fast.models.config import ModelConfig
from uffc_fast.models.layers import BatchNorm
from uffc_fast.models.mae import GRID, PATCH, Mae
from uffc_fast.models.padding import known_equal
from uffc_fast.ops import Activation


class FrozenMae:
    """Holds the MAE outside the module tree: it is not saved or trained with a model."""

    def __init__(self) -> None:
        self.mae: Mae | None = None

    def __deepcopy__(self, _: object) -> "FrozenMae":
        """A copy shares the weights' memory, but is moved and cast on its own."""
        twin = FrozenMae()
        if self.mae is not None:
            shared = {id(p): nn.Parameter(p.data, p.requires_grad) for p in self.mae.parameters()}
            twin.mae = copy.deepcopy(self.mae, shared)
        return twin

    @torch.no_grad()
    def extract_priors(
        self, image: Tensor, mask: Tensor, config: ModelConfig
    ) -> tuple[Tensor | None, Tensor | None]:
        """The features and the attention of `Mae.priors`, each if `config` asks for it.

        Raises:
            InputError: no MAE has been attached.
        """
        if self.mae is None:
            raise InputError("this model has no MAE; make it with create_model or load")
        if self.mae.positions.device != image.device:
            self.mae.to(image.device)
        with contextlib.ExitStack() as stack:
            if self.mae.positions.dtype != torch.float32:  # it has been cast beforehand
                stack.enter_context(torch.autocast(image.device.type, enabled=False))
            return self.mae.priors(image, mask, config.prior_features, config.prior_attention)


class GatedUpsample(nn.Module):
    """A transposed convolution to twice the size, with a gated linear unit, BatchNorm and ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose2d(inputs, 2 * outputs, kernel_size=4, stride=2, padding=1)
        self.conv.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.norm = BatchNorm(outputs)

    def forward(self, x: Tensor | Activation) -> Activation:
        channels_last = ops.convolve(x, self.conv).permute(0, 2, 3, 1)
        gated = F.glu(channels_last).permute(0, 3, 1, 2)
        return ops.norm_relu(gated, self.norm)


class PriorFeatures(NamedTuple):
    """What is added to the encoder's activations."""

    stages: list[Tensor]  # for the first three, from the stem on
    bottleneck: Tensor


def _centres(count: int, like: Tensor) -> Tensor:
    """Of `count` equal cells between -1 and 1."""
    return ((2 * torch.arange(count, device=like.device) + 1) / count - 1).to(like.dtype)


def _rounded_up(side: int, step: int) -> int:
    return (side + step - 1) // step * step


class Priors(nn.Module):
    """The trained part of the priors. Every scale starts at 0, where they change nothing."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.prior_features:
            widths = [config.mae_width + 2, *(config.width << i for i in (3, 2, 1, 0))]
            self.blocks = nn.ModuleList(GatedUpsample(*pair) for pair in itertools.pairwise(widths))
            self.feature_scales = nn.Parameter(torch.zeros(4))
        if config.prior_attention:
            self.attention_scales = nn.Parameter(torch.zeros(2))

    def forward(self, features: Tensor, height: int, width: int) -> PriorFeatures:
        """Enlarge the MAE's [B, D, 16, 16] `features`, for an image of that size."""
        rows, columns = (height + PATCH - 1) // PATCH, (width + PATCH - 1) // PATCH
        features = features.to(self.feature_scales.dtype)
        grid = F.interpolate(features, (rows, columns), mode="bilinear")
        down, across = torch.meshgrid(_centres(rows, grid), _centres(columns, grid), indexing="ij")
        coordinates = torch.stack((down, across)).expand(grid.shape[0], -1, -1, -1)
        x: Tensor | Activation = torch.cat((grid, coordinates), dim=1)
        found = []
        strides = (8, 4, 2, 1)
        for block, scale, stride in zip(self.blocks, self.feature_scales, strides, strict=True):
            x = block(x)
            found.append(scale * ops.value(x)[:, :, : height // stride, : width // stride])
        bottleneck, quarter, half, full = found
        return PriorFeatures(stages=[full, half, quarter], bottleneck=bottleneck)

    def attend(self, x: Tensor, attention: Tensor, place: int) -> Tensor:
        """Add to `x` its patches mixed by `attention`. `place` is 0 before the body and 1 after."""
        _, _, height, width = x.shape
        fitted_height, fitted_width = _rounded_up(height, 2 * GRID), _rounded_up(width, 2 * GRID)
        if known_equal(fitted_height, height) and known_equal(fitted_width, width):
            mixed = ops.aggregate(x, attention)
        else:
            fitted = F.interpolate(x, (fitted_height, fitted_width), mode="bilinear")
            mixed = F.interpolate(
                ops.aggregate(fitted, attention), (height, width), mode="bilinear"
            )
        return x + self.attention_scales[place] * mixed.to(x.dtype)

"""Prior features and prior attention from a frozen MAE (Cao, Dong and Fu, ECCV 2022)."""

import contextlib
import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast import ops
from uffc_fast.errors import InputError
from uffc_fast.models.config import ModelConfig
from uffc_fast.models.layers import BatchNorm
from uffc_fast.models.mae import GRID, PATCH, Mae
from uffc_fast.ops import Activation, portable


class Frozen:
    """Holds the MAE outside the module tree: it is not saved or trained with a model."""

    def __init__(self) -> None:
        self.mae: Mae | None = None

    def __deepcopy__(self, _: Any) -> "Frozen":
        """A copy shares the weights' memory, but is moved and cast on its own."""
        twin = Frozen()
        if self.mae is not None:
            shared = {id(p): nn.Parameter(p.data, p.requires_grad) for p in self.mae.parameters()}
            twin.mae = copy.deepcopy(self.mae, shared)
        return twin

    @torch.no_grad()
    def look(
        self, image: Tensor, mask: Tensor, config: ModelConfig
    ) -> tuple[Tensor | None, Tensor | None]:
        if self.mae is None:
            raise InputError("this model has no MAE; make it with create_model or load")
        if self.mae.positions.device != image.device:
            self.mae.to(image.device)
        own_precision = self.mae.positions.dtype != torch.float32
        with (
            torch.autocast(image.device.type, enabled=False)
            if own_precision
            else contextlib.nullcontext()
        ):
            return self.mae.priors(image, mask, config.prior_features, config.prior_attention)


class GatedUpsample(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose2d(inputs, 2 * outputs, 4, 2, 1)
        self.conv.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.norm = BatchNorm(outputs)

    def forward(self, x: Tensor | Activation) -> Activation:
        y = ops.convolve(x, self.conv)
        return ops.norm_relu(F.glu(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), self.norm)


def _centres(count: int, like: Tensor) -> Tensor:
    return ((2 * torch.arange(count, device=like.device) + 1) / count - 1).to(like.dtype)


class Priors(nn.Module):
    """Every scalar starts at 0, where the generator is exactly the plain one."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.prior_features:
            widths = [config.mae_width + 2, *(config.width << i for i in (3, 2, 1, 0))]
            self.blocks = nn.ModuleList(GatedUpsample(*pair) for pair in itertools.pairwise(widths))
            self.feature_scales = nn.Parameter(torch.zeros(4))
        if config.prior_attention:
            self.attention_scales = nn.Parameter(torch.zeros(2))

    def forward(self, features: Tensor, size: Sequence[int]) -> list[Tensor]:
        """What to add to the encoder's activations, from the bottleneck's to the stem's."""
        rows, columns = ((side + PATCH - 1) // PATCH for side in size)
        grid = F.interpolate(
            features.to(self.feature_scales.dtype), (rows, columns), mode="bilinear"
        )
        down, across = torch.meshgrid(_centres(rows, grid), _centres(columns, grid), indexing="ij")
        coordinates = torch.stack((down, across)).expand(grid.shape[0], -1, -1, -1)
        x: Tensor | Activation = torch.cat((grid, coordinates), dim=1)
        found = []
        for block, scale, stride in zip(
            self.blocks, self.feature_scales, (8, 4, 2, 1), strict=True
        ):
            x = block(x)
            found.append(scale * ops.value(x)[:, :, : size[0] // stride, : size[1] // stride])
        return found

    def attend(self, x: Tensor, attention: Tensor, place: int) -> Tensor:
        size = tuple(x.shape[2:])
        fitted = tuple((side + 2 * GRID - 1) // (2 * GRID) * (2 * GRID) for side in size)
        if not portable.is_exporting() and fitted == size:
            mixed = ops.aggregate(x, attention)
        else:
            mixed = ops.aggregate(F.interpolate(x, fitted, mode="bilinear"), attention)
            mixed = F.interpolate(mixed, size, mode="bilinear")
        return x + self.attention_scales[place] * mixed.to(x.dtype)

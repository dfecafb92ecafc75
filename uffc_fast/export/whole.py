"""What an exported graph computes: from a picture of any size and its mask to the composite."""

import copy

import torch
from torch import Tensor, nn

from uffc_fast.models.blocks import FourierLayer
from uffc_fast.models.config import STRIDE
from uffc_fast.models.generator import Generator
from uffc_fast.models.padding import mirrored
from uffc_fast.models.units import FourierUnit, UnbiasedFourierUnit
from uffc_fast.ops import reference
from uffc_fast.ops.uffc import sized_for


class _PortableUnit(nn.Module):
    """The literal steps of `unit`, with the transforms of `fourier`."""

    def __init__(self, unit: FourierUnit | UnbiasedFourierUnit, fourier: reference.Fourier) -> None:
        super().__init__()
        self.unit = unit
        self.fourier = fourier

    def forward(self, x: Tensor) -> Tensor:
        unit = self.unit
        if isinstance(unit, FourierUnit):
            return reference.ffc_unit(x, unit.conv, unit.norm, self.fourier)
        return reference.unbiased_unit(x, sized_for(x, unit.weights()), unit.adaclip, self.fourier)


class Whole(nn.Module):
    """Padding, a float32 copy of `model` that transforms with `fourier`, and the composite."""

    def __init__(self, model: Generator, fourier: reference.Fourier) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu().float()
        for layer in list(self.model.modules()):
            if isinstance(layer, FourierLayer):
                assert isinstance(layer.unit, FourierUnit | UnbiasedFourierUnit)
                layer.unit = _PortableUnit(layer.unit, fourier)
        self.mae = self.model.frozen.mae  # as a child, so that its weights are exported
        if self.mae is not None:
            self.mae.cpu().float()
            self.mae.drops_hidden_tokens = False  # their number would be that of the example
        self.eval().requires_grad_(False)

    def example_bottleneck(self) -> tuple[int, int]:
        """A size at which no position map fits as it is, so that a trace resamples them."""
        assert self.model.config.position_size is not None
        rows, _ = self.model.config.position_size
        return 11 if rows == 10 else 10, 14

    def example(self) -> tuple[Tensor, Tensor]:
        """An image and a mask that take no short cut, and so stand for any."""
        height, width = (STRIDE * side - 3 for side in self.example_bottleneck())
        return torch.zeros(2, 3, height, width), torch.zeros(2, 1, height, width)

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        _, _, height, width = image.shape
        result = self.model.complete(mirrored(image), mirrored((mask > 0.5).float()))
        return result[:, :, :height, :width]

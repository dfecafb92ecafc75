"""The Fourier units in operations that export with sizes left open.

ONNX Runtime's own DFT fails on a real inverse of unknown length, so these are matrix products.
"""

import math

import torch
from torch import Tensor, nn

from uffc_fast.models.blocks import FourierLayer
from uffc_fast.models.generator import Generator
from uffc_fast.models.units import FourierUnit, UnbiasedFourierUnit
from uffc_fast.ops import reference
from uffc_fast.ops.uffc import sized_for


def _waves(count: int, length: int) -> tuple[Tensor, Tensor]:
    """Orthonormal cosines and sines, [count, length]. Phases are reduced as integers."""
    phase = torch.arange(count)[:, None] * torch.arange(length)
    size = torch.scalar_tensor(length, dtype=torch.float32)
    angle = (phase - phase // length * length) * (2 * math.pi / size)
    return angle.cos() * size.rsqrt(), angle.sin() * size.rsqrt()


class PortableFourier(reference.Fourier):
    """The transforms as matrix products, and the roll as a gather."""

    def spectrum(self, x: Tensor) -> Tensor:
        _, _, height, width = x.shape
        cos, sin = _waves(width // 2 + 1, width)
        real, imaginary = x @ cos.T, x @ -sin.T
        cos, sin = _waves(height, height)
        parts = (cos @ real + sin @ imaginary, cos @ imaginary - sin @ real)
        return torch.stack(parts, dim=2).flatten(1, 2)

    def image(self, spectrum: Tensor, height: int, width: int) -> Tensor:
        real, imaginary = spectrum[:, 0::2], spectrum[:, 1::2]
        cos, sin = _waves(height, height)
        real, imaginary = cos @ real - sin @ imaginary, cos @ imaginary + sin @ real
        columns = spectrum.shape[3]
        cos, sin = _waves(columns, width)
        column = torch.arange(columns)[:, None]
        copies = torch.where((column == 0) | (2 * column == width), 1.0, 2.0)
        return real @ (copies * cos) - imaginary @ (copies * sin)

    def roll_rows(self, x: Tensor, shift: int) -> Tensor:
        height = x.shape[-2]
        source = torch.arange(height) + (height - shift)
        return x.index_select(-2, source - source // height * height)


class _PortableUnit(nn.Module):
    def __init__(self, unit: FourierUnit | UnbiasedFourierUnit) -> None:
        super().__init__()
        self.unit = unit

    def forward(self, x: Tensor) -> Tensor:
        unit, fourier = self.unit, PortableFourier()
        if isinstance(unit, FourierUnit):
            return reference.ffc_unit(x, unit.conv, unit.norm, fourier)
        return reference.unbiased_unit(x, sized_for(x, unit.weights()), unit.adaclip, fourier)


def make_portable(model: Generator) -> None:
    """Replace every Fourier unit of `model`, in place, by its portable form."""
    for layer in list(model.modules()):
        if isinstance(layer, FourierLayer):
            assert isinstance(layer.unit, FourierUnit | UnbiasedFourierUnit)
            layer.unit = _PortableUnit(layer.unit)

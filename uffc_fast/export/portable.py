"""Steps that ONNX's runtimes get wrong at sizes left open, as matrix products.

ONNX Runtime's DFT fails on a real inverse of unknown length, and the antialiased resizing of
OpenVINO and OpenCV is not PyTorch's.
"""

import math

import torch
from torch import Tensor

from uffc_fast.models.mae import SIDE
from uffc_fast.ops import reference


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
        copies = 1 + (column * (width - 2 * column)).clamp(max=1).float()  # 2, but 1 at both ends
        return real @ (copies * cos) - imaginary @ (copies * sin)

    def roll_rows(self, x: Tensor, shift: int) -> Tensor:
        height = x.shape[-2]
        source = torch.arange(height) + (height - shift)
        return x.index_select(-2, source - source // height * height)


def _triangles(length: int) -> Tensor:
    """[SIDE, length]: antialiased linear interpolation. Whole numbers keep its zeros exact."""
    size = torch.scalar_tensor(length, dtype=torch.float32)
    old = (2 * torch.arange(length).float() + 1) * SIDE
    new = (2 * torch.arange(SIDE).float()[:, None] + 1) * size
    weights = (2 * size.clamp(min=SIDE) - (old - new).abs()).relu()
    return weights / weights.sum(1, keepdim=True)


def resize(image: Tensor) -> Tensor:
    """As the MAE's `resize`."""
    _, _, height, width = image.shape
    return _triangles(height) @ (image @ _triangles(width).T)

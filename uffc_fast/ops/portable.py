"""The FFTs and the roll in operations that export to ONNX with sizes left open.

ONNX Runtime's own DFT fails on a real inverse of unknown length, so these are matrix products.
"""

import math

import torch
from torch import Tensor


def is_exporting() -> bool:
    """PyTorch 2.11 answers its own function of this name with True under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def _waves(count: int, length: int) -> tuple[Tensor, Tensor]:
    """Orthonormal cosines and sines, [count, length]. Phases are reduced as integers."""
    phase = torch.arange(count)[:, None] * torch.arange(length)
    size = torch.scalar_tensor(length, dtype=torch.float32)
    angle = (phase - phase // length * length) * (2 * math.pi / size)
    return angle.cos() * size.rsqrt(), angle.sin() * size.rsqrt()


def spectrum(x: Tensor) -> Tensor:
    cos, sin = _waves(x.shape[3] // 2 + 1, x.shape[3])
    real, imaginary = x @ cos.T, x @ -sin.T
    cos, sin = _waves(x.shape[2], x.shape[2])
    parts = (cos @ real + sin @ imaginary, cos @ imaginary - sin @ real)
    return torch.stack(parts, dim=2).flatten(1, 2)


def image(spectrum: Tensor, size: torch.Size) -> Tensor:
    real, imaginary = spectrum[:, 0::2], spectrum[:, 1::2]
    cos, sin = _waves(size[0], size[0])
    real, imaginary = cos @ real - sin @ imaginary, cos @ imaginary + sin @ real
    cos, sin = _waves(spectrum.shape[3], size[1])
    column = torch.arange(spectrum.shape[3])[:, None]
    copies = torch.where((column == 0) | (2 * column == size[1]), 1.0, 2.0)
    return real @ (copies * cos) - imaginary @ (copies * sin)


def roll(x: Tensor, shift: int, dim: int) -> Tensor:
    size = x.shape[dim]
    source = torch.arange(size) + (size - shift)
    return x.index_select(dim, source - source // size * size)

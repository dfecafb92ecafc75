"""The real FFTs of small planes, by the passes."""

import math

import torch
from torch import Tensor

from uffc_fast.ops.backends.cpu import passes

_LONGEST_SIDES = 640  # height plus width. Their cost grows with that, and a true FFT's hardly does


def takes(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Whether the passes can go from `like` to `dtype`, for an image of `shape`, and gain by it."""
    _, height, width, channels = shape
    return passes.takes(like, channels, dtype) and height + width <= _LONGEST_SIDES


def _planes(shape: tuple[int, ...], scale: float, paired: float) -> object:
    _, height, width, _ = shape
    return passes.module().Planes(*shape, scale / math.sqrt(height * width), paired)


def spectrum(x: Tensor, dtype: torch.dtype, scale: float, adjoint: bool) -> Tensor:
    """`Primitives.spectrum`."""
    batch, height, width, channels = x.shape
    out = x.new_empty(batch, height, width // 2 + 1, 2 * channels, dtype=dtype)
    addresses = passes.Addresses()
    planes = _planes(x.shape, scale, 2 if adjoint else 1)
    threads = torch.get_num_threads()
    passes.module().to_spectrum(planes, addresses.image(x), addresses.image(out), threads)
    return out


def image(
    spectrum: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    scale: float,
    adjoint: bool,
    addend: Tensor | None,
) -> Tensor:
    """`Primitives.image`, for an image of `shape`."""
    out, addresses = spectrum.new_empty(shape, dtype=dtype), passes.Addresses()
    planes = _planes(shape, scale, 0.5 if adjoint else 1)
    images = addresses.image(spectrum), addresses.image(addend, shape), addresses.image(out)
    passes.module().from_spectrum(planes, *images, torch.get_num_threads())
    return out

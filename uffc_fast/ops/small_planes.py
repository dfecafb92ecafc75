"""LaMa's unit as five matrix products, for inference in float16 on a card.

A small plane's Fourier transform is cheaper as a product with cosines and sines than as cuFFT's
float32 planes, with a pass on either side. The unit's 1x1 convolution does not care how the bins
are ordered, so they stay as the products leave them: for each frequency k of the rows up to half
the height, the columns of +k, then those of -k, each with its real parts before its imaginary ones.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops import backends
from uffc_fast.ops.backends.protocol import Epilogue, Geometry
from uffc_fast.ops.constants import constant, derived, is_constant
from uffc_fast.ops.dispatch import needs_grad, uses_reference

_LONGEST_SIDE = 160  # of a plane. The products grow faster than the passes that they replace
_ALIGNMENT = 8  # elements between a matrix's rows, for the tensor cores


def suits(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether `unit` gains on [B, C, H, W] in `dtype`. bfloat16 would not bear its roundings."""
    if uses_reference() or needs_grad(x) or not is_constant(weight):
        return False
    half = x.is_cuda and x.dtype == weight.dtype == dtype == torch.float16
    return half and weight.shape[-1] == 1 and max(x.shape[2:]) <= _LONGEST_SIDE


def _waves(length: int) -> tuple[Tensor, Tensor, Tensor]:
    """[frequencies, length] cosines and sines, and whether each frequency k differs from -k."""
    frequencies = torch.arange(length // 2 + 1, device="cpu")
    positions = torch.arange(length, dtype=torch.float64, device="cpu")
    angles = frequencies[:, None] * positions * (2 * math.pi / length)
    return angles.cos(), angles.sin(), 2 * frequencies % length != 0


def _divisor(length: int) -> float:
    """One axis's share of what the spectrum is divided by, so that its DC bin cannot overflow.

    It is a power of two, so that few biases are ever divided and kept.
    """
    return 1.0 if length <= 32 else 2.0 if length <= 128 else 4.0


def _both_ways(
    matrix: Tensor, counted: Tensor, length: int, like: tuple[torch.device, torch.dtype]
) -> tuple[Tensor, ...]:
    """The orthonormal transform by `matrix`, and its inverse, in which each row is `counted`."""
    forward = matrix / (math.sqrt(length) * _divisor(length))
    inverse = (matrix * counted[:, None]).T * (_divisor(length) / math.sqrt(length))

    def aligned(each: Tensor) -> Tensor:
        _, columns = each.shape
        return F.pad(each, (0, -columns % _ALIGNMENT)).contiguous().to(*like)[:, :columns]

    return aligned(forward), aligned(inverse)


# Never dropped, since a CUDA graph may hold their addresses. All the lengths take 17 MiB.
@functools.cache
def _down(height: int, like: tuple[torch.device, torch.dtype]) -> tuple[Tensor, ...]:
    """From rows to (frequency, cosine or sine)."""
    cosine, sine, is_paired = _waves(height)
    counted = torch.where(is_paired, 1.0, 0.5)  # +k and -k are then the same row, held twice
    matrix = torch.stack((cosine, sine), dim=1).flatten(0, 1)
    return _both_ways(matrix, counted.repeat_interleave(2), height, like)


@functools.cache
def _across(width: int, like: tuple[torch.device, torch.dtype]) -> tuple[Tensor, ...]:
    """From (cosine or sine, column) to (+k or -k, frequency, real or imaginary)."""
    cosine, sine, is_paired = _waves(width)
    by_sign = [
        torch.stack(
            (torch.cat((cosine, -sign * sine), 1), torch.cat((-sine, -sign * cosine), 1)), 1
        )
        for sign in (1, -1)
    ]
    counted = torch.where(is_paired, 2.0, 1.0).repeat_interleave(2).repeat(2)
    return _both_ways(torch.cat(by_sign).flatten(0, 1), counted, width, like)


def _parts_apart(x: Tensor, dim: int) -> Tensor:
    """Interleaved real and imaginary parts along `dim`, as all the real and then the others."""
    return x.unflatten(dim, (-1, 2)).transpose(dim, dim + 1).flatten(dim, dim + 1)


def _times(matrix: Tensor, x: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(x), -1, -1), x)


def unit(x: Tensor, weight: Tensor, bias: Tensor, residual: bool) -> Tensor:
    """The inverse FFT of ReLU(conv(the FFT of the image `x`) + `bias`), by a constant `weight`.

    With `residual` that is added to `x`, in place.
    """
    batch, height, width, channels = x.shape
    down, up = _down(height, (x.device, x.dtype))
    across, back = _across(width, (x.device, x.dtype))
    divisor = _divisor(height) * _divisor(width)
    apart = derived(
        weight, "apart", lambda: constant(_parts_apart(_parts_apart(weight, 0), 1).clone())
    )
    divided = derived(weight, divisor, lambda: _parts_apart(bias.view(-1), 0) / divisor)

    rows = x.view(batch, height, -1)
    bins = _times(across, _times(down, rows).view(-1, 2 * width, channels))
    spectrum = bins.view(batch, -1, width // 2 + 1, 2 * channels)
    epilogue = Epilogue(bias=divided, relu=True)
    spectrum = backends.primitives(x).convolve(spectrum, apart, None, Geometry(), epilogue)
    halfway = _times(back, spectrum.view(bins.shape)).view(batch, -1, width * channels)
    if residual:
        return rows.baddbmm_(up.expand(batch, -1, -1), halfway).view(x.shape)
    return _times(up, halfway).view(x.shape)

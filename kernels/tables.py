"""A small plane's Fourier transform as products with tables of waves, one axis at a time.

The passes that stand on either side of cuFFT can then do its work themselves, on the tensor cores.
Between them lies the *halfway* image, [B, H, W, C]: each row's real transform, as its DC value and
then the real and imaginary parts of each frequency, without those that are always zero.

Operands are float16. Each tile is divided by its *unit*, a power of two, so nothing overflows or
vanishes. The halfway image keeps a unit for each pixel and program across the channels.
"""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.launch import device_function, load_float32

STEP = 32  # entries of an axis that a program takes or gives at once
LONGEST_SIDE = 128  # of a plane. The products grow faster than the passes that they replace
_STEP = tl.constexpr(STEP)


def _laid_out(matrices: Tensor, device: torch.device) -> Tensor:
    spare = -matrices.shape[-1] % STEP
    padded = F.pad(matrices, (0, spare, 0, spare))
    return padded.contiguous().to(device, torch.float16)


def _waves(length: int) -> Tensor:
    return torch.fft.fft(torch.eye(length, dtype=torch.float64, device="cpu"))


# Never dropped, since a CUDA graph may hold their addresses. All the lengths take 15 MiB.
@functools.cache
def for_rows(width: int, inverse: bool, device: torch.device) -> Tensor:
    """[1, outputs, inputs], between a row of an image and one of the halfway image."""
    parts = torch.view_as_real(_waves(width)).mT.flatten(0, 1)
    forward = torch.cat((parts[:1], parts[2 : width + 1]))[None]
    return _laid_out(forward.mT if inverse else forward, device)


@functools.cache
def for_columns(height: int, inverse: bool, device: torch.device) -> Tensor:
    """[3, outputs, inputs], between the halfway image and the spectrum.

    Gauss's three products make a complex one. They take re + im, im and re, in that order.
    """
    waves = _waves(height)
    re, im = waves.real, -waves.imag if inverse else waves.imag
    return _laid_out(torch.stack((re, -re - im, im - re)), device)


@device_function
def _unit(magnitudes: tl.tensor) -> tl.tensor:
    """The power of two that brings the largest of them between 2^14 and 2^15."""
    peak = tl.maximum(tl.max(magnitudes), 1e-30)
    exponent = peak.to(tl.int32, bitcast=True) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True) * 2.0**-14


@device_function
def _in_units(v: tl.tensor, unit: tl.tensor) -> tl.tensor:
    return (v * (1 / unit)).to(tl.float16)


@device_function
def _block(
    table: tl.tensor, part: tl.constexpr, first_out: tl.tensor, first_in: tl.tensor, length: int
) -> tl.tensor:
    side, i = tl.cdiv(length, _STEP) * _STEP, tl.arange(0, _STEP)
    first_in = tl.multiple_of(first_in, _STEP)
    return tl.load(table + (part * side + first_out + i[:, None]) * side + first_in + i[None, :])


@device_function
def along_row(
    v: tl.tensor, table: tl.tensor, first_out: tl.tensor, first_in: tl.tensor, width: int
) -> tl.tensor:
    """What the entries `v` of a row, from `first_in` on, add to the outputs from `first_out` on."""
    unit = _unit(tl.abs(v))
    return tl.dot(_block(table, 0, first_out, first_in, width), _in_units(v, unit)) * unit


@device_function
def along_column(
    re: tl.tensor,
    im: tl.tensor,
    table: tl.tensor,
    first_out: tl.tensor,
    first_in: tl.tensor,
    height: int,
) -> tuple:
    """`along_row` for the complex entries of a column."""
    unit = _unit(tl.abs(re) + tl.abs(im))
    both = tl.dot(_block(table, 0, first_out, first_in, height), _in_units(re + im, unit))
    return (
        tl.dot(_block(table, 1, first_out, first_in, height), _in_units(im, unit), both) * unit,
        tl.dot(_block(table, 2, first_out, first_in, height), _in_units(re, unit), both) * unit,
    )


@device_function
def _in_halfway(pixel: tl.tensor, exists: tl.tensor, C: tl.constexpr, BC: tl.constexpr) -> tuple:
    """Offsets and mask of this program's channels, and the offsets of their units."""
    c = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    unit_at = pixel * ((C + BC - 1) // BC) + tl.program_id(1)
    return pixel[:, None] * C + c, exists[:, None] & (c < C), unit_at


@device_function
def load_halfway(
    halfway: tl.tensor,
    units: tl.tensor,
    pixel: tl.tensor,
    exists: tl.tensor,
    C: tl.constexpr,
    BC: tl.constexpr,
) -> tl.tensor:
    """This program's channels of each `pixel` in float32, or zeros unless it `exists`."""
    at, inside, unit_at = _in_halfway(pixel, exists, C, BC)
    return load_float32(halfway + at, inside) * load_float32(units + unit_at, exists)[:, None]


@device_function
def store_halfway(
    v: tl.tensor,
    halfway: tl.tensor,
    units: tl.tensor,
    pixel: tl.tensor,
    exists: tl.tensor,
    C: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """The inverse of `load_halfway`."""
    at, inside, unit_at = _in_halfway(pixel, exists, C, BC)
    unit = _unit(tl.abs(v))
    tl.store(units + unit_at, unit, exists)
    tl.store(halfway + at, _in_units(v, unit), inside)

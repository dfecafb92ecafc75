"""The passes on either side of cuFFT.

Two real channels a and b go through one complex FFT as a + ib. That is the same arithmetic as two
real FFTs, and it avoids both faults of the real inverse: PyTorch clones its input, and cuFFT leaves
its result undefined unless that input is Hermitian. *Planes* are float32 [B, ceil(C / 2), H, W, 2].

Each pass changes the layout and does the elementwise work that falls there:

    to_planes    image -> planes        range statistics, or the clip's gate and the logit's sum
    untangle     planes -> spectrum     scaling, column weights, removal of the mean
    tangle       spectrum -> planes     scaling, column weights, Hermitian projection
    from_planes  planes -> image        skip and AdaClip, or the input gradient
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.launch import device_function, kernel, tile

_PIXELS = 64
_CHANNELS = 64


@device_function
def _image_tile(pixels: int, C: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr) -> Any:
    """This program's image, and offsets and masks in the image [BP, BC] and in its planes."""
    blocks = tl.cdiv(pixels, BP)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    p = tl.program_id(0) % blocks * BP + tl.arange(0, BP)
    c = tl.program_id(1) * BC + tl.arange(0, BC)
    pair = tl.program_id(1) * (BC // 2) + tl.arange(0, BC // 2)
    at = (image * pixels + p)[:, None] * C + c[None, :]
    inside = (p < pixels)[:, None] & (c < C)[None, :]
    plane_at, in_plane = _plane_tile(image, pair, p, p < pixels, pixels, C)
    return image, at, inside, plane_at, in_plane


@device_function
def _plane_tile(
    image: tl.tensor, pair: tl.tensor, p: tl.tensor, valid: tl.tensor, pixels: int, C: tl.constexpr
) -> Any:
    """Offsets and mask [pairs, positions, 2]."""
    start = (image * ((C + 1) // 2) + pair)[:, None] * pixels + p[None, :]
    inside = (pair < (C + 1) // 2)[:, None] & valid[None, :]
    return start[:, :, None] * 2 + tl.arange(0, 2)[None, None, :], inside[:, :, None]


@device_function
def _sigmoid(logit: tl.tensor, sign: tl.constexpr) -> Any:
    return tl.sigmoid(sign * tl.load(logit).to(tl.float32))


@kernel
def _to_planes(
    x: tl.tensor,
    change: tl.tensor,
    planes: tl.tensor,
    partials: tl.tensor,
    pixels: int,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    _, at, inside, plane_at, in_plane = _image_tile(pixels, C, BP, BC)
    v = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if partials is not None:
        partials += (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * 3
        if change is None:
            tl.store(partials + 1, tl.min(tl.where(inside, v, float("inf"))))
            tl.store(partials + 2, tl.max(tl.where(inside, v, float("-inf"))))
        else:
            moved = tl.load(change + at, inside, other=0.0).to(tl.float32)
            v = tl.where(moved == moved, v, 0.0)
            tl.store(partials + 1, tl.sum(tl.where(moved == moved, v * moved, 0.0)))
        tl.store(partials, tl.sum(v))
    tl.store(planes + plane_at, tl.permute(tl.reshape(v, (BP, BC // 2, 2)), (1, 0, 2)), in_plane)


@device_function
def _reduce(partials: tl.tensor, count: int, RANGE: tl.constexpr) -> Any:
    """One image's partial results: the sum, then the minimum and maximum or a second sum."""
    total = tl.zeros((256,), tl.float32)
    second = tl.full((256,), float("inf") if RANGE else 0.0, tl.float32)
    third = tl.full((256,), float("-inf"), tl.float32)
    for start in range(0, count, 256):
        i = start + tl.arange(0, 256)
        total += tl.load(partials + 3 * i, i < count, other=0.0)
        if RANGE:
            second = tl.minimum(second, tl.load(partials + 3 * i + 1, i < count, float("inf")))
            third = tl.maximum(third, tl.load(partials + 3 * i + 2, i < count, float("-inf")))
        else:
            second += tl.load(partials + 3 * i + 1, i < count, other=0.0)
    return tl.sum(total), tl.min(second) if RANGE else tl.sum(second), tl.max(third)


@device_function
def _spectrum_tile(
    height: int, width: int, C: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr
) -> Any:
    """This program's bins [BP, 2 BC], and where each bin and its mirror image are in the planes."""
    columns = width // 2 + 1
    bins = height * columns
    blocks = tl.cdiv(bins, BP)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    p = tl.program_id(0) % blocks * BP + tl.arange(0, BP)
    row, column = p // columns, p % columns
    mirror_row = tl.where(row == 0, 0, height - row)
    mirror = mirror_row * width + tl.where(column == 0, 0, width - column)
    outer = (column == 0) | (2 * column == width)
    pair = tl.program_id(1) * (BC // 2) + tl.arange(0, BC // 2)
    here, in_plane = _plane_tile(image, pair, row * width + column, p < bins, height * width, C)
    there, _ = _plane_tile(image, pair, mirror, p < bins, height * width, C)
    n = tl.program_id(1) * (2 * BC) + tl.arange(0, 2 * BC)
    at = (image * bins + p)[:, None] * (2 * C) + n[None, :]
    inside = (p < bins)[:, None] & (n < 2 * C)[None, :]
    to_mirror = (mirror_row - row) * columns  # in the spectrum, for an outer column
    return image, p, outer, at, inside, to_mirror, here, there, in_plane


@kernel
def _untangle(
    planes: tl.tensor,
    spectrum: tl.tensor,
    partials: tl.tensor,
    stats: tl.tensor,
    logit: tl.tensor,
    height: int,
    width: int,
    count: int,
    scale: float,
    inner: float,
    CENTRE: tl.constexpr,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    image, p, outer, at, inside, _, here, there, in_plane = _spectrum_tile(height, width, C, BP, BC)
    dc = 0.0
    if partials is not None:  # noqa: SIM102 (settled at compile time, unlike the next)
        if tl.program_id(0) % tl.cdiv(height * (width // 2 + 1), BP) == 0:
            total, second, third = _reduce(partials + image * count * 3, count, logit is None)
            first = tl.program_id(1) == 0
            if logit is None:
                tl.store(stats + image * 3, total / C / (height * width), first)
                tl.store(stats + image * 3 + 1, second, first)
                tl.store(stats + image * 3 + 2, third, first)
            else:
                if CENTRE:
                    dc = total / C
                tl.store(stats + image * 2, dc / (height * width), first)
                tl.store(stats + image * 2 + 1, -second * _sigmoid(logit, 1), first)
    re, im = tl.split(tl.load(planes + here, in_plane, other=0.0))
    mirror_re, mirror_im = tl.split(tl.load(planes + there, in_plane, other=0.0))
    shift = tl.where(p == 0, 2 * dc, 0.0)[None, :]
    # a = (z[k] + conj z[-k]) / 2 and b = (z[k] - conj z[-k]) / 2i, as [pair, bin, a or b, part].
    real = tl.join(re + mirror_re - shift, im + mirror_im - shift)
    parts = tl.join(real, tl.join(im - mirror_im, mirror_re - re))
    factor = 0.5 * scale * tl.where(outer, 1.0, inner)
    if logit is not None:
        factor *= _sigmoid(logit, -1)
    v = tl.reshape(tl.permute(parts, (1, 0, 2, 3)), (BP, 2 * BC)) * factor[:, None]
    tl.store(spectrum + at, v.to(spectrum.dtype.element_ty), inside)


@kernel
def _tangle(
    spectrum: tl.tensor,
    planes: tl.tensor,
    height: int,
    width: int,
    scale: float,
    inner: float,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    _, _, outer, at, inside, to_mirror, here, there, in_plane = _spectrum_tile(
        height, width, C, BP, BC
    )
    v = tl.load(spectrum + at, inside, other=0.0).to(tl.float32)
    mirror_at = at + to_mirror.to(tl.int64)[:, None] * (2 * C)
    mirror = tl.load(spectrum + mirror_at, inside & outer[:, None], other=0.0).to(tl.float32)
    conjugate = tl.where(tl.arange(0, 2 * BC)[None, :] % 2 == 0, mirror, -mirror)
    v = (v + conjugate) * (scale * tl.where(outer, 0.5, inner))[:, None]
    real, imaginary = tl.split(tl.permute(tl.reshape(v, (BP, BC // 2, 2, 2)), (1, 0, 2, 3)))
    a_re, b_re = tl.split(real)
    a_im, b_im = tl.split(imaginary)
    tl.store(planes + here, tl.join(a_re - b_im, a_im + b_re), in_plane)
    # An outer column holds its own mirror image.
    tl.store(planes + there, tl.join(a_re + b_im, b_re - a_im), in_plane & ~outer[None, :, None])


@kernel
def _from_planes(
    planes: tl.tensor,
    out: tl.tensor,
    x: tl.tensor,
    change: tl.tensor,
    stats: tl.tensor,
    logit: tl.tensor,
    spectrum: tl.tensor,
    pixels: int,
    bins: int,
    scale: float,
    margin: float,
    C: tl.constexpr,
    ALL: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    image, at, inside, plane_at, in_plane = _image_tile(pixels, C, BP, BC)
    v = tl.reshape(tl.permute(tl.load(planes + plane_at, in_plane, other=0.0), (1, 0, 2)), (BP, BC))
    if x is not None:
        given = tl.load(x + at, inside, other=0.0).to(tl.float32)
        if spectrum is None:  # backward, where `x` is the output's gradient
            moved = tl.load(change + at, inside, other=0.0).to(tl.float32)
            v += tl.where(moved == moved, given, 0.0) * _sigmoid(logit, 1)
            v += tl.load(stats + image * 2) * _sigmoid(logit, -1)
        else:
            moved = v - given
            if stats is not None:
                c = tl.arange(0, ALL)
                dc = tl.load(spectrum + image * bins * (2 * C) + 2 * c, c < C, other=0.0)
                moved += tl.load(stats + image * 3) - tl.sum(dc.to(tl.float32)) * (scale / C)
            moved *= _sigmoid(logit, -1)
            v = given + moved
            if stats is not None:
                low = tl.load(stats + image * 3 + 1) - margin
                high = tl.load(stats + image * 3 + 2) + margin
                moved = tl.where((v < low) | (v > high), float("nan"), moved)
                v = tl.where(v < low, low, tl.where(v > high, high, v))
            if change is not None:
                tl.store(change + at, moved.to(change.dtype.element_ty), inside)
    tl.store(out + at, v.to(out.dtype.element_ty), inside)


def _tiling(
    batch: int, positions: int, channels: int, most: int
) -> tuple[tuple[int, int], dict[str, int]]:
    across = tile(channels, most)
    grid = (batch * triton.cdiv(positions, _PIXELS), triton.cdiv(channels, across))
    return grid, {"C": channels, "BP": _PIXELS, "BC": across, "num_warps": 8}


def analyse(
    x: Tensor,
    dtype: torch.dtype,
    scale: float,
    inner: float,
    stats: Tensor | None = None,
    change: Tensor | None = None,
    logit: Tensor | None = None,
    centre: bool = False,
) -> Tensor:
    """The spectrum. It fills `stats` with the range or, given `change`, with the backward sums."""
    b, h, w, c = x.shape
    planes = x.new_empty(b, (c + 1) // 2, h, w, 2, dtype=torch.float32)
    grid, tiles = _tiling(b, h * w, c, _CHANNELS)
    count = grid[0] // b * grid[1]
    partials = None if stats is None else stats.new_empty(b, count, 3)
    _to_planes[grid](x, change, planes, partials, h * w, **tiles)
    planes = torch.view_as_real(torch.fft.fft2(torch.view_as_complex(planes)).contiguous())
    spectrum = x.new_empty(b, h, w // 2 + 1, 2 * c, dtype=dtype)
    grid, tiles = _tiling(b, h * (w // 2 + 1), c, _CHANNELS // 2)
    scale /= math.sqrt(h * w)
    _untangle[grid](
        planes, spectrum, partials, stats, logit, h, w, count, scale, float(inner), centre, **tiles
    )
    return spectrum


def synthesise(
    spectrum: Tensor,
    width: int,
    dtype: torch.dtype,
    scale: float,
    inner: float,
    x: Tensor | None = None,
    change: Tensor | None = None,
    stats: Tensor | None = None,
    logit: Tensor | None = None,
    margin: float | None = None,
) -> Tensor:
    """The image. Given `x` it finishes the unit: forward with a `margin`, backward without."""
    b, h, columns, c = *spectrum.shape[:3], spectrum.shape[3] // 2
    planes = spectrum.new_empty(b, (c + 1) // 2, h, width, 2, dtype=torch.float32)
    grid, tiles = _tiling(b, h * columns, c, _CHANNELS // 2)
    scale /= math.sqrt(h * width)
    _tangle[grid](spectrum, planes, h, width, scale, float(inner), **tiles)
    # With this `norm` the inverse has no scaling pass.
    planes = torch.fft.ifft2(torch.view_as_complex(planes), norm="forward").contiguous()
    out = spectrum.new_empty(b, h, width, c, dtype=dtype)
    grid, tiles = _tiling(b, h * width, c, _CHANNELS)
    _from_planes[grid](
        *(torch.view_as_real(planes), out, x, change, stats, logit),
        *(None if margin is None else spectrum, h * width, h * columns, scale, margin or 0.0),
        ALL=triton.next_power_of_2(c),
        **tiles,
    )
    return out

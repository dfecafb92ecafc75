"""Between cuFFT's planes, which hold two real channels each, and a spectrum that has them apart.

A tile is BP bins of BC channels. `paired` multiplies the columns that stand for a conjugate pair.
"""

from __future__ import annotations

import triton.language as tl

from uffc_fast.kernels.launch import device_function, kernel
from uffc_fast.kernels.planes import branch_share, plane_tile, skip_share


@device_function
def _bins(height: int, width: int, BP: tl.constexpr) -> tuple:
    """This program's image and bins."""
    blocks = tl.cdiv(height * (width // 2 + 1), BP)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    return image, tl.program_id(0) % blocks * BP + tl.arange(0, BP)


@device_function
def _in_spectrum(
    image: tl.tensor, p: tl.tensor, height: int, width: int, C: tl.constexpr, BC: tl.constexpr
) -> tuple:
    """Offsets and mask [BP, 2 BC] of the bins `p`, and which are in a column with no pair."""
    columns = width // 2 + 1
    n = tl.program_id(1) * (2 * BC) + tl.arange(0, 2 * BC)
    at = (image * (height * columns) + p)[:, None] * (2 * C) + n[None, :]
    inside = (p < height * columns)[:, None] & (n < 2 * C)[None, :]
    column = p % columns
    return at, inside, (column == 0) | (2 * column == width)


@device_function
def _negated(i: tl.tensor, size: int) -> tl.tensor:
    return tl.where(i == 0, 0, size - i)


@device_function
def _in_planes(
    image: tl.tensor, p: tl.tensor, height: int, width: int, C: tl.constexpr, BC: tl.constexpr
) -> tuple:
    """Offsets of the bins `p`, offsets of their mirror images, and the mask of both."""
    columns = width // 2 + 1
    row, column = p // columns, p % columns
    mirror = _negated(row, height) * width + _negated(column, width)
    pair = tl.program_id(1) * (BC // 2) + tl.arange(0, BC // 2)
    valid = p < height * columns
    here, inside = plane_tile(image, pair, row * width + column, valid, height * width, C)
    there, _ = plane_tile(image, pair, mirror, valid, height * width, C)
    return here, there, inside


@device_function
def _untangle(
    planes: tl.tensor,
    spectrum: tl.tensor,
    height: int,
    width: int,
    scale: float,
    paired: float,
    dc: float,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Write this program's tile of the spectrum, with `dc` taken from each channel's DC bin."""
    image, p = _bins(height, width, BP)
    at, inside, unpaired = _in_spectrum(image, p, height, width, C, BC)
    here, there, in_plane = _in_planes(image, p, height, width, C, BC)
    re, im = tl.split(tl.load(planes + here, in_plane, other=0.0))
    mirror_re, mirror_im = tl.split(tl.load(planes + there, in_plane, other=0.0))
    shift = tl.where(p == 0, 2 * dc, 0.0)[None, :]
    # a = (z[k] + conj z[-k]) / 2 and b = (z[k] - conj z[-k]) / 2i, as [pair, bin, a or b, part].
    real = tl.join(re + mirror_re - shift, im + mirror_im - shift)
    imaginary = tl.join(im - mirror_im, mirror_re - re)
    v = tl.reshape(tl.permute(tl.join(real, imaginary), (1, 0, 2, 3)), (BP, 2 * BC))
    v *= (0.5 * scale * tl.where(unpaired, 1.0, paired))[:, None]
    tl.store(spectrum + at, v.to(spectrum.dtype.element_ty), inside)


@device_function
def _has_dc(height: int, width: int, BP: tl.constexpr) -> tl.tensor:
    """Whether this program has its image's DC bins."""
    return tl.program_id(0) % tl.cdiv(height * (width // 2 + 1), BP) == 0


@device_function
def _reduce(partials: tl.tensor, count: int, RANGE: tl.constexpr) -> tuple:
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


@kernel
def untangle(
    planes: tl.tensor,
    spectrum: tl.tensor,
    height: int,
    width: int,
    scale: float,
    paired: float,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Separate the channels, and scale them."""
    _untangle(planes, spectrum, height, width, scale, paired, 0.0, C, BP, BC)


@kernel
def untangle_with_range(
    planes: tl.tensor,
    spectrum: tl.tensor,
    partials: tl.tensor,
    ranges: tl.tensor,
    count: int,
    height: int,
    width: int,
    scale: float,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """It also reduces each image's `count` partials from `to_planes_with_range` into `ranges`."""
    if _has_dc(height, width, BP) & (tl.program_id(1) == 0):
        image, _ = _bins(height, width, BP)
        total, minimum, maximum = _reduce(partials + image * count * 3, count, RANGE=True)
        tl.store(ranges + image * 3, total / C / (height * width))
        tl.store(ranges + image * 3 + 1, minimum)
        tl.store(ranges + image * 3 + 2, maximum)
    _untangle(planes, spectrum, height, width, scale, 1.0, 0.0, C, BP, BC)


@kernel
def untangle_gradient(
    planes: tl.tensor,
    spectrum: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    logit: tl.tensor,
    count: int,
    height: int,
    width: int,
    scale: float,
    CLIP: tl.constexpr,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """The adjoint of `tangle`, times the branch's share and, with CLIP, without its mean.

    It also reduces each image's `count` partials from `to_planes_unclipped` into `sums`.
    """
    dc = 0.0
    if _has_dc(height, width, BP):
        image, _ = _bins(height, width, BP)
        total, along_delta, _unused = _reduce(partials + image * count * 3, count, RANGE=False)
        if CLIP:
            dc = total / C
        first = tl.program_id(1) == 0
        tl.store(sums + image * 2, dc / (height * width), first)
        tl.store(sums + image * 2 + 1, -along_delta * skip_share(logit), first)
    _untangle(planes, spectrum, height, width, scale * branch_share(logit), 2.0, dc, C, BP, BC)


@kernel
def tangle(
    spectrum: tl.tensor,
    planes: tl.tensor,
    height: int,
    width: int,
    scale: float,
    paired: float,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Scale the Hermitian part of a spectrum, and join its channels two by two."""
    image, p = _bins(height, width, BP)
    at, inside, unpaired = _in_spectrum(image, p, height, width, C, BC)
    here, there, in_plane = _in_planes(image, p, height, width, C, BC)
    v = tl.load(spectrum + at, inside, other=0.0).to(tl.float32)

    # An unpaired column holds its own mirror image.
    columns = width // 2 + 1
    row = p // columns
    to_mirror = ((_negated(row, height) - row) * columns).to(tl.int64)[:, None] * (2 * C)
    mirror = tl.load(spectrum + at + to_mirror, inside & unpaired[:, None], 0.0).to(tl.float32)
    conjugate = tl.where(tl.arange(0, 2 * BC)[None, :] % 2 == 0, mirror, -mirror)
    v = (v + conjugate) * (scale * tl.where(unpaired, 0.5, paired))[:, None]

    real, imaginary = tl.split(tl.permute(tl.reshape(v, (BP, BC // 2, 2, 2)), (1, 0, 2, 3)))
    a_re, b_re = tl.split(real)
    a_im, b_im = tl.split(imaginary)
    tl.store(planes + here, tl.join(a_re - b_im, a_im + b_re), in_plane)
    tl.store(planes + there, tl.join(a_re + b_im, b_re - a_im), in_plane & ~unpaired[None, :, None])

"""The spectrum's side of a Fourier transform.

cuFFT's planes hold two real channels each, which a spectrum has apart. Given a `table`, a kernel
transforms the columns itself, and `planes` is the halfway image (see `tables`), which has `units`.

A tile is BP bins of BC channels; with a table, the bins are of one column. `paired` multiplies the
columns that stand for a conjugate pair.
"""

from __future__ import annotations

import triton.language as tl

from uffc_fast.kernels.launch import device_function, kernel, load_float32
from uffc_fast.kernels.planes import branch_share, plane_tile, skip_share
from uffc_fast.kernels.tables import along_column, load_halfway, store_halfway


@device_function
def _place(table: tl.tensor, height: int, width: int, BP: tl.constexpr) -> tuple:
    """This program's image, and its number among that image's programs."""
    columns = width // 2 + 1
    programs = tl.cdiv(height * columns, BP) if table is None else tl.cdiv(height, BP) * columns
    return (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs


@device_function
def _column(number: tl.tensor, height: int, BP: tl.constexpr) -> tuple:
    """With a table, the column and the first row of an image's program `number`."""
    blocks = tl.cdiv(height, BP)
    return number // blocks, number % blocks * BP


@device_function
def _in_halfway(
    image: tl.tensor, rows: tl.tensor, column: tl.tensor, height: int, width: int
) -> tuple:
    """The pixels that hold a column's real parts and whether they exist; then its imaginary."""
    imaginary = (image * height + rows) * width + 2 * column
    is_complex = (column > 0) & (2 * column < width)
    real = tl.where(column > 0, imaginary - 1, imaginary)
    return real, rows < height, imaginary, (rows < height) & is_complex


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
def _apart(
    planes: tl.tensor,
    image: tl.tensor,
    p: tl.tensor,
    height: int,
    width: int,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> tl.tensor:
    """The bins `p` of the spectrum, from cuFFT's planes."""
    here, there, in_plane = _in_planes(image, p, height, width, C, BC)
    re, im = tl.split(tl.load(planes + here, in_plane, other=0.0))
    mirror_re, mirror_im = tl.split(tl.load(planes + there, in_plane, other=0.0))
    # a = (z[k] + conj z[-k]) / 2 and b = (z[k] - conj z[-k]) / 2i, as [pair, bin, a or b, part].
    real = tl.join(re + mirror_re, im + mirror_im)
    imaginary = tl.join(im - mirror_im, mirror_re - re)
    return tl.reshape(tl.permute(tl.join(real, imaginary), (1, 0, 2, 3)), (BP, 2 * BC)) * 0.5


@device_function
def _untangle(
    planes: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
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
    image, number = _place(table, height, width, BP)
    if table is None:
        p = number * BP + tl.arange(0, BP)
        v = _apart(planes, image, p, height, width, C, BP, BC)
    else:
        column, own = _column(number, height, BP)
        re, im = tl.zeros((BP, BC), tl.float32), tl.zeros((BP, BC), tl.float32)
        for step in range(tl.cdiv(height, BP)):
            rows = step * BP + tl.arange(0, BP)
            re_at, has_re, im_at, has_im = _in_halfway(image, rows, column, height, width)
            given_re = load_halfway(planes, units, re_at, has_re, C, BC)
            given_im = load_halfway(planes, units, im_at, has_im, C, BC)
            more_re, more_im = along_column(given_re, given_im, table, own, step * BP, height)
            re, im = re + more_re, im + more_im
        p = (own + tl.arange(0, BP)) * (width // 2 + 1) + column
        v = tl.reshape(tl.join(re, im), (BP, 2 * BC))
    at, inside, unpaired = _in_spectrum(image, p, height, width, C, BC)
    v -= tl.where((p == 0)[:, None] & (tl.arange(0, 2 * BC) % 2 == 0)[None, :], dc, 0.0)
    v *= (scale * tl.where(unpaired, 1.0, paired))[:, None]
    tl.store(spectrum + at, v.to(spectrum.dtype.element_ty), inside)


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
    units: tl.tensor,
    table: tl.tensor,
    spectrum: tl.tensor,
    height: int,
    width: int,
    scale: float,
    paired: float,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """The spectrum, scaled."""
    _untangle(planes, units, table, spectrum, height, width, scale, paired, 0.0, C, BP, BC)


@kernel
def untangle_with_range(
    planes: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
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
    image, number = _place(table, height, width, BP)
    if (number == 0) & (tl.program_id(1) == 0):
        total, minimum, maximum = _reduce(partials + image * count * 3, count, RANGE=True)
        tl.store(ranges + image * 3, total / C / (height * width))
        tl.store(ranges + image * 3 + 1, minimum)
        tl.store(ranges + image * 3 + 2, maximum)
    _untangle(planes, units, table, spectrum, height, width, scale, 1.0, 0.0, C, BP, BC)


@kernel
def untangle_gradient(
    planes: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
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
    image, number = _place(table, height, width, BP)
    if number == 0:  # it has the DC bins
        total, along_delta, _unused = _reduce(partials + image * count * 3, count, RANGE=False)
        if CLIP:
            dc = total / C
        first = tl.program_id(1) == 0
        tl.store(sums + image * 2, dc / (height * width), first)
        tl.store(sums + image * 2 + 1, -along_delta * skip_share(logit), first)
    _untangle(
        planes,
        units,
        table,
        spectrum,
        height,
        width,
        scale * branch_share(logit),
        2.0,
        dc,
        C,
        BP,
        BC,
    )


@device_function
def _to_halfway(
    spectrum: tl.tensor,
    halfway: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    height: int,
    width: int,
    scale: float,
    paired: float,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """An unpaired column keeps only its real result, which is that of its Hermitian part."""
    image, number = _place(table, height, width, BP)
    column, own = _column(number, height, BP)
    re, im = tl.zeros((BP, BC), tl.float32), tl.zeros((BP, BC), tl.float32)
    for step in range(tl.cdiv(height, BP)):
        p = (step * BP + tl.arange(0, BP)) * (width // 2 + 1) + column
        at, inside, _unpaired = _in_spectrum(image, p, height, width, C, BC)
        given_re, given_im = tl.split(tl.reshape(load_float32(spectrum + at, inside), (BP, BC, 2)))
        more_re, more_im = along_column(given_re, given_im, table, own, step * BP, height)
        re, im = re + more_re, im + more_im
    re_at, has_re, im_at, has_im = _in_halfway(image, own + tl.arange(0, BP), column, height, width)
    factor = (scale * tl.where(has_im, 2 * paired, 1.0))[:, None]
    store_halfway(re * factor, halfway, units, re_at, has_re, C, BC)
    store_halfway(im * factor, halfway, units, im_at, has_im, C, BC)


@device_function
def _to_pairs(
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
    image, number = _place(None, height, width, BP)
    p = number * BP + tl.arange(0, BP)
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


@kernel
def tangle(
    spectrum: tl.tensor,
    planes: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    height: int,
    width: int,
    scale: float,
    paired: float,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """`planes` from the Hermitian part of a spectrum, scaled."""
    if table is None:
        _to_pairs(spectrum, planes, height, width, scale, paired, C, BP, BC)
    else:
        _to_halfway(spectrum, planes, units, table, height, width, scale, paired, C, BP, BC)

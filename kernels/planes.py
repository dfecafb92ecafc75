"""The image's side of a Fourier transform, with the elementwise work that falls there.

Two real channels a and b go through one complex FFT as a + ib. cuFFT's *planes* are float32
[B, ceil(C / 2), H, W, 2]. Given a `table`, a kernel transforms the rows itself, and `planes` is the
halfway image (see `tables`), which has `units`.

An image is taken as `lines` of `length` pixels: its rows for a table, and otherwise one line. A
tile is BP pixels of a line, and BC channels.
"""

from __future__ import annotations

import triton.language as tl

from uffc_fast.kernels.launch import device_function, kernel, load_float32
from uffc_fast.kernels.tables import along_row, load_halfway, store_halfway


@device_function
def plane_tile(
    image: tl.tensor, pair: tl.tensor, p: tl.tensor, valid: tl.tensor, pixels: int, C: tl.constexpr
) -> tuple:
    """Offsets and mask [pairs, positions, 2] in the planes, of positions `p` that are `valid`."""
    start = (image * ((C + 1) // 2) + pair)[:, None] * pixels + p[None, :]
    inside = (pair < (C + 1) // 2)[:, None] & valid[None, :]
    return start[:, :, None] * 2 + tl.arange(0, 2)[None, None, :], inside[:, :, None]


@device_function
def skip_share(logit: tl.tensor) -> tl.tensor:
    """How much of the unit's input the dynamic skip keeps."""
    return tl.sigmoid(tl.load(logit).to(tl.float32))


@device_function
def branch_share(logit: tl.tensor) -> tl.tensor:
    """One minus `skip_share`."""
    return tl.sigmoid(-tl.load(logit).to(tl.float32))


@device_function
def _place(length: int, BP: tl.constexpr) -> tuple:
    """This program's line among those of the batch, and its first pixel there."""
    blocks = tl.cdiv(length, BP)
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BP


@device_function
def _pixels(line: tl.tensor, first: tl.tensor, length: int, BP: tl.constexpr) -> tuple:
    """The batch's pixels from `first` on in a `line`, and whether it has them."""
    p = first + tl.arange(0, BP)
    return line * length + p, p < length


@device_function
def _tile(
    line: tl.tensor,
    first: tl.tensor,
    length: int,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> tuple:
    """Offsets and mask [BP, BC] of this program's channels of those pixels."""
    pixel, exists = _pixels(line, first, length, BP)
    c = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    return pixel[:, None] * C + c, exists[:, None] & (c < C)


@device_function
def _own_tile(length: int, C: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr) -> tuple:
    line, first = _place(length, BP)
    return _tile(line, first, length, C, BP, BC)


@device_function
def _own_planes(pixels: int, C: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr) -> tuple:
    image, first = _place(pixels, BP)
    p, pair = first + tl.arange(0, BP), tl.program_id(1) * (BC // 2) + tl.arange(0, BC // 2)
    return plane_tile(image, pair, p, p < pixels, pixels, C)


@device_function
def _own_partials(partials: tl.tensor) -> tl.tensor:
    """This program's three slots."""
    return partials + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * 3


@device_function
def _store(x: tl.tensor, v: tl.tensor, inside: tl.tensor) -> None:
    tl.store(x, v.to(x.dtype.element_ty), inside)


@device_function
def _unclipped(x: tl.tensor, delta: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The values of `x`, or 0 where any `delta` says that AdaClip cut."""
    v = load_float32(x + at, inside)
    if delta is not None:
        moved = load_float32(delta + at, inside)
        v = tl.where(moved == moved, v, 0.0)
    return v


@device_function
def _onward(
    v: tl.tensor,
    x: tl.tensor,
    delta: tl.tensor,
    planes: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    length: int,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Write this program's share of `planes`. `v` is its own tile of `_unclipped(x, delta)`."""
    if table is None:
        plane_at, in_plane = _own_planes(length, C, BP, BC)
        tl.store(
            planes + plane_at, tl.permute(tl.reshape(v, (BP, BC // 2, 2)), (1, 0, 2)), in_plane
        )
    else:
        line, own = _place(length, BP)
        total = along_row(v, table, own, own, length)
        for step in range(tl.cdiv(length, BP) - 1):
            first = tl.where(step * BP < own, step, step + 1) * BP
            at, inside = _tile(line, first, length, C, BP, BC)
            total += along_row(_unclipped(x, delta, at, inside), table, own, first, length)
        pixel, exists = _pixels(line, own, length, BP)
        store_halfway(total, planes, units, pixel, exists, C, BC)


@device_function
def _returned(
    planes: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    length: int,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> tl.tensor:
    """This program's tile of the image that `planes` stand for."""
    if table is None:
        plane_at, in_plane = _own_planes(length, C, BP, BC)
        pairs = tl.permute(tl.load(planes + plane_at, in_plane, other=0.0), (1, 0, 2))
        return tl.reshape(pairs, (BP, BC))
    else:
        line, own = _place(length, BP)
        total = tl.zeros((BP, BC), tl.float32)
        for step in range(tl.cdiv(length, BP)):
            pixel, exists = _pixels(line, step * BP, length, BP)
            v = load_halfway(planes, units, pixel, exists, C, BC)
            total += along_row(v, table, own, step * BP, length)
        return total


@kernel
def to_planes(
    x: tl.tensor,
    planes: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    length: int,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """With no elementwise work."""
    at, inside = _own_tile(length, C, BP, BC)
    _onward(load_float32(x + at, inside), x, None, planes, units, table, length, C, BP, BC)


@kernel
def to_planes_with_range(
    x: tl.tensor,
    planes: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    partials: tl.tensor,
    length: int,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """It also leaves each tile's sum, minimum and maximum in `partials`."""
    at, inside = _own_tile(length, C, BP, BC)
    v = load_float32(x + at, inside)
    slots = _own_partials(partials)
    tl.store(slots, tl.sum(v))
    tl.store(slots + 1, tl.min(tl.where(inside, v, float("inf"))))
    tl.store(slots + 2, tl.max(tl.where(inside, v, float("-inf"))))
    _onward(v, x, None, planes, units, table, length, C, BP, BC)


@kernel
def to_planes_unclipped(
    grad: tl.tensor,
    delta: tl.tensor,
    planes: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    partials: tl.tensor,
    length: int,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """`grad` where AdaClip did not cut. `partials` get each tile's sum of it, and of it x delta."""
    at, inside = _own_tile(length, C, BP, BC)
    v, moved = _unclipped(grad, delta, at, inside), load_float32(delta + at, inside)
    slots = _own_partials(partials)
    tl.store(slots, tl.sum(v))
    tl.store(slots + 1, tl.sum(tl.where(moved == moved, v * moved, 0.0)))
    _onward(v, grad, delta, planes, units, table, length, C, BP, BC)


@kernel
def from_planes(
    planes: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    addend: tl.tensor,
    length: int,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """It adds any `addend`."""
    v = _returned(planes, units, table, length, C, BP, BC)
    at, inside = _own_tile(length, C, BP, BC)
    if addend is not None:
        v += load_float32(addend + at, inside)
    _store(out + at, v, inside)


@kernel
def from_planes_skip_clip(
    planes: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    delta: tl.tensor,
    x: tl.tensor,
    ranges: tl.tensor,
    logit: tl.tensor,
    dc_bins: tl.tensor,
    lines: int,
    length: int,
    bins: int,
    scale: float,
    margin: float,
    CLIP: tl.constexpr,
    KEEP_DELTA: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ALL_CHANNELS: tl.constexpr,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """The dynamic skip from `x`, and AdaClip. The planes' mean comes from their `dc_bins`."""
    moved = _returned(planes, units, table, length, C, BP, BC)
    image = _place(length, BP)[0] // lines
    at, inside = _own_tile(length, C, BP, BC)
    given = load_float32(x + at, inside)
    moved -= given
    if CLIP:
        c = tl.arange(0, ALL_CHANNELS)
        dc = load_float32(dc_bins + image * bins * (2 * C) + 2 * c, c < C)
        moved += tl.load(ranges + image * 3) - tl.sum(dc) * (scale / C)
    moved *= branch_share(logit)
    v = given + moved
    if CLIP:
        low = tl.load(ranges + image * 3 + 1) - margin
        high = tl.load(ranges + image * 3 + 2) + margin
        moved = tl.where((v < low) | (v > high), float("nan"), moved)
        v = tl.where(v < low, low, tl.where(v > high, high, v))
    if KEEP_DELTA:
        _store(delta + at, moved, inside)
    _store(out + at, v + given if RESIDUAL else v, inside)


@kernel
def from_planes_input_gradient(
    planes: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    delta: tl.tensor,
    sums: tl.tensor,
    logit: tl.tensor,
    lines: int,
    length: int,
    RESIDUAL: tl.constexpr,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """It adds what reaches the unit's input through the skip, the mean and any residual."""
    v = _returned(planes, units, table, length, C, BP, BC)
    image = _place(length, BP)[0] // lines
    at, inside = _own_tile(length, C, BP, BC)
    v += _unclipped(grad, delta, at, inside) * skip_share(logit)
    v += tl.load(sums + image * 2) * branch_share(logit)
    if RESIDUAL:
        v += load_float32(grad + at, inside)
    _store(out + at, v, inside)

"""Between an image and the planes that cuFFT takes, with the elementwise work that falls there.

Two real channels a and b go through one complex FFT as a + ib. *Planes* are float32
[B, ceil(C / 2), H, W, 2]. A tile is BP pixels of BC channels.
"""

from __future__ import annotations

import triton.language as tl

from uffc_fast.kernels.launch import device_function, kernel, load_float32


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
def _tile(pixels: int, C: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr) -> tuple:
    """This program's image, its offsets and mask [BP, BC] there, and the same in its planes."""
    blocks = tl.cdiv(pixels, BP)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    p = tl.program_id(0) % blocks * BP + tl.arange(0, BP)
    c = tl.program_id(1) * BC + tl.arange(0, BC)
    pair = tl.program_id(1) * (BC // 2) + tl.arange(0, BC // 2)
    at = (image * pixels + p)[:, None] * C + c[None, :]
    inside = (p < pixels)[:, None] & (c < C)[None, :]
    plane_at, in_plane = plane_tile(image, pair, p, p < pixels, pixels, C)
    return image, at, inside, plane_at, in_plane


@device_function
def _store(x: tl.tensor, v: tl.tensor, inside: tl.tensor) -> None:
    tl.store(x, v.to(x.dtype.element_ty), inside)


@device_function
def _store_planes(planes: tl.tensor, v: tl.tensor, in_plane: tl.tensor) -> None:
    pairs = tl.reshape(v, (v.shape[0], v.shape[1] // 2, 2))
    tl.store(planes, tl.permute(pairs, (1, 0, 2)), in_plane)


@device_function
def _load_planes(planes: tl.tensor, in_plane: tl.tensor) -> tl.tensor:
    pairs = tl.permute(tl.load(planes, in_plane, other=0.0), (1, 0, 2))
    return tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] * 2))


@device_function
def _own_partials(partials: tl.tensor) -> tl.tensor:
    """This program's three slots."""
    return partials + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * 3


@kernel
def to_planes(
    x: tl.tensor,
    planes: tl.tensor,
    pixels: int,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """The change of layout alone."""
    _, at, inside, plane_at, in_plane = _tile(pixels, C, BP, BC)
    _store_planes(planes + plane_at, load_float32(x + at, inside), in_plane)


@kernel
def to_planes_with_range(
    x: tl.tensor,
    planes: tl.tensor,
    partials: tl.tensor,
    pixels: int,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """It also leaves each tile's sum, minimum and maximum in `partials`."""
    _, at, inside, plane_at, in_plane = _tile(pixels, C, BP, BC)
    v = load_float32(x + at, inside)
    slots = _own_partials(partials)
    tl.store(slots, tl.sum(v))
    tl.store(slots + 1, tl.min(tl.where(inside, v, float("inf"))))
    tl.store(slots + 2, tl.max(tl.where(inside, v, float("-inf"))))
    _store_planes(planes + plane_at, v, in_plane)


@kernel
def to_planes_unclipped(
    grad: tl.tensor,
    delta: tl.tensor,
    planes: tl.tensor,
    partials: tl.tensor,
    pixels: int,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """`grad` where AdaClip did not cut. `partials` get each tile's sum of it, and of it x delta."""
    _, at, inside, plane_at, in_plane = _tile(pixels, C, BP, BC)
    moved = load_float32(delta + at, inside)
    unclipped = moved == moved
    v = tl.where(unclipped, load_float32(grad + at, inside), 0.0)
    slots = _own_partials(partials)
    tl.store(slots, tl.sum(v))
    tl.store(slots + 1, tl.sum(tl.where(unclipped, v * moved, 0.0)))
    _store_planes(planes + plane_at, v, in_plane)


@kernel
def from_planes(
    planes: tl.tensor,
    out: tl.tensor,
    addend: tl.tensor,
    pixels: int,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """The change of layout, and the sum with any `addend`."""
    _, at, inside, plane_at, in_plane = _tile(pixels, C, BP, BC)
    v = _load_planes(planes + plane_at, in_plane)
    if addend is not None:
        v += load_float32(addend + at, inside)
    _store(out + at, v, inside)


@kernel
def from_planes_skip_clip(
    planes: tl.tensor,
    out: tl.tensor,
    delta: tl.tensor,
    x: tl.tensor,
    ranges: tl.tensor,
    logit: tl.tensor,
    spectrum: tl.tensor,
    pixels: int,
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
    """The dynamic skip from `x`, and AdaClip. The planes' mean comes from `spectrum`'s DC bins."""
    image, at, inside, plane_at, in_plane = _tile(pixels, C, BP, BC)
    given = load_float32(x + at, inside)
    moved = _load_planes(planes + plane_at, in_plane) - given
    if CLIP:
        c = tl.arange(0, ALL_CHANNELS)
        dc = load_float32(spectrum + image * bins * (2 * C) + 2 * c, c < C)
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
    out: tl.tensor,
    grad: tl.tensor,
    delta: tl.tensor,
    sums: tl.tensor,
    logit: tl.tensor,
    pixels: int,
    RESIDUAL: tl.constexpr,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """It adds what reaches the unit's input through the skip, the mean and any residual."""
    image, at, inside, plane_at, in_plane = _tile(pixels, C, BP, BC)
    v = _load_planes(planes + plane_at, in_plane)
    moved = load_float32(delta + at, inside)
    given = load_float32(grad + at, inside)
    v += tl.where(moved == moved, given, 0.0) * skip_share(logit)
    v += tl.load(sums + image * 2) * branch_share(logit)
    _store(out + at, v + given if RESIDUAL else v, inside)

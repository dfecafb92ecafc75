"""The passes before and after a convolution's products: packing, extending and summing."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.indexing import reader, source, terms
from uffc_fast.kernels.launch import device_function, kernel, tile
from uffc_fast.kernels.products import Shape

_POSITIONS = 32


@kernel
def _pack(
    weight: tl.tensor,
    packed: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PITCH: tl.constexpr,
    TAPS: tl.constexpr,
    ADJOINT: tl.constexpr,
    B: tl.constexpr,
) -> None:
    n = tl.program_id(0) * B + tl.arange(0, B)[:, None]
    k = tl.program_id(1) * B + tl.arange(0, B)[None, :]
    tap, inside = tl.program_id(2), (n < N) & (k < K)
    v = tl.load(weight + (n * TAPS + tap) * PITCH + k, inside).to(tl.float32)
    at = (k * TAPS + tap) * N + n if ADJOINT else (n * TAPS + tap) * K + k
    tl.store(packed + at, v.to(packed.dtype.element_ty), inside)


def pack(weight: Tensor, channels: int, dtype: torch.dtype, adjoint: bool) -> Tensor:
    """[N, taps, K or K + 1] -> [N, taps, K] in the compute type; [K, taps, N] for the adjoint."""
    n, taps, pitch = weight.shape
    if not adjoint and weight.dtype == dtype and pitch == channels:
        return weight
    packed = weight.new_empty((channels, taps, n) if adjoint else (n, taps, channels), dtype=dtype)
    grid = (triton.cdiv(n, 64), triton.cdiv(channels, 64), taps)
    _pack[grid](weight, packed, n, channels, pitch, taps, adjoint, 64, num_warps=8)
    return packed


@kernel
def _extend(
    grad: tl.tensor,
    extended: tl.tensor,
    position: tl.tensor,
    weight: tl.tensor,
    per_tap: tl.tensor,
    per_weight: tl.tensor,
    images: int,
    height: int,
    width: int,
    roll: int,
    N: tl.constexpr,
    K: tl.constexpr,
    PAD: tl.constexpr,
    BP: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    TAPS: tl.constexpr = 9 if PAD else 1
    area = (height + 2 * PAD) * (width + 2 * PAD)
    blocks = tl.cdiv(area, BP)
    e = tl.program_id(0) % blocks * BP + tl.arange(0, BP)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    e_row, e_column = e // (width + 2 * PAD), e % (width + 2 * PAD)
    row, other_row = terms(e_row, height, roll, PAD)
    column, other_column = terms(e_column, width, 0, PAD)
    inside = (e < area)[:, None] & (n < N)[None, :]

    total = tl.zeros((BP, BN), tl.float32)
    for i in range(images):
        image = (tl.program_id(0) // blocks * images + i).to(tl.int64)
        v = tl.zeros((BP, BN), tl.float32)
        for corner in tl.static_range(4 if PAD else 1):
            r = other_row if corner >= 2 else row
            c = other_column if corner % 2 else column
            at = ((image * height + r) * width + c)[:, None] * N + n[None, :]
            v += tl.load(grad + at, inside & ((r | c) >= 0)[:, None], other=0.0).to(tl.float32)
        if PAD:
            to = (image * area + e)[:, None] * N + n[None, :]
            tl.store(extended + to, v.to(extended.dtype.element_ty), inside)
        total += v

    if position is not None:  # both of its gradients need only the batch's sum
        own = (e_row < height) & (e_column < width)
        for tap in range(TAPS):
            w = tl.load(weight + (n * TAPS + tap) * (K + 1) + K, n < N, other=0.0).to(tl.float32)
            slot = (tl.program_id(1).to(tl.int64) * TAPS + tap) * area + e
            tl.store(per_tap + slot, tl.sum(total * w[None, :], 1), e < area)
            under = source(row, tap // 3 - 1, height, roll, PAD) * width
            under += source(column, tap % 3 - 1, width, 0, PAD)
            p = tl.load(position + under, own, other=0.0).to(tl.float32)
            share = (tl.program_id(0).to(tl.int64) * N + n) * TAPS + tap
            tl.store(per_weight + share, tl.sum(total * p[:, None], 0), n < N)


def extend(
    grad: Tensor, weight: Tensor, position: Tensor | None, shape: Shape
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The extended gradient (see `indexing`), and partial sums for the position map and weights."""
    if not shape.pad and position is None:
        return grad, None, None
    n, taps, pitch = weight.shape
    height, width = shape.height + 2 * shape.pad, shape.width + 2 * shape.pad
    extended = grad.new_empty(shape.batch, height, width, n) if shape.pad else grad
    images, across = 1 if position is None else shape.batch, tile(n, 64)
    grid = (
        triton.cdiv(height * width, _POSITIONS) * (shape.batch // images),
        triton.cdiv(n, across),
    )
    per_tap = per_weight = None
    if position is not None:
        per_tap = grad.new_empty(grid[1], taps, height * width, dtype=torch.float32)
        per_weight = grad.new_empty(grid[0], n, taps, dtype=torch.float32)
    _extend[grid](
        *(grad, extended, position, weight, per_tap, per_weight, images, *shape[1:4]),
        *(n, pitch - 1, shape.pad, _POSITIONS, across),
        num_warps=8,
    )
    return extended, per_tap, per_weight


@device_function
def _column_sums(
    rows: tl.tensor, count: int, i: tl.tensor, LENGTH: tl.constexpr, DEPTH: tl.constexpr
) -> Any:
    total = tl.zeros((DEPTH, i.shape[0]), tl.float32)
    for start in range(0, count, DEPTH):
        row = (start + tl.arange(0, DEPTH)).to(tl.int64)[:, None]
        total += tl.load(
            rows + row * LENGTH + i[None, :], (row < count) & (i < LENGTH)[None, :], 0.0
        )
    return tl.sum(total, 0)


@kernel
def _finish(
    partials: tl.tensor,
    per_tap: tl.tensor,
    per_weight: tl.tensor,
    grad_weight: tl.tensor,
    grad_position: tl.tensor,
    splits: int,
    shares: int,
    height: int,
    width: int,
    roll: int,
    ROWS: tl.constexpr,
    K: tl.constexpr,
    PITCH: tl.constexpr,
    PAD: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Three sums in one launch: the weights, the position map's weights, and the map."""
    TAPS: tl.constexpr = 9 if PAD else 1
    kind = grad_weight.dtype.element_ty
    block = tl.program_id(0) - (ROWS * K + 1023) // 1024
    if block < 0:
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        total = _column_sums(partials, splits, i, ROWS * K, 1)
        tl.store(grad_weight + i // K * PITCH + i % K, total.to(kind), i < ROWS * K)
    elif grad_position is not None:
        if block < (ROWS + 31) // 32:
            j = block * 32 + tl.arange(0, 32)
            last = _column_sums(per_weight, shares, j, ROWS, 32)
            tl.store(grad_weight + j * PITCH + K, last.to(kind), j < ROWS)
        else:
            p = (block - (ROWS + 31) // 32) * 128 + tl.arange(0, 128)
            area = (height + 2 * PAD).to(tl.int64) * (width + 2 * PAD)
            gathered = tl.zeros((128,), tl.float32)
            for tap in range(TAPS):
                r = reader(p // width, tap // 3 - 1, height, roll, PAD)
                c = reader(p % width, tap % 3 - 1, width, 0, PAD)
                valid = (p < height * width) & ((r | c) >= 0)
                for group in tl.static_range(GROUPS):
                    at = (group * TAPS + tap) * area + r * (width + 2 * PAD) + c
                    gathered += tl.load(per_tap + at, valid, other=0.0)
            tl.store(
                grad_position + p, gathered.to(grad_position.dtype.element_ty), p < height * width
            )


def finish(
    partials: Tensor,
    per_tap: Tensor | None,
    per_weight: Tensor | None,
    weight: Tensor,
    position: Tensor | None,
    shape: Shape,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `weight` and `position`."""
    count, n, taps, k = partials.shape
    grad_weight, grad_position = torch.empty_like(weight), None
    programs, shares, groups = triton.cdiv(n * taps * k, 1024), 0, 0
    if position is not None and per_tap is not None and per_weight is not None:
        grad_position, shares, groups = torch.empty_like(position), len(per_weight), len(per_tap)
        programs += triton.cdiv(n * taps, 32) + triton.cdiv(position.numel(), 128)
    _finish[(programs,)](
        *(partials, per_tap, per_weight, grad_weight, grad_position, count, shares, *shape[1:4]),
        *(n * taps, k, weight.shape[2], shape.pad, groups),
    )
    return grad_weight, grad_position

"""The passes before and after a convolution's products: packing, extending and summing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.indexing import reader, source, terms
from uffc_fast.kernels.launch import device_function, kernel, tile, to_tf32
from uffc_fast.kernels.problem import Problem

_PACK_TILE = 64
_POSITIONS = 32  # in a tile of `_extend`
# What one program of `_finish` sums: weights, weights of the position map, or entries of the map.
_WEIGHTS, _MAP_WEIGHTS, _MAP_ENTRIES = 1024, 32, 128


class MapSums(NamedTuple):
    """Partial sums, in float32, of the two gradients that a position map brings."""

    per_tap: Tensor  # [groups of channels, taps, extended positions], for the map
    per_weight: Tensor  # [groups of positions, N, taps], for its weights


@kernel
def _pack(
    weight: tl.tensor,
    packed: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PITCH: tl.constexpr,
    TAPS: tl.constexpr,
    ADJOINT: tl.constexpr,
    TF32: tl.constexpr,
    B: tl.constexpr,
) -> None:
    n = tl.program_id(0) * B + tl.arange(0, B)[:, None]
    k = tl.program_id(1) * B + tl.arange(0, B)[None, :]
    tap, inside = tl.program_id(2), (n < N) & (k < K)
    v = tl.load(weight + (n * TAPS + tap) * PITCH + k, inside).to(tl.float32)
    if TF32:
        v = to_tf32(v)
    at = (k * TAPS + tap) * N + n if ADJOINT else (n * TAPS + tap) * K + k
    tl.store(packed + at, v.to(packed.dtype.element_ty), inside)


def pack(weight: Tensor, like: Tensor, adjoint: bool, tf32: bool) -> Tensor:
    """The weights as the products read them, for an input with the type and channels of `like`.

    `weight` is [N, taps, K], or K + 1 with a position map. The result is [N, taps, K], or for the
    `adjoint` [K, taps, N]. With `tf32` it is rounded here, once, and not by every tile.
    """
    outputs, taps, pitch = weight.shape
    inputs = like.shape[-1]
    if not (adjoint or tf32) and weight.dtype == like.dtype and pitch == inputs:
        return weight
    packed = like.new_empty((inputs, taps, outputs) if adjoint else (outputs, taps, inputs))
    grid = (triton.cdiv(outputs, _PACK_TILE), triton.cdiv(inputs, _PACK_TILE), taps)
    _pack[grid](
        weight=weight,
        packed=packed,
        N=outputs,
        K=inputs,
        PITCH=pitch,
        TAPS=taps,
        ADJOINT=adjoint,
        TF32=tf32,
        B=_PACK_TILE,
        num_warps=8,
    )
    return packed


@kernel
def _extend(
    grad: tl.tensor,
    extended: tl.tensor,
    position: tl.tensor,
    map_weights: tl.tensor,
    per_tap: tl.tensor,
    per_weight: tl.tensor,
    images: int,
    height: int,
    width: int,
    roll: int,
    N: tl.constexpr,
    EXTENDED_PITCH: tl.constexpr,
    PITCH: tl.constexpr,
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
        if extended is not None:
            to = (image * area + e)[:, None] * EXTENDED_PITCH + n[None, :]
            tl.store(extended + to, v.to(extended.dtype.element_ty), inside)
        total += v

    if position is not None:  # both of its gradients need only the batch's sum
        own = (e_row < height) & (e_column < width)
        for tap in range(TAPS):
            w = tl.load(map_weights + (n * TAPS + tap) * PITCH, n < N, other=0.0).to(tl.float32)
            slot = (tl.program_id(1).to(tl.int64) * TAPS + tap) * area + e
            tl.store(per_tap + slot, tl.sum(total * w[None, :], 1), e < area)
            under = source(row, tap // 3 - 1, height, roll, PAD) * width
            under += source(column, tap % 3 - 1, width, 0, PAD)
            p = tl.load(position + under, own, other=0.0).to(tl.float32)
            share = (tl.program_id(0).to(tl.int64) * N + n) * TAPS + tap
            tl.store(per_weight + share, tl.sum(total * p[:, None], 0), n < N)


def extend(
    grads: Sequence[Tensor], weight: Tensor, position: Tensor | None, problem: Problem
) -> tuple[Tensor, MapSums | None]:
    """The extended gradient (see `indexing`) and, given a position map, its partial sums.

    `grads` are the gradient's channels in parts. There is only one with a map, or with no padding.
    """
    if not problem.pad:
        (grad,) = grads
        return grad, None if position is None else map_sums(grad, weight, position, problem)
    height, width = problem.height + 2 * problem.pad, problem.width + 2 * problem.pad
    extended = grads[0].new_empty(problem.batch, height, width, len(weight))
    shares = extended.split([grad.shape[-1] for grad in grads], dim=-1)
    for grad, share in zip(grads, shares, strict=True):
        sums = _launch_extend(grad, share, weight, position, problem)
    return extended, sums


def map_sums(grad: Tensor, weight: Tensor, position: Tensor, problem: Problem) -> MapSums | None:
    """The partial sums of `extend` alone."""
    return _launch_extend(grad, None, weight, position, problem)


def _launch_extend(
    grad: Tensor, extended: Tensor | None, weight: Tensor, position: Tensor | None, problem: Problem
) -> MapSums | None:
    outputs, (all_outputs, taps, pitch) = grad.shape[-1], weight.shape
    height, width = problem.height + 2 * problem.pad, problem.width + 2 * problem.pad
    images = 1 if position is None else problem.batch  # that one program goes through
    channels = tile(outputs, 64)
    position_groups = triton.cdiv(height * width, _POSITIONS) * (problem.batch // images)
    channel_groups = triton.cdiv(outputs, channels)
    sums = None
    if position is not None:
        sums = MapSums(
            per_tap=grad.new_empty(channel_groups, taps, height * width, dtype=torch.float32),
            per_weight=grad.new_empty(position_groups, outputs, taps, dtype=torch.float32),
        )
    _extend[position_groups, channel_groups](
        grad=grad,
        extended=extended,
        position=position,
        map_weights=weight[:, :, -1] if sums else None,
        per_tap=sums.per_tap if sums else None,
        per_weight=sums.per_weight if sums else None,
        images=images,
        height=problem.height,
        width=problem.width,
        roll=problem.roll,
        N=outputs,
        EXTENDED_PITCH=all_outputs,
        PITCH=pitch,
        PAD=problem.pad,
        BP=_POSITIONS,
        BN=channels,
        num_warps=8,
    )
    return sums


@device_function
def _column_sums(
    rows: tl.tensor, count: int, i: tl.tensor, LENGTH: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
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
    grad_map_weights: tl.tensor,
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
    WEIGHT_BLOCKS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    MAP_WEIGHTS: tl.constexpr,
    MAP_ENTRIES: tl.constexpr,
) -> None:
    """Three sums in one launch: the weights, the position map's weights, and the map."""
    TAPS: tl.constexpr = 9 if PAD else 1
    MAP_WEIGHT_BLOCKS: tl.constexpr = (ROWS + MAP_WEIGHTS - 1) // MAP_WEIGHTS
    block = tl.program_id(0) - WEIGHT_BLOCKS
    if block < 0:
        if partials is not None:
            i = tl.program_id(0) * WEIGHTS + tl.arange(0, WEIGHTS)
            total = _column_sums(partials, splits, i, ROWS * K, 1)
            to = i // K * PITCH + i % K
            tl.store(grad_weight + to, total.to(grad_weight.dtype.element_ty), i < ROWS * K)
    elif grad_position is not None:
        if block < MAP_WEIGHT_BLOCKS:
            j = block * MAP_WEIGHTS + tl.arange(0, MAP_WEIGHTS)
            last = _column_sums(per_weight, shares, j, ROWS, 32)
            tl.store(
                grad_map_weights + j * PITCH, last.to(grad_map_weights.dtype.element_ty), j < ROWS
            )
        else:
            p = (block - MAP_WEIGHT_BLOCKS) * MAP_ENTRIES + tl.arange(0, MAP_ENTRIES)
            area = (height + 2 * PAD).to(tl.int64) * (width + 2 * PAD)
            gathered = tl.zeros((MAP_ENTRIES,), tl.float32)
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
    partials: Tensor | None,
    sums: MapSums | None,
    position: Tensor | None,
    problem: Problem,
    grad_weight: Tensor,
) -> Tensor | None:
    """Add up partial sums in a fixed order, and return the gradient of any `position`.

    `partials` fill the first K input channels of `grad_weight`, and `sums` the position map's.
    """
    outputs, taps, pitch = grad_weight.shape
    inputs = pitch - (position is not None)
    rows = outputs * taps
    programs = weight_blocks = 0 if partials is None else triton.cdiv(rows * inputs, _WEIGHTS)
    grad_position = None
    if position is not None:
        grad_position = torch.empty_like(position)
        programs += triton.cdiv(rows, _MAP_WEIGHTS) + triton.cdiv(position.numel(), _MAP_ENTRIES)
    _finish[(programs,)](
        partials=partials,
        per_tap=sums.per_tap if sums else None,
        per_weight=sums.per_weight if sums else None,
        grad_weight=None if partials is None else grad_weight,
        grad_map_weights=None if position is None else grad_weight[:, :, -1],
        grad_position=grad_position,
        splits=0 if partials is None else len(partials),
        shares=len(sums.per_weight) if sums else 0,
        height=problem.height,
        width=problem.width,
        roll=problem.roll,
        ROWS=rows,
        K=inputs,
        PITCH=pitch,
        PAD=problem.pad,
        GROUPS=len(sums.per_tap) if sums else 0,
        WEIGHT_BLOCKS=weight_blocks,
        WEIGHTS=_WEIGHTS,
        MAP_WEIGHTS=_MAP_WEIGHTS,
        MAP_ENTRIES=_MAP_ENTRIES,
    )
    return grad_position

"""BatchNorm + ReLU + residual over [rows, C]: one reduction and one elementwise pass each way."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.launch import device_function, kernel, relu, tile

_TILE = 2048
_MOST_RUNS = 256


@device_function
def _rows(block: tl.tensor, rows: int, c: tl.tensor, C: tl.constexpr, BM: tl.constexpr) -> Any:
    m = block.to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    return m * C + c, m < rows, (m < rows) & (c < C)


@device_function
def _channels(BC: tl.constexpr) -> Any:
    return tl.program_id(1) * BC + tl.arange(0, BC)[None, :]


@device_function
def _affine(norm: tl.tensor, eps: float, c: tl.tensor, C: tl.constexpr) -> Any:
    """Weight, bias, mean and inverse deviation."""
    weight = tl.load(norm[0] + c, c < C, other=0.0)
    bias = tl.load(norm[1] + c, c < C, other=0.0)
    mean = tl.load(norm[2] + c, c < C, other=0.0)
    return weight, bias, mean, 1 / tl.sqrt(tl.load(norm[3] + c, c < C, other=1.0) + eps)


@device_function
def _merge(count: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> Any:
    """Chan's rule down the rows: no large sums are subtracted."""
    total = tl.sum(count, 0, keep_dims=True)
    merged = tl.sum(count * mean, 0, keep_dims=True) / tl.maximum(total, 1.0)
    spread = squares + count * (mean - merged) * (mean - merged)
    return total, merged, tl.sum(spread, 0, keep_dims=True)


@kernel
def _partial_moments(
    x: tl.tensor,
    partials: tl.tensor,
    rows: int,
    C: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    c = _channels(BC)
    count = tl.zeros((BM, 1), tl.float32)
    mean, squares = tl.zeros((BM, BC), tl.float32), tl.zeros((BM, BC), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, BM), tl.num_programs(0)):
        at, valid, inside = _rows(tl.full((), block, tl.int32), rows, c, C, BM)
        v = tl.load(x + at, inside, other=0.0).to(tl.float32)
        count += valid.to(tl.float32)
        step = tl.where(valid, v - mean, 0.0)
        mean += step * (1 / tl.maximum(count, 1.0))
        squares += step * (v - mean)
    total, merged, spread = _merge(count, mean, squares)
    partials += tl.program_id(0) * 3 * C + c
    tl.store(partials, total + tl.zeros_like(merged), c < C)
    tl.store(partials + C, merged, c < C)
    tl.store(partials + 2 * C, spread, c < C)


@kernel
def _moments(
    partials: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
    runs: int,
    C: tl.constexpr,
    RUNS: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    c, run = _channels(BC), tl.arange(0, RUNS)[:, None]
    partials += run * 3 * C + c
    inside = (run < runs) & (c < C)
    total, merged, spread = _merge(
        tl.load(partials, inside, other=0.0),
        tl.load(partials + C, inside, other=0.0),
        tl.load(partials + 2 * C, inside, other=0.0),
    )
    tl.store(mean + c, merged, c < C)
    tl.store(var + c, spread / tl.maximum(total, 1.0), c < C)


@kernel
def _forward(
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    eps: float,
    rows: int,
    C: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    c = _channels(BC)
    weight, bias, mean, invstd = _affine(norm, eps, c, C)
    at, _, inside = _rows(tl.program_id(0), rows, c, C, BM)
    v = relu((tl.load(x + at, inside, other=0.0).to(tl.float32) - mean) * invstd * weight + bias)
    if residual is not None:
        v += tl.load(residual + at, inside, other=0.0).to(tl.float32)
    tl.store(out + at, v.to(out.dtype.element_ty), inside)


@device_function
def _gated(
    grad: tl.tensor, x: tl.tensor, at: tl.tensor, inside: tl.tensor, affine: tl.tensor
) -> Any:
    """The gradient behind the ReLU, and the normalised input."""
    weight, bias, mean, invstd = affine
    unit = (tl.load(x + at, inside, other=0.0).to(tl.float32) - mean) * invstd
    g = tl.load(grad + at, inside, other=0.0).to(tl.float32)
    return tl.where(unit * weight + bias <= 0, 0.0, g), unit


@kernel
def _partial_sums(
    grad: tl.tensor,
    x: tl.tensor,
    partials: tl.tensor,
    norm: tl.tensor,
    eps: float,
    rows: int,
    C: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    c = _channels(BC)
    affine = _affine(norm, eps, c, C)
    for_weight, for_bias = tl.zeros((BM, BC), tl.float32), tl.zeros((BM, BC), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, BM), tl.num_programs(0)):
        at, _, inside = _rows(tl.full((), block, tl.int32), rows, c, C, BM)
        g, unit = _gated(grad, x, at, inside, affine)
        for_weight += g * unit
        for_bias += g
    partials += tl.program_id(0) * 2 * C + c
    tl.store(partials, tl.sum(for_weight, 0, keep_dims=True), c < C)
    tl.store(partials + C, tl.sum(for_bias, 0, keep_dims=True), c < C)


@kernel
def _backward(
    grad: tl.tensor,
    x: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    eps: float,
    rows: int,
    C: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    c = _channels(BC)
    affine = _affine(norm, eps, c, C)
    at, _, inside = _rows(tl.program_id(0), rows, c, C, BM)
    g, unit = _gated(grad, x, at, inside, affine)
    if sums is not None:
        g -= (
            unit * (tl.load(sums + c, c < C, 0.0) / rows) + tl.load(sums + C + c, c < C, 0.0) / rows
        )
    tl.store(out + at, (g * (affine[0] * affine[3])).to(out.dtype.element_ty), inside)


def _tiling(x: Tensor) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
    channels = x.shape[-1]
    rows, across = x.numel() // channels, tile(channels, 64)
    down = _TILE // across
    return (triton.cdiv(rows, down), triton.cdiv(channels, across)), (rows, channels, down, across)


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    (blocks, across), tiling = _tiling(x)
    runs, channels = min(blocks, _MOST_RUNS), x.shape[-1]
    partials = x.new_empty(runs, 3, channels, dtype=torch.float32)
    _partial_moments[runs, across](x, partials, *tiling, num_warps=8)
    mean, var = partials.new_empty(channels), partials.new_empty(channels)
    _moments[1, triton.cdiv(channels, 8)](partials, mean, var, runs, channels, _MOST_RUNS, 8)
    return mean, var


def forward(x: Tensor, norm: tuple[Tensor, ...], eps: float, residual: Tensor | None) -> Tensor:
    """`norm` is weight, bias, mean and variance, in float32."""
    grid, tiling = _tiling(x)
    out = torch.empty_like(x)
    _forward[grid](x, residual, out, norm, eps, *tiling, num_warps=8)
    return out


def backward(
    grad: Tensor, x: Tensor, norm: tuple[Tensor, ...], eps: float, batch: bool
) -> tuple[Tensor, Tensor, Tensor]:
    grid, tiling = _tiling(x)
    runs = min(grid[0], _MOST_RUNS)
    partials = x.new_empty(runs, 2, x.shape[-1], dtype=torch.float32)
    _partial_sums[runs, grid[1]](grad, x, partials, norm, eps, *tiling, num_warps=8)
    sums, out = partials.sum(0), torch.empty_like(x)
    _backward[grid](grad, x, sums if batch else None, out, norm, eps, *tiling, num_warps=8)
    return out, sums[0], sums[1]

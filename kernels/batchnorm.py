"""BatchNorm + ReLU + residual over [rows, C]: one reduction and one elementwise pass each way."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.launch import device_function, kernel, load_float32, tile

_TILE = 2048
_MOST_RUNS = 256  # programs that share a reduction's rows
_MERGED_CHANNELS = 8  # in one program of `_moments`


class Norm(Protocol):
    """A BatchNorm whose statistics are known. Its tensors are float32."""

    @property
    def weight(self) -> Tensor: ...
    @property
    def bias(self) -> Tensor: ...
    @property
    def mean(self) -> Tensor: ...
    @property
    def var(self) -> Tensor: ...
    @property
    def eps(self) -> float: ...
    @property
    def leak(self) -> float: ...


@device_function
def _rows(block: tl.tensor, rows: int, c: tl.tensor, C: tl.constexpr, BM: tl.constexpr) -> tuple:
    m = block.to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    return m * C + c, m < rows, (m < rows) & (c < C)


@device_function
def _channels(BC: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) * BC + tl.arange(0, BC)[None, :]


@device_function
def _affine(norm: tl.tensor, eps: float, c: tl.tensor, C: tl.constexpr) -> tuple:
    """The weight, bias, mean and inverse deviation of the channels `c`."""
    weights, biases, means, variances = norm
    weight = tl.load(weights + c, c < C, other=0.0)
    bias = tl.load(biases + c, c < C, other=0.0)
    mean = tl.load(means + c, c < C, other=0.0)
    var = tl.load(variances + c, c < C, other=1.0)
    return weight, bias, mean, tl.rsqrt(var + eps)


@device_function
def _leaked(v: tl.tensor, LEAK: tl.constexpr) -> tl.tensor:
    """What a shut ReLU lets through of `v`. With no leak that is 0, even of an infinity."""
    if LEAK == 0:
        return tl.zeros_like(v)
    else:
        return LEAK * v


@device_function
def _merge(count: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> tuple:
    """Chan's rule down the rows: no large sums are subtracted."""
    total = tl.sum(count, 0, keep_dims=True)
    merged = tl.sum(count * mean, 0, keep_dims=True) / tl.maximum(total, 1.0)
    spread = squares + count * (mean - merged) * (mean - merged)
    return total, merged, tl.sum(spread, 0, keep_dims=True)


@device_function
def _store_run(
    runs: tl.tensor, run: tl.tensor, moments: tl.tuple, c: tl.tensor, C: tl.constexpr
) -> None:
    """`moments` are as `_merge` returns them."""
    count, mean, spread = moments
    first = runs + run.to(tl.int64) * (3 * C) + c
    tl.store(first, count + tl.zeros_like(mean), c < C)
    tl.store(first + C, mean, c < C)
    tl.store(first + 2 * C, spread / tl.maximum(count, 1.0), c < C)


@device_function
def note_moments(
    v: tl.tensor, exists: tl.tensor, runs: tl.tensor, run: tl.tensor, c: tl.tensor, C: tl.constexpr
) -> None:
    """Write the rows of the tile `v` that exist as one of the `runs` that `merged` takes."""
    count = exists.to(tl.float32)[:, None]
    v = tl.where(exists[:, None], v.to(tl.float32), 0.0)
    _store_run(runs, run, _merge(count, v, 0.0), c[None, :], C)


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
    _store_run(partials, tl.program_id(0), _merge(count, mean, squares), c, C)


@kernel
def _moments(
    partials: tl.tensor,
    out: tl.tensor,
    runs: int,
    C: tl.constexpr,
    RUNS: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Merge each RUNS of the `runs` into one."""
    c, run = _channels(BC), tl.program_id(0) * RUNS + tl.arange(0, RUNS)[:, None]
    partials += run.to(tl.int64) * (3 * C) + c
    inside = (run < runs) & (c < C)
    count, mean = load_float32(partials, inside), load_float32(partials + C, inside)
    squares = count * load_float32(partials + 2 * C, inside)
    _store_run(out, tl.program_id(0), _merge(count, mean, squares), c, C)


@kernel
def _forward(
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    eps: float,
    rows: int,
    LEAK: tl.constexpr,
    C: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    c = _channels(BC)
    weight, bias, mean, invstd = _affine(norm, eps, c, C)
    at, _, inside = _rows(tl.program_id(0), rows, c, C, BM)
    v = tl.load(x + at, inside, other=0.0).to(tl.float32)
    v = (v - mean) * invstd * weight + bias
    v = tl.where(v < 0, _leaked(v, LEAK), v)
    if residual is not None:
        v += tl.load(residual + at, inside, other=0.0).to(tl.float32)
    tl.store(out + at, v.to(out.dtype.element_ty), inside)


@device_function
def _gated(
    grad: tl.tensor,
    x: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    affine: tl.tensor,
    LEAK: tl.constexpr,
) -> tuple:
    """The gradient behind the ReLU, and the normalised input."""
    weight, bias, mean, invstd = affine
    normalised = (tl.load(x + at, inside, other=0.0).to(tl.float32) - mean) * invstd
    g = tl.load(grad + at, inside, other=0.0).to(tl.float32)
    return tl.where(normalised * weight + bias <= 0, _leaked(g, LEAK), g), normalised


@kernel
def _partial_sums(
    grad: tl.tensor,
    x: tl.tensor,
    partials: tl.tensor,
    norm: tl.tensor,
    eps: float,
    rows: int,
    LEAK: tl.constexpr,
    C: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    c = _channels(BC)
    affine = _affine(norm, eps, c, C)
    for_weight, for_bias = tl.zeros((BM, BC), tl.float32), tl.zeros((BM, BC), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, BM), tl.num_programs(0)):
        at, _, inside = _rows(tl.full((), block, tl.int32), rows, c, C, BM)
        g, normalised = _gated(grad, x, at, inside, affine, LEAK)
        for_weight += g * normalised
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
    LEAK: tl.constexpr,
    BATCH_STATISTICS: tl.constexpr,
    C: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    c = _channels(BC)
    affine = _affine(norm, eps, c, C)
    at, _valid, inside = _rows(tl.program_id(0), rows, c, C, BM)
    g, normalised = _gated(grad, x, at, inside, affine, LEAK)
    if BATCH_STATISTICS:
        through_var = tl.load(sums + c, c < C, other=0.0) / rows
        through_mean = tl.load(sums + C + c, c < C, other=0.0) / rows
        g -= normalised * through_var + through_mean
    weight, _bias, _mean, invstd = affine
    tl.store(out + at, (g * (weight * invstd)).to(out.dtype.element_ty), inside)


class _Tiling(NamedTuple):
    """How an image is cut. The fields are the kernels' keywords."""

    rows: int
    C: int
    BM: int
    BC: int
    num_warps: int = 8

    @classmethod
    def of(cls, x: Tensor) -> _Tiling:
        channels = x.shape[-1]
        across = tile(channels, 64)
        return cls(rows=x.numel() // channels, C=channels, BM=_TILE // across, BC=across)

    def grid(self) -> tuple[int, int]:
        return triton.cdiv(self.rows, self.BM), triton.cdiv(self.C, self.BC)

    def reduction_grid(self) -> tuple[int, int]:
        down, across = self.grid()
        return min(down, _MOST_RUNS), across


def _arguments(norm: Norm) -> dict[str, object]:
    return {
        "norm": (norm.weight, norm.bias, norm.mean, norm.var),
        "eps": norm.eps,
        "LEAK": norm.leak,
    }


def new_runs(like: Tensor, count: int, channels: int) -> Tensor:
    """Room for each channel's count, mean and variance in that many runs of pixels."""
    return like.new_empty(count, 3, channels, dtype=torch.float32)


def merged(runs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the population variance of each channel, over all the `runs`."""
    while len(runs) > 1:
        count, _, channels = runs.shape
        out = new_runs(runs, triton.cdiv(count, _MOST_RUNS), channels)
        _moments[len(out), triton.cdiv(channels, _MERGED_CHANNELS)](
            partials=runs, out=out, runs=count, C=channels, RUNS=_MOST_RUNS, BC=_MERGED_CHANNELS
        )
        runs = out
    _, mean, var = runs[0]
    return mean, var


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the population variance of each channel of an image, in float32."""
    tiling = _Tiling.of(x)
    count, across = tiling.reduction_grid()
    runs = new_runs(x, count, tiling.C)
    _partial_moments[count, across](x=x, partials=runs, **tiling._asdict())
    return merged(runs)


def forward(x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
    """residual + ReLU(norm(x))."""
    tiling = _Tiling.of(x)
    out = torch.empty_like(x)
    _forward[tiling.grid()](x=x, residual=residual, out=out, **_arguments(norm), **tiling._asdict())
    return out


def backward(
    grad: Tensor, x: Tensor, norm: Norm, batch_statistics: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, the weight and the bias.

    `batch_statistics` says that the mean and the variance came from `x`.
    """
    tiling = _Tiling.of(x)
    shared = {"grad": grad, "x": x, **_arguments(norm), **tiling._asdict()}
    runs, across = tiling.reduction_grid()
    partials = x.new_empty(runs, 2, tiling.C, dtype=torch.float32)
    _partial_sums[runs, across](partials=partials, **shared)
    sums = partials.sum(0)
    grad_x = torch.empty_like(x)
    _backward[tiling.grid()](sums=sums, out=grad_x, BATCH_STATISTICS=batch_statistics, **shared)
    grad_weight, grad_bias = sums
    return grad_x, grad_weight, grad_bias

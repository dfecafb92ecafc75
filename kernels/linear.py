"""A linear layer in half precision, with the GELU or the residual that follows it.

M counts tokens, K inputs and N outputs. `Primitives` says what each function takes and returns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.launch import device_function, kernel, load_float32
from uffc_fast.kernels.problem import Problem
from uffc_fast.kernels.products import TritonProducts

_GROUP = tl.constexpr(8)  # rows of tiles that go across together, so that L2 keeps both operands
_PEAK_DENSITY = tl.constexpr(1 / math.sqrt(2 * math.pi))
_DECAY = tl.constexpr(-0.5 / math.log(2))


@device_function
def _normal(v: tl.tensor) -> tuple:
    """A standard normal distribution's share below `v`, and its density there.

    It is within 1e-7 (Abramowitz and Stegun, 26.2.17), at half the instructions of `tl.erf`.
    """
    density = tl.exp2(v * v * _DECAY) * _PEAK_DENSITY
    root = tl.rsqrt(1 + 0.2316419 * tl.abs(v))  # one instruction, where a division is several
    t = root * root
    series = 0.319381530 + t * (
        -0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))
    )
    tail = density * t * series
    return tl.where(v < 0, tail, 1 - tail), density


@kernel
def _linear_product(
    parts: tl.tuple,
    weight: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    kept: tl.tensor,
    gelu_input: tl.tensor,
    tokens: int,
    K: tl.constexpr,
    N: tl.constexpr,
    ADJOINT: tl.constexpr,
    GELU: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """The input comes in `parts` of K columns. `weight` is [N, all of them], or the ADJOINT's."""
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    row, column = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    row, column = tl.swizzle2d(row, column, tl.cdiv(tokens, BM), ACROSS, _GROUP)
    m = (row * BM + tl.arange(0, BM)).to(tl.int64)[:, None]
    n = column * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for part in tl.static_range(len(parts)):
        for step in range((K + BK - 1) // BK):
            k = step * BK + tl.arange(0, BK)
            a = tl.load(parts[part] + m * K + k[None, :], (m < tokens) & (k < K)[None, :], 0.0)
            inputs = part * K + k[:, None]
            at = inputs * N + n if ADJOINT else n * (len(parts) * K) + inputs
            total = tl.dot(a, tl.load(weight + at, (k < K)[:, None] & (n < N), 0.0), total)

    at, inside = m * N + n, (m < tokens) & (n < N)
    if bias is not None:
        total += load_float32(bias + n, n < N)
    if residual is not None:
        total += load_float32(residual + at, inside)
    if kept is not None:
        tl.store(kept + at, total.to(kept.dtype.element_ty), inside)
    if GELU:
        total *= _normal(total)[0]
    if gelu_input is not None:
        v = load_float32(gelu_input + at, inside)
        share, density = _normal(v)
        total *= share + v * density
    tl.store(out + at, total.to(out.dtype.element_ty), inside)


def linear_product(
    parts: Sequence[Tensor],
    weight: Tensor,
    problem: Problem,
    *,
    adjoint: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    kept: Tensor | None = None,
    gelu: bool = False,
    gelu_input: Tensor | None = None,
) -> Tensor:
    """The `parts` side by side, times `weight` transposed; for the `adjoint`, times `weight`.

    Then, in this order: `bias` and `residual` are added, the result is written to `kept`, and it
    goes through a `gelu`, or is multiplied by a GELU's slope at `gelu_input`.
    """
    tokens, inputs = parts[0].shape
    outputs = weight.shape[adjoint]
    out = weight.new_empty(tokens, outputs)
    tiles = TritonProducts.tiles(problem, out.dtype, outputs, inputs)
    _linear_product[(problem.programs(outputs, tiles.of_output),)](
        parts=tuple(parts),
        weight=weight.contiguous(),
        out=out,
        bias=bias,
        residual=residual,
        kept=kept,
        gelu_input=gelu_input,
        tokens=tokens,
        K=inputs,
        N=outputs,
        ADJOINT=adjoint,
        GELU=gelu,
        **tiles._asdict(),
    )
    return out

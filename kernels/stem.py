"""The generator's 7x7 stem, with its padding and epilogue, as one product in half precision.

Its four channels are too few for a step of the tensor cores, so a step takes a whole row of taps.
"""

from __future__ import annotations

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.batchnorm import new_runs, note_moments
from uffc_fast.kernels.epilogue import arguments, store_with_epilogue
from uffc_fast.kernels.indexing import reflected
from uffc_fast.kernels.launch import kernel, tile
from uffc_fast.kernels.problem import Epilogue

FILTER = (4, 7, 7)  # the shape of one output's weights
_POSITIONS, _MOST_OUTPUTS = 128, 64  # in a tile


@kernel
def _stem_product(
    x: tl.tensor,
    packed: tl.tensor,
    out: tl.tensor,
    signs: tl.tensor,
    runs: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    positions: int,
    height: int,
    width: int,
    N: tl.constexpr,
    ADDEND_PITCH: tl.constexpr,
    RELU: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    first_n = tl.program_id(1) * BN
    n = tl.minimum(first_n + tl.arange(0, BN), N - 1)
    safe_m = tl.minimum(m, positions - 1)
    line = safe_m // width
    row = line % height
    k = tl.arange(0, 32)
    column = reflected((safe_m % width)[:, None] + (k // 4 - 3)[None, :], width)
    in_row = tl.max_contiguous(tl.multiple_of(column * 4 + (k % 4)[None, :], (1, 4)), (1, 4))
    total = tl.zeros((BM, BN), tl.float32)
    for tap_row in range(7):
        source = (line - row + reflected(row + tap_row - 3, height)).to(tl.int64) * width * 4
        a = tl.load(x + source[:, None] + in_row, (k < 28)[None, :], other=0.0)
        b = tl.load(packed + (n[None, :] * 7 + tap_row) * 32 + k[:, None])
        total = tl.dot(a, b, total)
    stored = store_with_epilogue(
        total,
        m,
        first_n,
        positions,
        out,
        signs,
        bias,
        addend,
        residual,
        gate,
        N,
        ADDEND_PITCH,
        RELU,
        BM,
        BN,
    )
    if runs is not None:
        note_moments(stored, m < positions, runs, tl.program_id(0), first_n + tl.arange(0, BN), N)


def pack(weight: Tensor, like: Tensor) -> Tensor:
    """[N, 7, 32] in the type of `like`: each row's 28 weights, and zeros."""
    return F.pad(weight.to(like.dtype).permute(0, 2, 3, 1).flatten(2), (0, 4))


def runs_for(x: Tensor, outputs: int) -> Tensor:
    """Room for the moments of each row of `stem_product`'s tiles."""
    return new_runs(x, triton.cdiv(x.shape[:-1].numel(), _POSITIONS), outputs)


def stem_product(
    x: Tensor,
    packed: Tensor,
    epilogue: Epilogue,
    signs: Tensor | None = None,
    runs: Tensor | None = None,
) -> Tensor:
    """`epilogue` of the convolution of the image `x`. It fills any sign bits, and any `runs`."""
    batch, height, width, _ = x.shape
    positions, outputs = batch * height * width, len(packed)
    out, across = x.new_empty(batch, height, width, outputs), tile(outputs, _MOST_OUTPUTS)
    _stem_product[triton.cdiv(positions, _POSITIONS), triton.cdiv(outputs, across)](
        x=x,
        packed=packed,
        out=out,
        signs=signs,
        runs=runs,
        positions=positions,
        height=height,
        width=width,
        N=outputs,
        BM=_POSITIONS,
        BN=across,
        num_warps=8,
        num_stages=3,
        **arguments(epilogue),
    )
    return out

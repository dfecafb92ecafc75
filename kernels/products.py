"""A convolution's three products as implicit GEMMs on the tensor cores.

csrc/ has a second implementation. In both, M counts positions, K input channels and N output
channels, and BM, BK and BN are a tile's share of each.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.batchnorm import new_runs, note_moments
from uffc_fast.kernels.epilogue import arguments, store_with_epilogue
from uffc_fast.kernels.indexing import reader, source
from uffc_fast.kernels.launch import device_function, kernel, tile, to_tf32
from uffc_fast.kernels.problem import Epilogue, Problem


@device_function
def _rounded(x: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    if TF32:
        return to_tf32(x)
    else:
        return x


@device_function
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """Its operands are already `_rounded`."""
    if a.dtype != tl.float32:
        return tl.dot(a, b, total)
    elif TF32:
        return tl.dot(a, b, total, input_precision="tf32")
    else:
        return tl.dot(a, b, total, input_precision="tf32x3")


@device_function
def _three_taps(
    i: tl.tensor,
    size: int,
    roll: int,
    PAD: tl.constexpr,
    ADJOINT: tl.constexpr,
    ZERO_PADDED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tuple:
    """What output `i` reads along one axis: back, centre and forward; negative for none."""
    if TRANSPOSED:  # output 2i takes the centre, and output 2i + 1 the other two
        return tl.where(i + 1 < size, i + 1, -1), i, i
    elif ZERO_PADDED:
        return i - PAD, i, tl.where(i + PAD < size, i + PAD, -1)
    elif ADJOINT:
        return (
            reader(i, -1, size, roll, PAD),
            reader(i, 0, size, roll, PAD),
            reader(i, 1, size, roll, PAD),
        )
    else:
        return source(i, -1, size, roll, PAD), i, source(i, 1, size, roll, PAD)


@kernel
def _gather_product(
    x: tl.tensor,
    packed: tl.tensor,
    out: tl.tensor,
    position: tl.tensor,
    weight: tl.tensor,
    signs: tl.tensor,
    runs: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    positions: int,
    height: int,
    width: int,
    roll: int,
    K: tl.constexpr,
    N: tl.constexpr,
    PAD: tl.constexpr,
    ADJOINT: tl.constexpr,
    ZERO_PADDED: tl.constexpr,
    STRIDE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    OUTPUTS_LAST: tl.constexpr,
    ADDEND_PITCH: tl.constexpr,
    RELU: tl.constexpr,
    TF32: tl.constexpr,
    HALF_SUMS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    TAPS: tl.constexpr = 9 if PAD else 1
    STEPS: tl.constexpr = (K + BK - 1) // BK
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    MARGIN: tl.constexpr = 2 * PAD if ADJOINT else 0
    # Neighbouring programs share their rows of `x`, which then come from L2.
    program = tl.program_id(0) // (4 if TRANSPOSED else 1)
    m = program // ACROSS * BM + tl.arange(0, BM)
    first_n = program % ACROSS * BN
    n = first_n + tl.arange(0, BN)
    safe_m, safe_n = tl.minimum(m, positions - 1), tl.minimum(n, N - 1)
    down, across = tl.cdiv(height, STRIDE), tl.cdiv(width, STRIDE)
    line, column = safe_m // across, safe_m % across * STRIDE
    first_row, row = line // down * (height + MARGIN), line % down * STRIDE
    above, level, below = _three_taps(row, height, roll, PAD, ADJOINT, ZERO_PADDED, TRANSPOSED)
    left, middle, right = _three_taps(column, width, 0, PAD, ADJOINT, ZERO_PADDED, TRANSPOSED)
    odd_row, odd_column = tl.program_id(0) // 2 % 2, tl.program_id(0) % 2  # if it is transposed
    taps = 1 << (odd_row + odd_column) if TRANSPOSED else TAPS

    total = tl.zeros((BM, BN), tl.float32)
    for step in range(taps * STEPS):
        tap = step // STEPS
        if TRANSPOSED:
            tap_row = tl.where(odd_row == 1, 2 * (tap >> odd_column), 1)
            tap = 3 * tap_row + tl.where(odd_column == 1, 2 * (tap & 1), 1)
        k = step % STEPS * BK + tl.arange(0, BK)
        r = tl.where(tap < 3, above, tl.where(tap < 6, level, below))
        c = tl.where(tap % 3 == 0, left, tl.where(tap % 3 == 1, middle, right))
        rows = x + ((first_row + r) * (width + MARGIN) + c).to(tl.int64)[:, None] * K + k[None, :]
        if OUTPUTS_LAST:
            columns = packed + k[:, None] * N + n[None, :]
            wanted = (k < K)[:, None] & (n < N)[None, :]
        else:
            columns = packed + (safe_n[None, :] * TAPS + tap) * K + k[:, None]
            wanted = (k < K)[:, None]
        if ADJOINT or (ZERO_PADDED or TRANSPOSED):
            a = tl.load(rows, ((r | c) >= 0)[:, None] & (k < K)[None, :], other=0.0)
        else:
            a = tl.load(rows, (k < K)[None, :], other=0.0)
        b = tl.load(columns, wanted, other=0.0)
        if HALF_SUMS:  # a GeForce card multiplies twice as fast so
            total += tl.dot(a, b, out_dtype=tl.float16).to(tl.float32)
        else:
            total = _dot(_rounded(a, TF32), b, total, TF32)

    if position is not None:  # the extra channel: one more product, over the taps
        t = tl.arange(0, 16)
        under = source(row[:, None], t[None, :] // 3 - 1, height, roll, PAD) * width
        under += source(column[:, None], t[None, :] % 3 - 1, width, 0, PAD)
        map_taps = tl.load(position + under, (t < TAPS)[None, :], other=0.0)
        last = weight + (safe_n[None, :] * TAPS + t[:, None]) * (K + 1) + K
        map_weights = tl.load(last, (t < TAPS)[:, None], other=0.0)
        kind = x.dtype.element_ty
        map_taps = _rounded(map_taps.to(tl.float32).to(kind), TF32)
        total = _dot(map_taps, _rounded(map_weights.to(tl.float32).to(kind), TF32), total, TF32)
    if TRANSPOSED:
        pixel = (2 * line + odd_row) * (2 * width) + 2 * column + odd_column
        m = tl.where(m < positions, pixel, 4 * positions)
        positions *= 4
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
        run = program // ACROSS * 4 + tl.program_id(0) % 4 if TRANSPOSED else program // ACROSS
        note_moments(stored, m < positions, runs, run, n, N)


@kernel
def _weight_product(
    grad: tl.tensor,
    x: tl.tensor,
    partials: tl.tensor,
    positions: int,
    height: int,
    width: int,
    roll: int,
    steps: int,
    K: tl.constexpr,
    N: tl.constexpr,
    PAD: tl.constexpr,
    TF32: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    TAPS: tl.constexpr = 9 if PAD else 1
    ACROSS: tl.constexpr = (K + BK - 1) // BK
    tap = tl.program_id(0) % TAPS
    k = tl.program_id(0) // TAPS % ACROSS * BK + tl.arange(0, BK)
    n = tl.program_id(0) // TAPS // ACROSS * BN + tl.arange(0, BN)
    first = tl.program_id(1) * steps * BM
    # Rows and columns advance by carries: dividing would cost as much as the product.
    row = (first + tl.arange(0, BM)) // width % height
    column = (first + tl.arange(0, BM)) % width
    more_rows, more_columns = BM // width % height, BM % width

    total = tl.zeros((BN, BK), tl.float32)
    for step in range(steps):
        m = first + step * BM + tl.arange(0, BM)
        read = m + (source(row, tap // 3 - 1, height, roll, PAD) - row) * width
        read += source(column, tap % 3 - 1, width, 0, PAD) - column
        valid = m < positions
        # Loaded transposed: `tl.trans` would send it through registers, and not `cp.async`.
        g = tl.load(
            grad + m.to(tl.int64)[None, :] * N + n[:, None], valid[None, :] & (n < N)[:, None], 0.0
        )
        a = tl.load(
            x + read.to(tl.int64)[:, None] * K + k[None, :], valid[:, None] & (k < K)[None, :], 0.0
        )
        total = _dot(_rounded(g, TF32), _rounded(a, TF32), total, TF32)
        column += more_columns
        row += more_rows + (column >= width).to(tl.int32)
        column = tl.where(column >= width, column - width, column)
        row = tl.where(row >= height, row - height, row)
    at = ((tl.program_id(1).to(tl.int64) * N + n[:, None]) * TAPS + tap) * K + k[None, :]
    tl.store(partials + at, total, (n < N)[:, None] & (k < K)[None, :])


class Tiles(NamedTuple):
    """The launch's keywords of these names."""

    BM: int
    BN: int
    BK: int
    num_warps: int
    num_stages: int

    def fitted(self, outputs: int, inputs: int) -> Tiles:
        """Narrower where there are fewer channels, or where half of a last tile would be empty."""
        if outputs > self.BN == 128 and 0 < outputs % 128 <= 64:
            return self._replace(BN=64, num_warps=self.num_warps // 2).fitted(outputs, inputs)
        return self._replace(BN=tile(outputs, self.BN), BK=tile(inputs, self.BK))

    @property
    def of_output(self) -> tuple[int, int]:
        """The positions and the channels of one tile of results."""
        return self.BM, self.BN


def _tilings(dtype: torch.dtype, tf32: bool, outputs: int, inputs: int) -> dict[str, Tiles]:
    """All stay within the 99 KB of shared memory that sm_86 gives a block."""
    large = Tiles(BM=128, BN=128, BK=64, num_warps=8, num_stages=3)
    small = Tiles(BM=64, BN=64, BK=64, num_warps=4, num_stages=4)
    if dtype == torch.float32:
        small = Tiles(BM=64, BN=64, BK=32 if tf32 else 16, num_warps=4, num_stages=3)
        large = small._replace(BM=128, num_warps=8)
    return {"large": large.fitted(outputs, inputs), "small": small.fitted(outputs, inputs)}


class TritonProducts:
    """`Products` in Triton."""

    takes_strides = True

    def __init__(self) -> None:
        self._both_tilings_compiled: set[tuple[object, ...]] = set()

    @staticmethod
    def best_tiling(problem: Problem, dtype: torch.dtype, outputs: int, inputs: int) -> str:
        """Which of `TILINGS` `gather_product` takes."""
        large, small = _tilings(dtype, problem.tf32, outputs, inputs).values()
        is_large = problem.takes_large_tiles(outputs, large.of_output, small.of_output)
        return "large" if is_large else "small"

    @classmethod
    def tiles(cls, problem: Problem, dtype: torch.dtype, outputs: int, inputs: int) -> Tiles:
        """Those of `best_tiling`."""
        tilings = _tilings(dtype, problem.tf32, outputs, inputs)
        return tilings[cls.best_tiling(problem, dtype, outputs, inputs)]

    def runs_for(self, x: Tensor, problem: Problem, outputs: int) -> Tensor:
        """Room for the moments of each row of `gather_product`'s tiles."""
        down, _ = self.tiles(problem, x.dtype, outputs, x.shape[-1]).of_output
        return new_runs(x, problem.programs(outputs, (down, outputs)), outputs)

    def gather_product(
        self,
        x: Tensor,
        packed: Tensor,
        problem: Problem,
        epilogue: Epilogue,
        *,
        position: Tensor | None = None,
        weight: Tensor | None = None,
        signs: Tensor | None = None,
        adjoint: bool = False,
        runs: Tensor | None = None,
    ) -> Tensor:
        """With one tap, `packed` may be the transpose of contiguous weights."""
        outputs, _, inputs = packed.shape
        out = x.new_empty(*problem.output_shape, outputs)
        keywords = {
            "position": position,
            "weight": weight,
            "signs": signs,
            "runs": runs,
            "K": inputs,
            "N": outputs,
            "PAD": problem.pad,
            "ADJOINT": adjoint,
            "ZERO_PADDED": problem.zero_padded,
            "STRIDE": problem.stride,
            "TRANSPOSED": problem.transposed,
            "OUTPUTS_LAST": not packed.is_contiguous(),
            "TF32": problem.tf32,
            "HALF_SUMS": problem.half_sums,
            **arguments(epilogue),
        }
        if keywords["OUTPUTS_LAST"]:  # left to itself, ptxas spills to stay at 96
            keywords["maxnreg"] = 255

        def launch(tiles: Tiles, count: int) -> None:
            _gather_product[(count,)](
                x=x,
                packed=packed,
                out=out,
                positions=problem.positions,
                height=problem.height,
                width=problem.width,
                roll=problem.roll,
                **keywords,
                **tiles._asdict(),
            )

        tilings = _tilings(x.dtype, problem.tf32, outputs, inputs)
        chosen = tilings.pop(self.best_tiling(problem, x.dtype, outputs, inputs))
        (other,) = tilings.values()
        constants = [k.dtype if isinstance(k, Tensor) else k for k in keywords.values()]
        variant = (x.device, x.dtype, *constants)
        if problem.tiling is None and variant not in self._both_tilings_compiled:
            launch(other, 0)  # compile it now, not when another image size comes
            self._both_tilings_compiled.add(variant)
        launch(chosen, problem.programs(outputs, chosen.of_output))
        return out

    def weight_product(self, grad: Tensor, x: Tensor, problem: Problem) -> Tensor:
        outputs, inputs = grad.shape[-1], x.shape[-1]
        side, run = (64, 32) if x.dtype == torch.float32 else (128, 64)
        tiles = Tiles(BM=run, BN=side, BK=side, num_warps=8, num_stages=3).fitted(outputs, inputs)
        programs = problem.taps * triton.cdiv(outputs, tiles.BN) * triton.cdiv(inputs, tiles.BK)
        splits = problem.splits(programs)
        partials = x.new_empty(splits, outputs, problem.taps, inputs, dtype=torch.float32)
        _weight_product[programs, splits](
            grad=grad,
            x=x,
            partials=partials,
            positions=problem.positions,
            height=problem.height,
            width=problem.width,
            roll=problem.roll,
            steps=triton.cdiv(problem.positions, splits * run),
            K=inputs,
            N=outputs,
            PAD=problem.pad,
            TF32=problem.tf32,
            **tiles._asdict(),
        )
        return partials

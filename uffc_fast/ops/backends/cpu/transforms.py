"""Winograd's transforms on a CPU. Its products are float32 whatever the image's type."""

import functools
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from uffc_fast.kernels import toom_cook
from uffc_fast.kernels.toom_cook import Tiles
from uffc_fast.ops.backends.cpu import passes
from uffc_fast.ops.backends.cpu.library import product
from uffc_fast.ops.backends.protocol import PLAIN, Epilogue, Geometry
from uffc_fast.ops.backends.torch import position as position_map
from uffc_fast.ops.backends.torch.padding import roll_rows
from uffc_fast.ops.tensors import from_taps

Points = Sequence[Tensor]  # 36 contiguous matrices, as the products come

_CACHE_LINE = 16  # elements


@functools.lru_cache(maxsize=64)
def _covered(tiles: Tiles, side: int) -> tuple[list[list[int]], ...]:
    """The rows and the columns of each tile of `side`: 6 inputs, or 4 outputs. -1 is none."""
    step, margin = tiles.dilation, (side - toom_cook.OUTPUTS) // 2
    reach = 0 if tiles.zero_padded else margin * step

    def axis(size: int, roll: int) -> list[list[int]]:
        def entry(i: int) -> int:
            mirrored = min(abs(i), 2 * size - 2 - i)
            return (mirrored - roll) % size if -reach <= i < size + reach else -1

        starts = [t // step * 4 * step + t % step for t in range(tiles.along(size))]
        return [[entry(start + (i - margin) * step) for i in range(side)] for start in starts]

    return axis(tiles.height, tiles.roll), axis(tiles.width, 0)


def _run(tiles: Tiles, run: range, side: int, channels: int) -> object:
    kind = getattr(passes.module(), f"Run{side}")
    return kind(run.start, len(run), tiles.height, tiles.width, channels, *_covered(tiles, side))


def _filters(outputs: int, inputs: int) -> object:
    """Each output channel's taps, as an image of one tile."""
    return passes.module().Run3(0, outputs, 3, 3, inputs, [(0, 1, 2)], [(0, 1, 2)])


def _addresses(points: Points) -> list[int]:
    return [matrix.data_ptr() for matrix in points]


class _Scratch(threading.local):
    """Memory for each kind of operand, kept since fresh pages cost more than a transform."""

    def __init__(self) -> None:
        self._rooms: dict[str, Tensor] = {}

    def take(self, kind: str, rows: int, columns: int) -> Tensor:
        """float32 [36, rows, columns], until this thread next takes that `kind`."""
        pitch = rows * columns + _CACHE_LINE  # or all 36 would compete for one set of the cache
        if kind not in self._rooms or len(self._rooms[kind]) < 36 * pitch:
            with torch.inference_mode(False):
                self._rooms[kind] = torch.empty(36 * pitch, dtype=torch.float32, device="cpu")
        return self._rooms[kind].as_strided((36, rows, columns), (pitch, columns, 1))


_SCRATCH = _Scratch()


def _to_points(x: Tensor, run: object, matrix: toom_cook.Matrix, out: Tensor) -> Tensor:
    addresses, threads = passes.Addresses(), torch.get_num_threads()
    passes.module().to_points(run, matrix, addresses.image(x), _addresses(out.unbind()), threads)
    return out


def _from_points(
    sums: Points,
    run: object,
    matrix: toom_cook.Matrix,
    out: Tensor,
    shared: Tensor | None = None,
    epilogue: Epilogue = PLAIN,
    signs: Tensor | None = None,
) -> None:
    addresses = passes.Addresses()
    to = addresses.destination(out, epilogue, signs)
    threads = torch.get_num_threads()
    passes.module().from_points(run, matrix, _addresses(sums), addresses.image(shared), to, threads)


def _products(*operands: Tensor | Points) -> Points:
    """The 36 `product`s. Each is too small to share between threads, so each gets one."""
    calls = list(zip(*operands, strict=True))
    threads = min(torch.get_num_threads(), len(calls))
    return passes.module().side_by_side(lambda i: product(*calls[i]), len(calls), threads)


def _geometry(tiles: Tiles) -> Geometry:
    return Geometry(tiles.dilation, rolled=tiles.roll > 0)


class CpuTransforms:
    """`Transforms` for the images and weights that the passes take."""

    forward_run: int | None = 320  # so that a run stays in the last level of the cache
    backward_run: int | None = 320
    keeps_weights = False  # reading four times as much from memory is no quicker

    def weights(self, taps: Tensor, like: Tensor, adjoint: bool) -> Tensor:
        shape = (len(taps), like.shape[-1])
        return _to_points(
            taps, _filters(*shape), toom_cook.WEIGHT, _SCRATCH.take("weights", *shape)
        )

    @staticmethod
    def _transformed(
        kind: str, x: Tensor, tiles: Tiles, run: range, matrix: toom_cook.Matrix
    ) -> Tensor:
        channels, side = x.shape[-1], len(matrix[0])
        return _to_points(
            x, _run(tiles, run, side, channels), matrix, _SCRATCH.take(kind, len(run), channels)
        )

    def inputs(self, x: Tensor, tiles: Tiles, run: range) -> Tensor:
        return self._transformed("inputs", x, tiles, run, toom_cook.INPUT)

    def gradients(self, grad: Tensor, tiles: Tiles, run: range) -> Tensor:
        return self._transformed("gradients", grad, tiles, run, toom_cook.GRADIENT)

    def multiply(self, rows: Tensor, weights: Tensor, adjoint: bool) -> Points:
        return _products(rows, weights if adjoint else weights.mT)

    def correlate(
        self, gradients: Tensor, x: Tensor, tiles: Tiles, run: range, so_far: Points | None
    ) -> Points:
        """The first operand must be copied, so it is the narrower: with K < N this is [K, N]."""
        operands = (gradients, self.inputs(x, tiles, run))
        narrower, wider = sorted(operands, key=lambda points: points.shape[2])
        turned = _SCRATCH.take("turned", narrower.shape[2], len(run)).copy_(narrower.mT)
        earlier = [] if so_far is None else [so_far]
        return _products(turned, wider, *earlier)

    def outputs(
        self,
        sums: Points,
        tiles: Tiles,
        run: range,
        shared: Tensor | None,
        epilogue: Epilogue,
        out: Tensor,
        signs: Tensor | None,
    ) -> None:
        where = _run(tiles, run, toom_cook.OUTPUTS, out.shape[-1])
        _from_points(sums, where, toom_cook.OUTPUT, out, shared, epilogue, signs)

    def spread(self, sums: Points, tiles: Tiles, run: range, so_far: Tensor | None) -> Tensor:
        channels, addresses = sums[0].shape[1], passes.Addresses()
        if so_far is None:
            so_far = sums[0].new_zeros(tiles.batch, tiles.height, tiles.width, channels)
        passes.module().add_from_points(
            _run(tiles, run, toom_cook.SIDE, channels),
            toom_cook.INPUT_GRADIENT,
            _addresses(sums),
            addresses.image(so_far),
            torch.get_num_threads(),
        )
        return so_far

    def input_gradient(
        self, spread: Tensor, tiles: Tiles, epilogue: Epilogue, like: Tensor
    ) -> Tensor:
        if spread.dtype != like.dtype:
            return passes.finish(spread, epilogue, out=like.new_empty(like.shape))
        return spread if epilogue.is_empty else passes.finish(spread, epilogue, out=spread)

    def weight_gradient(self, sums: Points, out: Tensor) -> None:
        rows, columns = sums[0].shape
        is_turned = rows != len(out)
        taps = out.new_empty(rows, 9, columns) if is_turned else out
        _from_points(sums, _filters(rows, columns), toom_cook.WEIGHT_GRADIENT, taps)
        if is_turned:
            out[:, :, :rows] = taps.transpose(0, 2)

    def map_term(self, position: Tensor, taps: Tensor, tiles: Tiles) -> Tensor:
        like = position.new_empty(0, dtype=torch.float32)
        term = position_map.forward(position, from_taps(taps), _geometry(tiles), like)
        return roll_rows(term[None], -tiles.roll)[0]

    def map_gradient(
        self, grad: Tensor, position: Tensor, taps: Tensor, tiles: Tiles, out: Tensor
    ) -> Tensor:
        summed = roll_rows(grad.sum(0, keepdim=True, dtype=torch.float32), tiles.roll)
        weight, geometry = from_taps(taps), _geometry(tiles)
        from_taps(out)[:, -1], found = position_map.backward(summed, position, weight, geometry)
        return found

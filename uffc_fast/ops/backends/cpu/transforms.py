"""Winograd's way on a CPU. Its products are float32 whatever the image's type."""

import functools
import threading
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.kernels import toom_cook
from uffc_fast.kernels.toom_cook import Tiles
from uffc_fast.ops.backends.cpu import passes
from uffc_fast.ops.backends.protocol import Epilogue
from uffc_fast.ops.backends.torch.padding import reflect, roll_rows

_CACHE_LINE = 16  # elements
# The passes take every matrix as it leads to the points, and apply these three transposed.
_FORM = toom_cook.FORMS[3]
_OUTPUT, _INPUT_GRADIENT, _WEIGHT_GRADIENT = (
    tuple(zip(*matrix, strict=True))
    for matrix in (_FORM.output, _FORM.input_gradient, _FORM.weight_gradient)
)


def _covered(tiles: Tiles, side: int) -> tuple[list[list[int]], ...]:
    """The rows and the columns of each tile of `side`: 6 inputs, or 4 outputs. -1 is none."""
    step, margin = tiles.dilation, (side - tiles.outputs) // 2
    reach = 0 if tiles.zero_padded else margin * step

    def axis(size: int, roll: int) -> list[list[int]]:
        def entry(i: int) -> int:
            mirrored = min(abs(i), 2 * size - 2 - i)
            return (mirrored - roll) % size if -reach <= i < size + reach else -1

        starts = [t // step * 4 * step + t % step for t in range(tiles.along(size))]
        return [[entry(start + (i - margin) * step) for i in range(side)] for start in starts]

    return axis(tiles.height, tiles.roll), axis(tiles.width, 0)


@functools.lru_cache(maxsize=256)
def _run(module: ModuleType, tiles: Tiles, run: range, matrix: toom_cook.Matrix) -> object:
    side = len(matrix[0])
    kind = getattr(module, f"Run{side}")
    return kind(run.start, len(run), tiles.height, tiles.width, *_covered(tiles, side), matrix)


def _points(matrices: Tensor) -> object:
    strides = (stride * matrices.itemsize for stride in matrices.stride())
    return passes.module().Points(matrices.data_ptr(), *matrices.shape[1:], *strides)


class _Scratch(threading.local):
    """Memory for the first operand, kept since fresh pages cost more than a transform."""

    def __init__(self) -> None:
        self._room = torch.empty(0, device="cpu")

    def take(self, rows: int, columns: int) -> Tensor:
        """float32 [36, rows, columns], until this thread next takes any."""
        # Spare lines, or the rows and the 36 matrices would compete for a few sets of the cache.
        row_pitch = columns + _CACHE_LINE
        pitch = (rows | 1) * row_pitch
        if len(self._room) < 36 * pitch:
            with torch.inference_mode(False):
                self._room = torch.empty(36 * pitch, dtype=torch.float32, device="cpu")
        return self._room.as_strided((36, rows, columns), (pitch, row_pitch, 1))


_SCRATCH = _Scratch()


def _tiled(
    x: Tensor, tiles: Tiles, run: range, matrix: toom_cook.Matrix, addresses: passes.Addresses
) -> object:
    kind = getattr(passes.module(), f"TiledImage{len(matrix[0])}")
    return kind(_run(passes.module(), tiles, run, matrix), addresses.image(x))


def _transformed(
    images: list[Tensor], tiles: Tiles, run: range, matrix: toom_cook.Matrix
) -> Tensor:
    channels, addresses = [x.shape[-1] for x in images], passes.Addresses()
    out = _SCRATCH.take(len(run), sum(channels))
    for x, columns in zip(images, out.split(channels, dim=2), strict=True):
        image = _tiled(x, tiles, run, matrix, addresses)
        passes.module().to_points(image, _points(columns), torch.get_num_threads())
    return out


class _Filters(NamedTuple):
    """Weights that will be transformed a panel at a time, by the thread that multiplies them."""

    weight: Tensor
    channels: int  # of the product


class _Product(NamedTuple):
    """A product that will be taken together with the transform that follows it."""

    rows: Tensor
    filters: _Filters
    adjoint: bool

    def write(self, output: object, addresses: passes.Addresses) -> None:
        weight, channels = self.filters
        module = passes.module()
        filters = module.Filters(addresses.weights(weight, self.adjoint), _FORM.weight)
        module.multiply_into(_points(self.rows), filters, channels, output, torch.get_num_threads())


@functools.lru_cache(maxsize=8)
def _under_taps(tiles: Tiles) -> Tensor:
    """[H, W, 9]: which entry of a position map each tap of each output reads."""
    entries = torch.arange(tiles.height * tiles.width, device="cpu").view(1, tiles.height, -1, 1)
    step = tiles.dilation
    padded = reflect(entries, step, tiles.roll)
    windows = padded.unfold(1, 2 * step + 1, 1).unfold(2, 2 * step + 1, 1)[..., ::step, ::step]
    return roll_rows(windows.flatten(3), -tiles.roll)[0]


class CpuTransforms:
    """`Transforms` for the images and weights that the passes take."""

    forward_run: int | None = 320  # so that a run stays in the last level of the cache
    backward_run: int | None = 320
    keeps_weights = False  # reading four times as much from memory is no quicker

    def weights(self, weight: Tensor, like: Tensor, adjoint: bool) -> _Filters:
        return _Filters(weight, channels=like.shape[-1] if adjoint else len(weight))

    def inputs(self, x: Tensor, tiles: Tiles, run: range) -> Tensor:
        return _transformed([x], tiles, run, _FORM.input)

    def gradients(self, grad: Tensor, more: Tensor | None, tiles: Tiles, run: range) -> Tensor:
        return _transformed([grad] if more is None else [grad, more], tiles, run, _FORM.gradient)

    def multiply(self, rows: Tensor, weights: _Filters, adjoint: bool) -> _Product:
        return _Product(rows, weights, adjoint)

    def correlate(
        self,
        gradients: Tensor,
        x: Tensor,
        weight: Tensor,
        tiles: Tiles,
        run: range,
        so_far: Tensor | None,
    ) -> Tensor:
        """Its sums are already transformed back, to float32 taps."""
        module, addresses = passes.module(), passes.Addresses()
        outputs, inputs, _, _ = weight.shape
        taps = gradients.new_empty(outputs, 9, inputs) if so_far is None else so_far
        each_filter = module.Run3(0, outputs, 3, 3, [(0, 1, 2)], [(0, 1, 2)], _WEIGHT_GRADIENT)
        to = addresses.destination(taps, Epilogue(addend=so_far))
        module.multiply_into(
            _points(gradients.mT),
            _tiled(x, tiles, run, _FORM.input, addresses),
            x.shape[-1],
            module.TiledOutput3(each_filter, addresses.image(None), to),
            torch.get_num_threads(),
        )
        return taps

    def outputs(
        self,
        sums: _Product,
        tiles: Tiles,
        run: range,
        map_term: Tensor | None,
        epilogue: Epilogue,
        out: Tensor,
        signs: Tensor | None,
    ) -> None:
        where, addresses = _run(passes.module(), tiles, run, _OUTPUT), passes.Addresses()
        to = addresses.destination(out, epilogue, signs)
        sums.write(passes.module().TiledOutput4(where, addresses.image(map_term), to), addresses)

    def input_gradient(
        self,
        sums: _Product,
        tiles: Tiles,
        run: range,
        so_far: Tensor | None,
        epilogue: Epilogue,
        like: Tensor,
    ) -> Tensor:
        total = sums.rows.new_zeros(like.shape) if so_far is None else so_far
        module, addresses = passes.module(), passes.Addresses()
        where = _run(module, tiles, run, _INPUT_GRADIENT)
        to = addresses.destination(total, Epilogue(addend=total))
        sums.write(module.TiledOutput6(where, addresses.image(None), to), addresses)
        if run.stop < len(tiles.every):
            return total
        if total.dtype != like.dtype:
            return passes.finish(total, epilogue, out=like.new_empty(like.shape))
        return total if epilogue.is_empty else passes.finish(total, epilogue, out=total)

    def weight_gradient(self, sums: Tensor, weight: Tensor) -> Tensor:
        return sums.to(weight.dtype)

    def map_term(self, position: Tensor, taps: Tensor, tiles: Tiles) -> Tensor:
        under_taps = position.float().take(_under_taps(tiles._replace(batch=1)))
        return F.linear(under_taps, taps[:, :, -1].float())

    def map_gradient(
        self, grad: Tensor, position: Tensor, taps: Tensor, tiles: Tiles, out: Tensor
    ) -> Tensor:
        entries = _under_taps(tiles._replace(batch=1)).flatten(0, 1)
        summed = grad.sum(0, dtype=torch.float32).flatten(0, 1)
        out[:, :, -1] = summed.T @ position.float().take(entries)
        shares = summed @ taps[:, :, -1].float()
        found = summed.new_zeros(position.numel()).index_add_(0, entries.view(-1), shares.view(-1))
        return found.view(position.shape).to(position.dtype)

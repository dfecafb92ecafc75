"""Winograd's transforms, with the padding, the roll, the scaling and the epilogue folded in.

A program takes BC channels of one tile, and holds each of the tile's values as a [1, BC] tensor. A
tile is a tuple of those, row by row. `Transforms` says what each function takes and returns.

The products are taken in float16, so their operands are scaled by a *peak*, a largest magnitude.
Each tile has its own, found as it is transformed: a bright DC bin then costs no other tile a digit.
"""

# Triton has no lists, so a tile grows as a tuple, whose type mypy would hold fixed.
# mypy: disable-error-code="assignment"

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels import operands, toom_cook
from uffc_fast.kernels.epilogue import arguments, store_with_epilogue
from uffc_fast.kernels.indexing import reflected, unrolled
from uffc_fast.kernels.launch import Kernel, device_function, kernel, load_float32
from uffc_fast.kernels.problem import Epilogue, Problem
from uffc_fast.kernels.toom_cook import Tiles

_CHANNELS = 128  # on two warps: two values a thread, so that a tile's 36 stay in registers
MOST_DILATION = 2  # of a gradient: beyond it, a reflection would leave its own grid of tiles
MOST_CHANNELS = 512  # that one program can hold, to find their tile's peak
# What a peak becomes in float16. A weight's becomes 1, so no sum over the channels can overflow.
_OPERAND_PEAK = tl.constexpr(64.0)
_MATCHED_PEAK = tl.constexpr(2.0**14)  # of an input for the weights' gradient, summed in float32
_LEAST_PEAK = tl.constexpr(1e-30)  # so that zeros have a scale


class Scaled(NamedTuple):
    """An operand: float16 [36, rows, channels], and the peaks of its rows or of them all."""

    points: Tensor
    peaks: Tensor


class Sums(NamedTuple):
    """A product, and the peaks of its two operands."""

    points: Tensor
    first_peaks: Tensor
    second_peaks: Tensor


class MapTerm(NamedTuple):
    """A position map, and its weights as [9, N]."""

    position: Tensor
    weights: Tensor


def _flat(matrix: toom_cook.Matrix) -> tuple[float, ...]:
    return tuple(entry for row in matrix for entry in row)


@device_function
def _times(MATRIX: tl.constexpr, ROWS: tl.constexpr, values: tl.tuple) -> tuple:
    """The flat `MATRIX` of ROWS rows, times a column of `values`."""
    results = ()
    for row in tl.static_range(ROWS):
        total = tl.zeros_like(values[0])
        for column in tl.static_range(len(values)):
            if MATRIX[row * len(values) + column] != 0:
                total += MATRIX[row * len(values) + column] * values[column]
        results += (total,)
    return results


@device_function
def _both_axes(
    MATRIX: tl.constexpr, ROWS: tl.constexpr, SIDE: tl.constexpr, tile: tl.tuple
) -> tuple:
    """`MATRIX`, which is [ROWS, SIDE], along both axes of a SIDE x SIDE `tile`."""
    columns = ()
    for column in tl.static_range(SIDE):
        values = ()
        for row in tl.static_range(SIDE):
            values += (tile[row * SIDE + column],)
        columns += _times(MATRIX, ROWS, values)
    results = ()
    for row in tl.static_range(ROWS):
        values = ()
        for column in tl.static_range(SIDE):
            values += (columns[column * ROWS + row],)
        results += _times(MATRIX, ROWS, values)
    return results


@device_function
def _channels(BC: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) * BC + tl.arange(0, BC)[None, :]


@device_function
def _peak(peak: tl.tensor) -> tl.tensor:
    found = tl.load(peak).to(tl.float32)
    return tl.where(found < _LEAST_PEAK, _LEAST_PEAK, found)


@device_function
def _noted_peak(tile: tl.tuple, peaks: tl.tensor) -> tl.tensor:
    """The peak of this program's `tile`, which is also written to its place in `peaks`."""
    highest = tl.zeros_like(tile[0])
    for i in tl.static_range(len(tile)):
        highest = tl.maximum(highest, tl.abs(tile[i]))
    peak = tl.maximum(tl.max(highest), _LEAST_PEAK)
    tl.store(peaks + tl.program_id(0), peak)
    return peak


@device_function
def _start(t: tl.tensor, DILATION: tl.constexpr, OUTPUTS: tl.constexpr = 4) -> tl.tensor:
    """The first output of tile `t` along an axis."""
    return t // DILATION * (OUTPUTS * DILATION) + t % DILATION


@device_function
def _locate(
    tile: tl.tensor, down: int, across: int, DILATION: tl.constexpr, OUTPUTS: tl.constexpr = 4
) -> tuple:
    """A tile's image, and the row and the column of its first output."""
    image = (tile // across // down).to(tl.int64)
    top = _start(tile // across % down, DILATION, OUTPUTS)
    return image, top, _start(tile % across, DILATION, OUTPUTS)


@device_function
def _read_from(i: tl.tensor, size: int, REFLECTED: tl.constexpr) -> tuple:
    """The entry of an axis that stands at `i`, and whether there is one."""
    if REFLECTED:
        i = reflected(i, size)
    return i, (i >= 0) & (i < size)


@device_function
def _load_points(first: tl.tensor, stride: tl.tensor, inside: tl.tensor) -> tuple:
    points = ()
    for point in tl.static_range(36):
        points += (tl.load(first + point * stride, inside, other=0.0).to(tl.float32),)
    return points


@device_function
def _store_points(
    first: tl.tensor, stride: tl.tensor, inside: tl.tensor, points: tl.tuple, scale: tl.tensor
) -> None:
    for point in tl.static_range(36):
        tl.store(first + point * stride, (points[point] * scale).to(first.dtype.element_ty), inside)


@device_function
def _stride(rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Between two of the 36 matrices, if each has that many `rows`."""
    return rows.to(tl.int64) * C


@kernel
def _from_image(
    x: tl.tensor,
    more: tl.tensor,
    out: tl.tensor,
    peaks: tl.tensor,
    matched: tl.tensor,
    first_tile: int,
    height: int,
    width: int,
    roll: int,
    down: int,
    across: int,
    MATRIX: tl.constexpr,
    SIDE: tl.constexpr,
    MARGIN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DILATION: tl.constexpr,
    REFLECTED: tl.constexpr,
    OWN: tl.constexpr,
    C: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Transform SIDE x SIDE pixels round each tile: 6 of an input, or OUTPUTS of a gradient.

    `x` has the first OWN channels, and `more` any others.

    It writes the tiles' `peaks`, unless it is `matched` with gradients. Then `peaks` are theirs,
    and `matched` is the highest of them and the peak of all `x`. A sum over tiles needs one scale
    for all its terms, so each tile is scaled down as far as its gradient was scaled up.
    """
    image, top, left = _locate(first_tile + tl.program_id(0), down, across, DILATION, OUTPUTS)
    c = _channels(BC)
    tile = ()
    for i in tl.static_range(SIDE):
        row, has_row = _read_from(top + (i - MARGIN) * DILATION, height, REFLECTED)
        line = (image * height + unrolled(row, height, roll)) * width
        for j in tl.static_range(SIDE):
            column, has_column = _read_from(left + (j - MARGIN) * DILATION, width, REFLECTED)
            exists = has_row & has_column
            v = tl.load(x + line * OWN + c + column * OWN, exists & (c < OWN), other=0.0)
            if more is not None:
                at = more + line * (C - OWN) + (c - OWN) + column * (C - OWN)
                v += tl.load(at, exists & (c >= OWN) & (c < C), other=0.0)
            tile += (v.to(tl.float32),)
    if matched is None:
        scale = _OPERAND_PEAK / _noted_peak(tile, peaks)
    else:
        scale = _MATCHED_PEAK / _peak(matched[1])
        scale *= tl.load(peaks + tl.program_id(0)) / tl.load(matched[0])
    first = out + tl.program_id(0).to(tl.int64) * C + c
    points = _both_axes(MATRIX, 6, SIDE, tile)
    _store_points(first, _stride(tl.num_programs(0), C), c < C, points, scale)


@kernel
def _from_weight(
    weight: tl.tensor,
    out: tl.tensor,
    peaks: tl.tensor,
    EACH_FILTER: tl.constexpr,
    MATRIX: tl.constexpr,
    TAPS: tl.constexpr,
    PITCH: tl.constexpr,
    C: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    n, k = tl.program_id(0), _channels(BC)
    taps = ()
    for tap in tl.static_range(TAPS * TAPS):
        taps += (load_float32(weight + (n * TAPS * TAPS + tap) * PITCH + k, k < C),)
    points = _both_axes(MATRIX, 6, TAPS, taps)
    scale = 1 / (_noted_peak(taps, peaks) if EACH_FILTER else _peak(peaks))
    _store_points(out + n * C + k, _stride(tl.num_programs(0), C), k < C, points, scale)


@kernel
def _to_weight(
    sums: tl.tensor,
    out: tl.tensor,
    first_peak: tl.tensor,
    second_peak: tl.tensor,
    MATRIX: tl.constexpr,
    TAPS: tl.constexpr,
    PITCH: tl.constexpr,
    C: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    n, k = tl.program_id(0), _channels(BC)
    points = _load_points(sums + n * C + k, _stride(tl.num_programs(0), C), k < C)
    taps = _both_axes(MATRIX, TAPS, 6, points)
    scale = _peak(first_peak) / _OPERAND_PEAK * (_peak(second_peak) / _MATCHED_PEAK)
    for tap in tl.static_range(TAPS * TAPS):
        v = (taps[tap] * scale).to(out.dtype.element_ty)
        tl.store(out + (n * TAPS * TAPS + tap) * PITCH + k, v, k < C)


@device_function
def _map_window(
    position: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    height: int,
    width: int,
    roll: int,
    DILATION: tl.constexpr,
) -> tuple:
    """The 6x6 entries of a position map under a tile, each one number."""
    entries = ()
    for i in tl.static_range(6):
        row, has_row = _read_from(top + (i - 1) * DILATION, height, True)
        for j in tl.static_range(6):
            column, has_column = _read_from(left + (j - 1) * DILATION, width, True)
            at = unrolled(row, height, roll) * width + column
            entries += (load_float32(position + at, has_row & has_column),)
    return entries


@kernel
def _to_image(
    sums: tl.tensor,
    out: tl.tensor,
    signs: tl.tensor,
    position: tl.tensor,
    map_weights: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    peaks: tl.tensor,
    filter_peaks: tl.tensor,
    first_tile: int,
    positions: int,
    height: int,
    width: int,
    roll: int,
    down: int,
    across: int,
    MATRIX: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DILATION: tl.constexpr,
    ADDEND_PITCH: tl.constexpr,
    RELU: tl.constexpr,
    C: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    image, top, left = _locate(first_tile + tl.program_id(0), down, across, DILATION, OUTPUTS)
    c = _channels(BC)
    first = sums + tl.program_id(0).to(tl.int64) * C + c
    points = _load_points(first, _stride(tl.num_programs(0), C), c < C)
    pixels = _both_axes(MATRIX, OUTPUTS, 6, points)
    scale = _peak(filter_peaks + tl.minimum(c, C - 1)) / _OPERAND_PEAK
    scale *= tl.load(peaks + tl.program_id(0))
    if position is not None:  # one more channel, which is convolved directly
        window, taps = _map_window(position, top, left, height, width, roll, DILATION), ()
        for tap in tl.static_range(9):
            taps += (load_float32(map_weights + tap * C + c, c < C),)
    for pixel in tl.static_range(OUTPUTS * OUTPUTS):
        row, column = top + pixel // OUTPUTS * DILATION, left + pixel % OUTPUTS * DILATION
        exists = (row < height) & (column < width)
        in_image = (unrolled(row, height, roll) * width + column).to(tl.int64)
        v = pixels[pixel] * scale
        if position is not None:
            for tap in tl.static_range(9):
                v += window[(pixel // 4 + tap // 3) * 6 + pixel % 4 + tap % 3] * taps[tap]
        m = image * height * width + in_image
        store_with_epilogue(
            v,
            m=tl.where(exists, m, positions) + tl.arange(0, 1),
            first_n=tl.program_id(1) * BC,
            positions=positions,
            out=out,
            signs=signs,
            bias=bias,
            addend=addend,
            residual=residual,
            gate=gate,
            N=C,
            ADDEND_PITCH=ADDEND_PITCH,
            RELU=RELU,
            BM=1,
            BN=BC,
        )


@device_function
def _is_ghost(i: tl.tensor, size: int, DILATION: tl.constexpr) -> tl.tensor:
    """Whether `i` is in the padding after the end of an axis."""
    return (i >= size) & (i < size + DILATION)


@device_function
def _mirrors_the_next(start: tl.tensor, size: int, DILATION: tl.constexpr) -> tl.tensor:
    """Whether the next tile's third pixel is padding that reflects onto this one's last output."""
    return start + 4 * DILATION == size - 1


@device_function
def _term(t: tl.tensor, count: int, size: int, i: tl.constexpr, DILATION: tl.constexpr) -> tuple:
    """Along an axis, term `i` of the twelve that can reach tile `t`: its tile, point and existence.

    After its own six come the last point of the tile before, and the first five of the tile after.
    Four of those reach it only if it `_mirrors_the_next`.
    """
    if i < 6:
        return t, i, t < count
    elif i == 6:
        return t - DILATION, 5, t >= DILATION
    elif i == 7:
        return t + DILATION, 0, t + DILATION < count
    else:
        return t + DILATION, i - 7, _mirrors_the_next(_start(t, DILATION), size, DILATION)


@device_function
def _gathered(
    MATRIX: tl.constexpr, terms: tl.tuple, start: tl.tensor, size: int, DILATION: tl.constexpr
) -> tuple:
    """Along an axis, the four pixels from `start` on, with what the padding reflects onto them."""
    window = _times(MATRIX, 7, terms)
    ghost, ghost_at = tl.zeros_like(window[0]), -1
    for k in tl.static_range(2, 6):
        at = start + (k - 1) * DILATION
        ghost = tl.where(_is_ghost(at, size, DILATION), window[k], ghost)
        ghost_at = tl.where(_is_ghost(at, size, DILATION), reflected(at, size), ghost_at)
    pixels = ()
    for k in tl.static_range(4):
        at = start + k * DILATION
        v = window[k + 1]
        if k < 2:
            v = tl.where(at == DILATION - start, v + window[0], v)
        if k == 3:
            v = tl.where(_mirrors_the_next(start, size, DILATION), v + window[6], v)
        pixels += (tl.where(at == ghost_at, v + ghost, v),)
    return pixels


@device_function
def _line(
    sums: tl.tensor,
    peaks: tl.tensor,
    first_tile: tl.tensor,
    point_row: tl.tensor,
    width: int,
    across: int,
    MATRIX: tl.constexpr,
    DILATION: tl.constexpr,
    C: tl.constexpr,
    BC: tl.constexpr,
) -> tuple:
    """This program's four columns, from one row of points in the row of tiles at `first_tile`."""
    own, c, stride = tl.program_id(0) % across, _channels(BC), _stride(tl.num_programs(0), C)
    first = sums + point_row * 6 * stride + (first_tile + own) * C + c
    terms = ()
    for j in tl.static_range(12):
        column, point_column, exists = _term(own, across, width, j, DILATION)
        at = point_column * stride + (column - own) * C
        peak = tl.load(peaks + first_tile + column, exists, other=0.0)
        terms += (load_float32(first + at, exists & (c < C)) * peak,)
    return _gathered(MATRIX, terms, _start(own, DILATION), width, DILATION)


@kernel
def _to_input_gradient(
    sums: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    peaks: tl.tensor,
    weight_peak: tl.tensor,
    positions: int,
    height: int,
    width: int,
    roll: int,
    down: int,
    across: int,
    MATRIX: tl.constexpr,
    DILATION: tl.constexpr,
    ADDEND_PITCH: tl.constexpr,
    RELU: tl.constexpr,
    C: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Add up the overlapping tiles of an input's gradient, for 3x3 taps. A program writes 4x4."""
    image, top, left = _locate(tl.program_id(0), down, across, DILATION)
    zero = tl.zeros((1, BC), tl.float32)
    lines = ()
    for i in tl.static_range(12):
        row, point_row, exists = _term(tl.program_id(0) // across % down, down, height, i, DILATION)
        line = (zero, zero, zero, zero)
        if i < 6 or exists:  # a branch, and not a mask, or all the loads at once would spill
            first_tile = (image * down + row) * across
            line = _line(sums, peaks, first_tile, point_row, width, across, MATRIX, DILATION, C, BC)
        lines += line

    scale = _peak(weight_peak) / _OPERAND_PEAK
    for j in tl.static_range(4):
        terms = ()
        for i in tl.static_range(12):
            terms += (lines[4 * i + j],)
        pixels = _gathered(MATRIX, terms, top, height, DILATION)
        for i in tl.static_range(4):
            row, column = top + i * DILATION, left + j * DILATION
            m = (image * height + unrolled(row, height, roll)) * width + column
            store_with_epilogue(
                pixels[i] * scale,
                m=tl.where((row < height) & (column < width), m, positions) + tl.arange(0, 1),
                first_n=tl.program_id(1) * BC,
                positions=positions,
                out=out,
                signs=None,
                bias=bias,
                addend=addend,
                residual=residual,
                gate=gate,
                N=C,
                ADDEND_PITCH=ADDEND_PITCH,
                RELU=RELU,
                BM=1,
                BN=BC,
            )


def _overlapping() -> toom_cook.Matrix:
    """[7, 12]: from each `_term`, a tile's six pixels and the next tile's third.

    The middle four get their neighbours' shares. A tile's first pixel, which is the last output of
    the tile before, depends on its first point alone. Likewise its last.
    """
    own, matrix = np.array(toom_cook.FORMS[3].input_gradient), np.zeros((7, 12))
    matrix[:6, :6] = own
    matrix[1, 6], matrix[4, 7] = own[5, 5], own[0, 0]
    matrix[6, 7:] = own[2, :5]
    return tuple(map(tuple, matrix.tolist()))


_OVERLAPPING = _flat(_overlapping())


def _launch(which: Kernel, programs: int, channels: int, **keywords: object) -> None:
    # One program must see all of a tile to find its peak.
    whole = which in (_from_image, _from_weight)
    across = max(_CHANNELS, triton.next_power_of_2(channels)) if whole else _CHANNELS
    grid = (programs, triton.cdiv(channels, across))
    which[grid](C=channels, BC=across, num_warps=across // 64, **keywords)


def _grid_of(tiles: Tiles) -> dict[str, int]:
    return {
        "height": tiles.height,
        "width": tiles.width,
        "down": tiles.along(tiles.height),
        "across": tiles.along(tiles.width),
        "DILATION": tiles.dilation,
    }


def _problem(tiles: Tiles) -> Problem:
    batch, height, width, dilation, roll, zero_padded, *_ = tiles
    return Problem(batch, height, width, roll, dilation, zero_padded)


def _peak_of(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, torch.inf)


def _transformed(
    x: Tensor,
    tiles: Tiles,
    run: range,
    matrix: toom_cook.Matrix,
    peaks: Tensor | None = None,
    matched: tuple[Tensor, Tensor] | None = None,
    more: Tensor | None = None,
) -> Scaled:
    channels, side = x.shape[-1] + (0 if more is None else more.shape[-1]), len(matrix[0])
    out = x.new_empty(36, len(run), channels, dtype=torch.float16)
    peaks = x.new_empty(len(run), dtype=torch.float32) if peaks is None else peaks
    _launch(
        _from_image,
        programs=len(run),
        channels=channels,
        x=x,
        more=more,
        OWN=x.shape[-1],
        out=out,
        peaks=peaks,
        matched=matched,
        first_tile=run.start,
        roll=tiles.roll,
        MATRIX=_flat(matrix),
        SIDE=side,
        MARGIN=tiles.margin if side == toom_cook.SIDE else 0,
        OUTPUTS=tiles.outputs,
        REFLECTED=side == toom_cook.SIDE and not tiles.zero_padded,
        **_grid_of(tiles) | {"height": x.shape[1], "width": x.shape[2]},
    )
    return Scaled(out, peaks)


def _product(a: Tensor, b: Tensor, widely: bool = False) -> Tensor:
    """In float16, or `widely` in float32."""
    with torch.autocast(a.device.type, enabled=False):
        if widely and a.is_cuda:
            return torch.bmm(a, b, out_dtype=torch.float32)
        return torch.bmm(a.float(), b.float()) if widely else torch.bmm(a, b)


class TritonTransforms:
    """`Transforms` for images in half precision, of at most `MOST_CHANNELS`."""

    forward_run: int | None = 2048
    backward_run: int | None = None  # a tile gathers from its neighbours, so nothing is `so_far`
    keeps_weights = True

    def weights(self, weight: Tensor, like: Tensor, adjoint: bool) -> Scaled:
        return self.filters(weight, like.shape[-1], adjoint)

    @staticmethod
    def filters(weight: Tensor, inputs: int, adjoint: bool, turned: bool = False) -> Scaled:
        """Each filter has its own peak, but for the `adjoint`, whose sum runs over them.

        With `turned` the taps are taken in the opposite order.
        """
        taps = weight.permute(0, 2, 3, 1).contiguous()
        outputs, side, _, pitch = taps.shape
        matrix = tuple(row[::-1] if turned else row for row in toom_cook.FORMS[side].weight)
        out = taps.new_empty(36, outputs, inputs, dtype=torch.float16)
        peaks = _peak_of(taps) if adjoint else taps.new_empty(outputs, dtype=torch.float32)
        _launch(
            _from_weight,
            programs=outputs,
            channels=inputs,
            weight=taps,
            out=out,
            peaks=peaks,
            EACH_FILTER=not adjoint,
            MATRIX=_flat(matrix),
            TAPS=side,
            PITCH=pitch,
        )
        return Scaled(out, peaks)

    def inputs(self, x: Tensor, tiles: Tiles, run: range, more: Tensor | None = None) -> Scaled:
        return _transformed(x, tiles, run, tiles.form.input, more=more)

    def gradients(self, grad: Tensor, more: Tensor | None, tiles: Tiles, run: range) -> Scaled:
        return _transformed(grad, tiles, run, tiles.form.gradient, more=more)

    def multiply(self, rows: Scaled, weights: Scaled, adjoint: bool) -> Sums:
        points = _product(rows.points, weights.points if adjoint else weights.points.mT)
        return Sums(points, rows.peaks, weights.peaks)

    def correlate(
        self,
        gradients: Scaled,
        x: Tensor,
        weight: Tensor,
        tiles: Tiles,
        run: range,
        so_far: Sums | None,
    ) -> Sums:
        highest = (gradients.peaks.amax(), _peak_of(x))
        inputs = _transformed(x, tiles, run, tiles.form.input, gradients.peaks, matched=highest)
        return Sums(_product(gradients.points.mT, inputs.points, widely=True), *highest)

    def outputs(
        self,
        sums: Sums,
        tiles: Tiles,
        run: range,
        map_term: MapTerm | None,
        epilogue: Epilogue,
        out: Tensor,
        signs: Tensor | None,
    ) -> None:
        _launch(
            _to_image,
            programs=len(run),
            channels=out.shape[-1],
            sums=sums.points,
            out=out,
            signs=signs,
            position=map_term and map_term.position,
            map_weights=map_term and map_term.weights,
            peaks=sums.first_peaks,
            filter_peaks=sums.second_peaks.expand(out.shape[-1]).contiguous(),
            first_tile=run.start,
            positions=tiles.batch * tiles.height * tiles.width,
            roll=tiles.roll,
            MATRIX=_flat(tiles.form.output),
            OUTPUTS=tiles.outputs,
            maxnreg=168,  # left to itself, ptxas spills to stay at 96
            **_grid_of(tiles),
            **arguments(epilogue),
        )

    def input_gradient(
        self,
        sums: Sums,
        tiles: Tiles,
        run: range,
        so_far: Tensor | None,
        epilogue: Epilogue,
        like: Tensor,
    ) -> Tensor:
        out = like.new_empty(like.shape)
        _launch(
            _to_input_gradient,
            programs=len(run),
            channels=out.shape[-1],
            sums=sums.points,
            out=out,
            peaks=sums.first_peaks,
            weight_peak=sums.second_peaks,
            positions=tiles.batch * tiles.height * tiles.width,
            roll=tiles.roll,
            MATRIX=_OVERLAPPING,
            **_grid_of(tiles),
            **arguments(epilogue),
        )
        return out

    def weight_gradient(self, sums: Sums, weight: Tensor) -> Tensor:
        _, outputs, inputs = sums.points.shape
        side = weight.shape[-1]
        out = weight.new_empty(outputs, side**2, weight.shape[1])
        _launch(
            _to_weight,
            programs=outputs,
            channels=inputs,
            sums=sums.points,
            out=out,
            first_peak=sums.first_peaks,
            second_peak=sums.second_peaks,
            MATRIX=_flat(toom_cook.FORMS[side].weight_gradient),
            TAPS=side,
            PITCH=out.shape[-1],
        )
        return out

    def map_term(self, position: Tensor, taps: Tensor, tiles: Tiles) -> MapTerm:
        return MapTerm(position.contiguous(), taps[:, :, -1].T.contiguous())

    def map_gradient(
        self, grad: Tensor, position: Tensor, taps: Tensor, tiles: Tiles, out: Tensor
    ) -> Tensor:
        position, problem = position.contiguous(), _problem(tiles)
        sums = operands.map_sums(grad, taps, position, problem)
        found = operands.finish(None, sums, position, problem, out)
        assert found is not None
        return found

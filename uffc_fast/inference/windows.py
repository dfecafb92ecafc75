"""Where a fill looks: a window round each group of holes, reduced if a hole is too thick."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from uffc_fast.models.config import STRIDE

Box = tuple[slice, slice]

_CELL = 8  # pixels; holes are grouped and measured on a grid of these
_BODY_SLACK = 2  # cells round a thick body that go with it, so that its rim is not left over
_LARGEST_WINDOW = 1024  # keeps big-lama under 3 GiB


class Reach(NamedTuple):
    """What a model can do, in pixels as it sees them."""

    smallest: int  # window, where the photo has room
    context: int  # the least known margin round a hole
    thickest: int  # hole that it fills well
    window: int  # the side of the largest square that it is given

    @classmethod
    def of(cls, size: int) -> "Reach":
        """For a model trained at `size`, which holds up to four times that."""
        window = max(min(4 * size, _LARGEST_WINDOW), size)
        return cls(size, min(size // 2, window // 4), min(size * 3 // 2, window // 2), window)


class Window(NamedTuple):
    """One run of the model, on a part of the photo that is reduced by the factor `shrink`."""

    box: Box  # what the model sees
    core: Box  # within `box`: the part that is to be filled
    target: np.ndarray  # within `core`: the pixels that are
    shrink: int


def _pooled(mask: np.ndarray, how: np.ufunc) -> np.ndarray:
    for _ in range(2):  # whole rows at a time, which is many times faster than `reduceat`
        cells = mask[::_CELL].copy()
        for rows in (mask[offset::_CELL] for offset in range(1, _CELL)):
            how(cells[: len(rows)], rows, out=cells[: len(rows)])
        mask = cells.T
    return mask


def _pieces(span: slice, longest: int) -> list[slice]:
    """A span of cells in equal parts of at most `longest`."""
    count = -(-(span.stop - span.start) // max(longest, 1))
    edges = np.linspace(span.start, span.stop, count + 1).round().astype(int)
    return [slice(int(a), int(b)) for a, b in itertools.pairwise(edges)]


def _widened(span: slice, margin: int, least: int, multiple: int, limit: int) -> slice:
    """With a margin each side, moved inward at the photo's edge, and a whole number of strides."""
    length = min(-(-max(span.stop - span.start + 2 * margin, least) // multiple) * multiple, limit)
    start = min(max((span.start + span.stop - length) // 2, 0), limit - length)
    return slice(start, start + length)


def _cover(
    hole: np.ndarray, group: np.ndarray, origin: Box, thickness: int, reach: Reach
) -> Iterator[Window]:
    """Windows for one group, which is the true cells of `group`, lying at `origin` on the grid."""
    shrink = max(1, -(-thickness // reach.thickest))
    margin = max(reach.context * shrink, thickness // 2)
    (extent,) = ndimage.find_objects(group.view(np.uint8))
    rough = zip(extent, hole.shape, strict=True)
    sides = [
        min((s.stop - s.start) * _CELL + 2 * margin, n) / shrink / reach.window for s, n in rough
    ]
    whole = sides[0] * sides[1] <= 1.25 and max(sides) <= 2
    longest = max(group.shape) if whole else (reach.window * shrink - 2 * margin) // _CELL
    for rows, columns in itertools.product(*(_pieces(span, longest) for span in extent)):
        for tight in ndimage.find_objects(group[rows, columns].view(np.uint8)):
            cells = group[rows, columns][tight]
            top, left = (
                slice(
                    (o.start + p.start + t.start) * _CELL,
                    min((o.start + p.start + t.stop) * _CELL, n),
                )
                for o, p, t, n in zip(origin, (rows, columns), tight, hole.shape, strict=True)
            )
            inside = hole[top, left]
            target = (
                inside
                & cells.repeat(_CELL, 0).repeat(_CELL, 1)[: inside.shape[0], : inside.shape[1]]
            )
            down, across = (
                _widened(s, margin, reach.smallest * shrink, STRIDE * shrink, n)
                for s, n in zip((top, left), hole.shape, strict=True)
            )
            core = (
                slice(top.start - down.start, top.stop - down.start),
                slice(left.start - across.start, left.stop - across.start),
            )
            yield Window((down, across), core, target, shrink)


def _groups(cells: np.ndarray, distance: int) -> Iterator[tuple[np.ndarray, Box]]:
    """Cells that are within `distance` of each other: which of those in a box, and that box."""
    labels, _ = ndimage.label(ndimage.maximum_filter(cells, distance | 1), np.ones((3, 3)))
    for label, origin in enumerate(ndimage.find_objects(labels), 1):
        yield cells[origin] & (labels[origin] == label), origin


def _thickness(depth: np.ndarray) -> int:
    return 2 * _CELL * int(depth.max())


def windows(hole: np.ndarray, reach: Reach) -> Iterator[Window]:
    """The windows that fill `hole`, in order.

    The body of a thick hole comes first, and it alone is reduced: a part that is under half as
    thick as the model allows is left to windows at full size. A long thin group, such as a wire
    across the sky, is cut into several.
    """
    touched, solid = _pooled(hole, np.logical_or), _pooled(hole, np.logical_and)
    depth = ndimage.distance_transform_cdt(solid)
    radius = reach.thickest // (4 * _CELL)
    bodies = touched & ndimage.maximum_filter(depth > radius, 2 * (radius + _BODY_SLACK) + 1)
    for body, origin in _groups(bodies, 1):
        if (thickness := _thickness(depth[origin][body])) > reach.thickest:
            yield from _cover(hole, body, origin, thickness, reach)
            touched[origin] &= ~body

    depth = ndimage.distance_transform_cdt(solid & touched)
    for group, origin in _groups(touched, reach.context // _CELL):
        yield from _cover(hole, group, origin, _thickness(depth[origin][group]), reach)


def whole_frame(hole: np.ndarray) -> Window:
    """The one window that fills all of `hole` [H, W] at full resolution."""
    everything = (slice(0, hole.shape[0]), slice(0, hole.shape[1]))
    return Window(everything, everything, hole.copy(), 1)

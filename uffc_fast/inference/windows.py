"""Where a model looks: a window round each group of holes, reduced if a hole is too thick."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from uffc_fast.data.pictures.photo import full_scale
from uffc_fast.models.config import STRIDE

Box = tuple[slice, slice]
# [3, H, W] in [0, 1] with zeros in the hole, and boolean [H, W] -> [3, H, W]
Fill = Callable[[Tensor, Tensor], Tensor]

_CELL = 8  # pixels; holes are grouped and measured on a grid of these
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
    for axis in (1, 0):
        mask = how.reduceat(mask, np.arange(0, mask.shape[axis], _CELL), axis)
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


def windows(hole: np.ndarray, reach: Reach) -> Iterator[Window]:
    """A long group, such as a wire across the sky, is cut into several windows, not reduced."""
    touched, solid = _pooled(hole, np.logical_or), _pooled(hole, np.logical_and)
    depth = ndimage.distance_transform_cdt(solid)
    near = ndimage.maximum_filter(touched, reach.context // _CELL | 1)
    labels, _ = ndimage.label(near, np.ones((3, 3)))
    for label, origin in enumerate(ndimage.find_objects(labels), 1):
        group = touched[origin] & (labels[origin] == label)
        yield from _cover(hole, group, origin, 2 * _CELL * int(depth[origin][group].max()), reach)


def whole_frame(hole: np.ndarray) -> Window:
    """The one window that fills all of `hole` [H, W] at full resolution."""
    everything = (slice(None), slice(None))
    return Window(everything, everything, hole.copy(), 1)


def reduced(planes: np.ndarray, hole: np.ndarray, shrink: int) -> tuple[Tensor, Tensor]:
    """[H, W, 1 or 3] of any type -> [3, h, w] in [0, 1], and its hole. No hole's pixel is read."""

    def pooled(plane: np.ndarray) -> Tensor:
        return F.avg_pool2d(
            torch.from_numpy(plane.astype(np.float32))[None], shrink, ceil_mode=True
        )

    known = pooled(~hole)
    sums = torch.cat([pooled(np.where(hole, False, p)) for p in np.moveaxis(planes, 2, 0)])
    unknown = known[0] < min(0.5, float(known.max()) or 1)
    image = torch.where(unknown, 0, sums / (known * full_scale(planes.dtype)))
    return image.expand(3, -1, -1), unknown


def apply(planes: np.ndarray, hole: np.ndarray, window: Window, fill: Fill) -> None:
    """Fill a window in place, and clear it from `hole` so that later windows continue from it."""
    part, remaining = planes[window.box], hole[window.box]
    result = fill(*reduced(part, remaining, window.shrink))
    for channel, small in enumerate(result if part.shape[2] == 3 else result.mean(0, keepdim=True)):
        plane = small[None, None]
        if window.shrink > 1:
            # A side shorter than the factor became one pixel, and need only get its length back.
            factors = [float(min(window.shrink, side)) for side in part.shape[:2]]
            plane = F.interpolate(plane, scale_factor=factors, mode="bicubic")
        plane = plane[0, 0].clamp_(0, 1).mul_(full_scale(planes.dtype))
        values = (plane if planes.dtype.kind == "f" else plane.round_()).numpy()
        seen = values[: part.shape[0], : part.shape[1]]
        np.copyto(part[window.core][:, :, channel], seen[window.core], "unsafe", window.target)
    remaining[window.core] &= ~window.target

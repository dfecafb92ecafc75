"""Filling every channel of a photo, as a series of gaps in plain planes of colour."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from uffc_fast.data.pictures import pillow
from uffc_fast.data.pictures.photo import CHANNELS, Photo
from uffc_fast.data.pictures.strokes import bounds, grown

_OPACITY_WEIGHT = 1000  # a palette's entry is chosen by its opacity first


class Gap(NamedTuple):
    """Planes with a hole that is to be filled in place."""

    planes: np.ndarray  # [H, W, 1, 3 or 4], of any type: grey, RGB, or inks with white at the top
    hole: np.ndarray  # boolean [H, W], and not empty
    unknown: np.ndarray  # the hole and whatever else is not to be looked at; a fill may change it


def _matte_gaps(matte: np.ndarray, hole: np.ndarray) -> Iterator[Gap]:
    """Fill alpha, or a spare channel. Each hole stays within the values along its own edge.

    So one in an opaque or an empty area comes out exactly so, and leaves no gap.
    """
    box = bounds(hole, 1)
    part, inside = matte[box], hole[box]
    near = grown(inside, 1)
    edge = near & ~inside
    labels, count = ndimage.label(near)
    values, owners = part[edge].astype(np.float64), labels[edge]
    lowest, highest = np.full(count + 1, values.max()), np.full(count + 1, values.min())
    np.minimum.at(lowest, owners, values)
    np.maximum.at(highest, owners, values)
    lowest, highest = lowest.astype(matte.dtype), highest.astype(matte.dtype)

    mixed = np.zeros_like(hole)
    mixed[box] = inside & (lowest < highest)[labels]
    part[inside] = lowest[labels[inside]]
    if mixed.any():
        yield Gap(matte[:, :, None], mixed, mixed.copy())
        part[inside] = part[inside].clip(lowest[labels[inside]], highest[labels[inside]])


def _colour_gaps(pixels: np.ndarray, count: int, hole: np.ndarray) -> Iterator[Gap]:
    """`pixels` has `count` colour channels, and then perhaps alpha."""
    colours, unknown = pixels[:, :, :count], hole.copy()
    if pixels.shape[2] > count:
        yield from _matte_gaps(pixels[:, :, count], hole)
        hidden = pixels[:, :, count] == 0
        colours[hole & hidden] = 0
        hole, unknown = hole & ~hidden, unknown | hidden
    if not hole.any():
        return
    if count < 4:
        yield Gap(colours, hole, unknown)
        return
    # The inks as they are, not through RGB, so that the fill has the photo's own separation.
    np.invert(colours, out=colours)
    yield Gap(colours, hole, unknown)
    np.invert(colours, out=colours)


def gaps(photo: Photo, hole: np.ndarray) -> Iterator[Gap]:
    """What it takes to fill `hole` in the colours, the alpha and any spare channels of `photo`.

    Fill each gap before asking for the next; at the end, the photo is whole. The hole must be
    neither empty nor all of the photo.
    """
    if photo.palette is None:
        yield from _colour_gaps(photo.seen, CHANNELS[photo.colour], hole)
    else:
        from scipy.spatial import KDTree

        looked_up = photo.palette[photo.seen[:, :, 0]]
        yield from _colour_gaps(looked_up, 3, hole)
        weights = np.array([1, 1, 1, _OPACITY_WEIGHT])
        _, nearest = KDTree(photo.palette * weights).query(looked_up[hole] * weights)
        photo.seen[hole, 0] = nearest
    if photo.spare is not None:
        for matte in np.moveaxis(pillow.upright(photo.spare, photo.turn), 2, 0):
            yield from _matte_gaps(matte, hole)

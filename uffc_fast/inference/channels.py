"""Filling every channel of a photo with a model that knows only grey and RGB."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from uffc_fast.data.pictures import pillow
from uffc_fast.data.pictures.photo import CHANNELS, Photo
from uffc_fast.data.pictures.strokes import bounds, grown

# Fills planes [H, W, 1 or 3] in place in a hole [H, W], never looking at any hidden pixels [H, W].
FillPlanes = Callable[[np.ndarray, np.ndarray, np.ndarray | None], None]

_OPACITY_WEIGHT = 1000  # a palette's entry is chosen by its opacity first


def _fill_matte(matte: np.ndarray, hole: np.ndarray, fill: FillPlanes) -> None:
    """Fill alpha, or a spare channel. Each hole stays within the values along its own edge.

    So one in an opaque or an empty area comes out exactly so, and needs no model.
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
        fill(matte[:, :, None], mixed, None)
        part[inside] = part[inside].clip(lowest[labels[inside]], highest[labels[inside]])


def _fill_colours(pixels: np.ndarray, count: int, hole: np.ndarray, fill: FillPlanes) -> None:
    """`pixels` has `count` colour channels, and then perhaps alpha."""
    colours, hidden = pixels[:, :, :count], None
    if pixels.shape[2] > count:
        _fill_matte(pixels[:, :, count], hole, fill)
        hidden = pixels[:, :, count] == 0
        colours[hole & hidden] = 0
        hole = hole & ~hidden
    if not hole.any():
        return
    if count < 4:
        fill(colours, hole, hidden)
        return
    # The inks as they are, not through RGB, so that the fill has the photo's own separation.
    np.invert(colours, out=colours)
    fill(colours[:, :, :3], hole, hidden)
    fill(colours[:, :, 3:], hole, hidden)
    np.invert(colours, out=colours)


def fill_channels(photo: Photo, hole: np.ndarray, fill: FillPlanes) -> None:
    """Fill `hole` in place in the colours, the alpha and any spare channels of `photo`.

    The hole must be neither empty nor all of the photo.
    """
    if photo.palette is None:
        _fill_colours(photo.seen, CHANNELS[photo.colour], hole, fill)
    else:
        from scipy.spatial import KDTree

        looked_up = photo.palette[photo.seen[:, :, 0]]
        _fill_colours(looked_up, 3, hole, fill)
        weights = np.array([1, 1, 1, _OPACITY_WEIGHT])
        _, nearest = KDTree(photo.palette * weights).query(looked_up[hole] * weights)
        photo.seen[hole, 0] = nearest
    if photo.spare is not None:
        for matte in np.moveaxis(pillow.upright(photo.spare, photo.turn), 2, 0):
            _fill_matte(matte, hole, fill)

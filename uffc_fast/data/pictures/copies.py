"""Masks that are a copy of the photo with paint on it: the hole is where the two differ."""

import numpy as np
from PIL import Image
from scipy import ndimage

from uffc_fast.data.pictures.drawings import border_of, distance
from uffc_fast.data.pictures.photo import Photo, full_scale
from uffc_fast.data.pictures.strokes import Unclear, bounds, connected_to, grown

# Differences, in levels of 255.
SAME = 12  # up to here a pixel may be the photo's, saved again
_PAINT = 40  # from here it is not, unless the photo has a sharp edge there
_LUMA = (0.299, 0.587, 0.114)
_SAMPLES = 512  # a side, for a first look


def as_rgb(colours: np.ndarray, white: float | None = None) -> np.ndarray:
    """Grey, RGB or CMYK [H, W, C] of any type, as uint8 [H, W, 3]."""
    if colours.dtype != np.uint8:
        scaled = colours * np.float32(255 / (white or full_scale(colours.dtype)))
        colours = np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8)
    if colours.shape[2] == 4:
        inks = Image.frombytes("CMYK", colours.shape[1::-1], colours.tobytes())
        return np.asarray(inks.convert("RGB"))
    return np.broadcast_to(colours, (*colours.shape[:2], 3))


def at_size(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """uint8 pixels resampled to the height and width of `shape`."""
    if pixels.shape[:2] == shape[:2]:
        return pixels
    return np.asarray(
        Image.fromarray(pixels).resize((shape[1], shape[0]), Image.Resampling.BICUBIC)
    )


def original(photo: Photo, shape: tuple[int, ...]) -> np.ndarray:
    """The photo as a copy of this size would show it: uint8 [H, W, 3]."""
    return at_size(as_rgb(photo.channels()[0]), shape)


def sampled(pixels: np.ndarray) -> np.ndarray:
    """Enough of the pixels for a first look."""
    return pixels[:: -(-pixels.shape[0] // _SAMPLES), :: -(-pixels.shape[1] // _SAMPLES)]


def shows_the_photo(ground: np.ndarray, mask: np.ndarray, photo: np.ndarray) -> bool:
    """Whether what reads as a drawing is a copy of a photo with a flat ground, such as a night sky.

    Raises `Unclear` if it could be either.
    """
    ground = np.broadcast_to(np.rint(ground.clip(0, 1) * 255).astype(np.uint8), 3)
    few, theirs = sampled(mask), sampled(photo)
    marked = distance(few, ground) > 2 * SAME
    shared = few[marked & (distance(few, theirs) <= SAME)]
    if len(shared) > np.count_nonzero(marked) / 2 and shared.std(0).max() > 2 * SAME:
        return True  # no flat paint matches a photo in so many colours

    under_ground = distance(theirs, ground)[distance(few, ground) <= SAME]
    if np.count_nonzero(under_ground <= 2 * SAME) <= 0.8 * under_ground.size:
        return False
    differences, marks = distance(mask, photo), distance(mask, ground)
    drawn = marks > 2 * SAME
    copied = np.count_nonzero(drawn & (differences <= SAME))
    left_out = np.count_nonzero((marks <= SAME) & (differences > _PAINT))
    if left_out <= copied / 20:
        faint = differences[(marks > 2) & ~drawn]  # the grain of a dark photo
        return bool(copied or np.count_nonzero(faint <= 2) > faint.size / 2)
    if copied > np.count_nonzero(drawn) / 2:
        raise Unclear
    return False


def _share_of_edges(pixels: np.ndarray, other: np.ndarray) -> float:
    """The share of the sharp edges in `pixels` that `other` has too, in the same colours.

    Both are uint8 [H, W, 3]. A copy shares most with its photo, and a drawing hardly any.
    """
    edges = shared = 0
    for ours, theirs in ((pixels, other), (pixels.swapaxes(0, 1), other.swapaxes(0, 1))):
        rows = slice(None, None, -(-len(ours) // _SAMPLES))
        is_edge = distance(ours[rows, 1:], ours[rows, :-1]) > 2 * _PAINT
        is_same = distance(ours[rows], theirs[rows]) <= _PAINT
        edges += int(is_edge.sum())
        shared += int((is_edge & is_same[:, 1:] & is_same[:, :-1]).sum())
    return shared / max(edges, 1)


def _beyond_noise(mask: np.ndarray, photo: np.ndarray) -> np.ndarray:
    """How far a copy that was saved again or resized is from all that the photo has nearby."""
    excess = np.zeros(mask.shape[:2], np.uint8)
    for channel in range(3):
        ours, theirs = mask[:, :, channel], photo[:, :, channel]
        low, high = ndimage.minimum_filter(theirs, 3), ndimage.maximum_filter(theirs, 3)
        nearest = ours.clip(low, high)
        np.maximum(excess, np.maximum(ours, nearest) - np.minimum(ours, nearest), out=excess)
    return excess


def is_painted_page(drawn: np.ndarray, mask: np.ndarray, photo: np.ndarray) -> bool:
    """Whether `mask` is a photo of few colours, such as a page of text, with paint in one of them.

    `drawn` is its hole as a drawing. Raises `Unclear` if it could be either.
    """
    if _share_of_edges(mask, photo) <= 1 / 2:
        return False
    if drawn.mean() > 1 / 2:  # nobody means the paper
        return bool(distance(mask, photo).max() > _PAINT)
    changed = np.count_nonzero(_beyond_noise(mask, photo) > _PAINT)
    if changed > np.count_nonzero(drawn) / 20 and _share_of_edges(photo, mask) > 2 / 3:
        raise Unclear  # it picks out most of the writing, or paints over the rest
    return False


def _paint_colours(painted: np.ndarray) -> list[np.ndarray]:
    """The flat colours among pixels [N, 3], each of which covers a good share of them."""
    painted = painted[:: -(-len(painted) // _SAMPLES**2)]
    keys = (painted // 32).astype(int) @ (1, 8, 64)
    common = np.flatnonzero(np.bincount(keys) >= len(keys) / 8)
    return [np.median(painted[keys == key], axis=0).astype(np.uint8) for key in common]


def _from_paint(hole: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """How far each pixel is from the nearest of the flat colours in `hole`."""
    nearest = np.full(hole.shape, 255, np.uint8)
    for colour in _paint_colours(mask[hole]):
        np.minimum(nearest, distance(mask, colour), out=nearest)
    return nearest


def check_flat_paint(hole: np.ndarray, mask: np.ndarray) -> None:
    """Raise `Unclear` if `hole` has stray colours in `mask`, which is uint8 [H, W, 3].

    A palette changes the photo's rare colours as much as paint would, but not to one colour.
    """
    if hole.any():
        box = bounds(hole)
        is_stray = _from_paint(hole[box], mask[box])[hole[box]] > _PAINT
        if is_stray.mean() > 0.03:
            raise Unclear


def _add_hidden_paint(hole: np.ndarray, mask: np.ndarray, is_exact: bool) -> None:
    """Close the gaps in a stroke where the photo happens to have the paint's own colour.

    Raises `Unclear` if a stroke in a noisy copy runs on into that colour.
    """
    box = bounds(hole, 8)
    found = hole[box]
    from_paint = _from_paint(found, mask[box])
    closed = ~grown(~grown(found, 3), 3)
    gaps, count = ndimage.label(~closed)
    is_open = np.zeros(count + 1, bool)
    is_open[border_of(gaps)] = True
    found |= (closed | ~is_open[gaps]) & (from_paint <= (1 if is_exact else SAME))
    if not is_exact:  # noise also hides where a stroke ends
        found |= grown(closed, 2) & (from_paint <= 2 * SAME)
        outline = grown(found, 1) & ~found
        if np.count_nonzero(from_paint[outline] <= SAME) > np.count_nonzero(outline) / 20:
            raise Unclear


def _shift(mask: np.ndarray, photo: np.ndarray) -> np.ndarray:
    """How far the mean round each pixel has moved. Noise cancels out there, and paint does not.

    Brightness counts for more than colour, which lossy formats smear.
    """
    brightness = np.zeros(mask.shape[:2], np.float32)
    colour = np.zeros_like(brightness)
    for channel, weight in enumerate(_LUMA):
        moved = np.subtract(mask[:, :, channel], photo[:, :, channel], dtype=np.float32)
        ndimage.gaussian_filter(moved, 1, radius=2, output=moved)
        brightness += weight * moved
        np.maximum(colour, np.abs(moved), out=colour)
    return np.maximum(1.5 * np.abs(brightness), colour / 2)


def _noisy_paint(mask: np.ndarray, photo: np.ndarray, differences: np.ndarray) -> np.ndarray:
    excess, shift = _beyond_noise(mask, photo), _shift(mask, photo)
    unpainted = ~grown(sampled(excess) > _PAINT, 2)
    if not unpainted.any():
        raise Unclear
    noise = float(np.percentile(sampled(shift)[unpainted], 80))
    if noise > SAME:
        raise Unclear

    sure = (excess > 2 * SAME) & (shift > 2 * SAME + noise)
    likely = shift > SAME + 2 * noise
    # The mean spreads a stroke, so its edge goes where a pixel has changed by as much.
    changed = likely & (differences > ndimage.maximum_filter(shift, 3) / 3)
    hole = connected_to(sure, changed)
    doubtful = (shift > SAME / 2 + 2 * noise) & ~grown(hole, 3)
    doubtful = ndimage.minimum_filter(doubtful, 3) | (doubtful & likely & (excess > SAME))
    if np.count_nonzero(doubtful) > np.count_nonzero(hole) / 100:
        raise Unclear
    return hole


def _is_exact(differences: np.ndarray) -> bool:
    """Whether a copy was saved without loss, so that every difference is paint."""
    changed = differences > 1  # decoders round differently
    if np.mean(sampled(changed)) > 0.85:
        return False
    strong = differences > SAME
    # Noise that is everywhere leaves few pixels exactly as they were, and most changes faint.
    is_disturbed = differences[~changed].mean() > 0.1
    if is_disturbed and np.count_nonzero(strong) < np.count_nonzero(changed) / 2:
        return False
    # Noise that is here and there leaves many faint islands.
    islands = ndimage.label(changed & ~connected_to(strong, changed))[1]
    return islands <= 4 + np.count_nonzero(changed) / 2000


def painted(mask: np.ndarray, photo: np.ndarray, is_lossy: bool = False) -> np.ndarray:
    """Where a copy differs from the photo; both are uint8 [H, W, 3].

    Raises `Unclear` if it is no copy, or if its paint cannot be told from its noise.
    """
    differences = distance(mask, photo)
    if np.mean(sampled(differences) <= SAME) < 0.15:
        raise Unclear
    is_exact = not is_lossy and _is_exact(differences)
    hole = differences > 1 if is_exact else _noisy_paint(mask, photo, differences)
    if hole.any():
        _add_hidden_paint(hole, mask, is_exact)
    return hole

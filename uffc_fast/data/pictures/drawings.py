"""Masks that are paint on a flat ground: which colour is the ground, and what is not."""

from typing import NamedTuple

import numpy as np

from uffc_fast.data.pictures.strokes import LOSSY_NOISE, Unclear, strokes, with_thin_strokes_whole

_SAMPLES = 256  # a side, when counting colours
_DARK, _LIGHT = 1 / 8, 7 / 8  # of white: what passes for black, and for white
_BLACK = 1 / 32  # of white: nothing is painted in a deeper black than this


class Drawing(NamedTuple):
    """What a mask shows, if it is paint on a flat ground."""

    hole: np.ndarray  # [H, W], boolean
    ground: np.ndarray  # [C], from 0 to 1


def white_of(pixels: np.ndarray) -> float:
    """The value of white. A wide type may hold an 8-bit mask, and floats may run to 255."""
    highest = float(pixels.max())
    if pixels.dtype == bool or (pixels.dtype.kind == "f" and highest <= 1.5):
        return 1.0
    return 255.0 if highest <= 255 else max(65535.0, highest)


def distance(colours: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The largest difference of a channel, [H, W], from a colour [C] or from other pixels."""
    largest = np.zeros(colours.shape[:2], colours.dtype)
    for channel in range(colours.shape[2]):
        ours, theirs = colours[:, :, channel], other[..., channel]
        np.maximum(largest, np.maximum(ours, theirs) - np.minimum(ours, theirs), out=largest)
    return largest


def border_of(pixels: np.ndarray) -> np.ndarray:
    """The pixels along the four sides of [H, W, ...], as [N, ...]."""
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def _close(samples: np.ndarray, colour: np.ndarray, white: float) -> np.ndarray:
    return np.abs(samples.astype(np.float32) - colour).max(1) <= white / 16


def _commonest(samples: np.ndarray, white: float) -> np.ndarray:
    """The median of the largest cluster among colours [N, C]."""
    cells = np.rint(samples.clip(0) * np.float32(15 / white)).clip(0, 15).astype(int)
    keys = cells @ 16 ** np.arange(samples.shape[1])
    cluster = samples[keys == np.bincount(keys).argmax()]
    return np.sort(cluster, axis=0)[len(cluster) // 2]


def _darkest(colours: np.ndarray, samples: np.ndarray, white: float) -> np.ndarray:
    """The mask's black: the usual value of its dark pixels, or the lowest if labels lie there."""
    dark = samples[samples.max(1) <= _DARK * white]
    if not dark.size:
        return np.full(colours.shape[2], colours.min())
    return np.sort(dark, axis=0)[len(dark) // 50]


def _ground(colours: np.ndarray, white: float, invert: bool) -> tuple[np.ndarray, bool]:
    """The colour of the ground, and whether the hole is the ground rather than the paint."""
    height, width, channels = colours.shape
    samples = colours[:: -(-height // _SAMPLES), :: -(-width // _SAMPLES)].reshape(-1, channels)
    border = border_of(colours)
    commonest, of_border = _commonest(samples, white), _commonest(border, white)

    if commonest.max() <= _DARK * white:
        frames_it = np.mean((border == commonest).all(1)) >= 0.9
        if frames_it and commonest.max() > _BLACK * white:  # then black is paint too
            return commonest, invert
        return _darkest(colours, samples, white), invert
    if commonest.min() >= _LIGHT * white:
        is_grey = distance(colours, colours[:, :, :1].repeat(channels, 2)).max() <= white / 16
        if is_grey and invert:
            return commonest, False
        if is_grey and colours.min() <= _DARK * white:  # black and white
            return _darkest(colours, samples, white), False

    share = _close(samples, commonest, white).mean()
    share_of_border = _close(border, commonest, white).mean()
    # Black is the ground under a large hole too, if it reaches the border.
    black_share = np.mean(samples.max(1) <= _DARK * white)
    black_of_border = np.mean(border.max(1) <= _DARK * white)
    if black_share >= 0.15 and black_of_border >= 0.1:
        if share > black_share and share_of_border > black_of_border and not invert:
            raise Unclear  # much paint on black, or black paint on a colour
        return _darkest(colours, samples, white), invert
    light = samples[samples.min(1) >= _LIGHT * white]
    is_much_white = len(light) >= 0.2 * len(samples)
    if share >= 2 / 3 and share_of_border >= 0.5:
        is_white_at_border = np.mean(border.min(1) >= _LIGHT * white) >= 0.1
        if is_much_white and is_white_at_border and commonest.min() < _LIGHT * white:
            raise Unclear  # much paint on white, or white paint on a colour
        return commonest, invert
    if _close(border, of_border, white).mean() >= 0.9:
        return of_border, invert
    if is_much_white:
        return _commonest(light, white), invert
    if share >= 0.4 and share_of_border >= 0.5:
        return commonest, invert
    raise Unclear


def read_drawing(colours: np.ndarray, is_lossy: bool = False, invert: bool = False) -> Drawing:
    """The paint in `colours` [H, W, C]; in black and white, the white. `invert` takes the rest.

    Raises `Unclear` if there is no flat ground.
    """
    white = white_of(colours)
    if colours.dtype == bool:
        colours = colours.astype(np.uint8)
    elif colours.dtype.kind == "i" or colours.dtype == np.float16:
        colours = colours.astype(np.float32)
    if colours.min() >= (1 - 1 / 32) * white:
        return Drawing(np.full(colours.shape[:2], not invert), np.zeros(colours.shape[2]))

    ground, flipped = _ground(colours, white, invert)
    strength = distance(colours, ground)
    if ground.max() <= _BLACK * white and colours.min() < ground.min():
        strength[(colours <= ground).all(2)] = 0
    least = LOSSY_NOISE * white if is_lossy and strength.max() > _DARK * white else 0
    if colours.dtype.kind == "f":  # rounding errors, and the tails of a soft edge
        least = float(strength.max()) / 512
    paint = strokes(strength, least)
    if is_lossy:
        paint = with_thin_strokes_whole(paint, strength)
    return Drawing(paint ^ flipped, ground / white)

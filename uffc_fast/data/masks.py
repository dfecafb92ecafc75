"""Random masks, as boolean [H, W] arrays that are true in the hole.

Lengths are the papers' for 256x256, and scale with the image.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from uffc_fast.errors import InputError

MaskKind = Literal[
    "lama",
    "uffc",
    "10-20",
    "20-30",
    "30-40",
    "40-50",
    "mixed",
    "under-50",
    "over-50",
    "centre",
    "expansion",
]
KINDS: tuple[MaskKind, ...] = get_args(MaskKind)
# Of a picture. A larger hole is nearly always a mask of the wrong polarity.
LARGE_HOLE = 0.8

_RANGES = ("10-20", "20-30", "30-40", "40-50")
_LARGEST_CANVAS = 1024 * 1024  # pixels; a larger mask is drawn at this size and enlarged


class _Segment(NamedTuple):
    """A straight piece of a brush stroke, between two (x, y) points."""

    start: tuple[float, float]
    end: tuple[float, float]
    thickness: float


def _stroke(rng: Generator, height: int, width: int) -> Iterator[_Segment]:
    scale = math.sqrt(height * width) / 256
    x, y = rng.uniform(0, width), rng.uniform(0, height)
    for _ in range(rng.integers(1, 6)):
        angle, length = rng.uniform(0, 2 * math.pi), rng.uniform(10, 210) * scale
        end_x = min(max(x + length * math.cos(angle), 0), width)
        end_y = min(max(y + length * math.sin(angle), 0), height)
        yield _Segment((x, y), (end_x, end_y), thickness=rng.uniform(5, 105) * scale)
        x, y = end_x, end_y


def _draw(canvas: Image.Image, segment: _Segment) -> None:
    pen = ImageDraw.Draw(canvas)
    ends = [segment.start, segment.end]
    pen.line(ends, fill=1, width=max(1, round(segment.thickness)))
    for end in ends:
        pen.circle(end, max(segment.thickness / 2 - 0.5, 0), fill=1)


def _random_start(rng: Generator, size: int, length: int, margin: int) -> int:
    """Of a span of `length` within `size`, with `margin` each side as far as there is room."""
    slack = max(size - length, 0)
    first = min(margin, slack // 2)
    last = max(slack - margin, slack // 2)
    return int(rng.integers(first, last + 1))


def _box(rng: Generator, mask: np.ndarray, rows: int, columns: int, margin: int = 0) -> None:
    height, width = mask.shape
    top = _random_start(rng, height, rows, margin)
    left = _random_start(rng, width, columns, margin)
    mask[top : top + rows, left : left + columns] = True


def _lama(rng: Generator, height: int, width: int) -> np.ndarray:
    if rng.random() < 0.5:
        canvas = Image.new("L", (width, height))
        for _ in range(rng.integers(1, 6)):
            for segment in _stroke(rng, height, width):
                _draw(canvas, segment)
        return np.array(canvas, dtype=bool)
    mask = np.zeros((height, width), bool)
    for _ in range(rng.integers(1, 5)):
        rows, columns = (max(1, round(rng.uniform(30, 150) * side / 256)) for side in mask.shape)
        _box(rng, mask, rows, columns, margin=round(10 * min(mask.shape) / 256))
    return mask


def _uffc(rng: Generator, height: int, width: int) -> np.ndarray:
    mask = _lama(rng, height, width)
    aspect = 2 ** rng.uniform(-0.5, 0.5)
    _box(rng, mask, round(height * aspect / 2), round(width / aspect / 2))
    return ~mask if mask.mean() < 0.5 and rng.random() < 0.25 else mask


def _by_share(rng: Generator, height: int, width: int, low: float, high: float) -> np.ndarray:
    canvas = Image.new("L", (width, height))
    while True:
        for segment in _stroke(rng, height, width):
            trial = canvas.copy()
            _draw(trial, segment)
            share = np.count_nonzero(np.asarray(trial)) / (height * width)
            if share > high:
                break
            if share >= low:
                return np.array(trial, dtype=bool)
            canvas = trial


def _centre(height: int, width: int, share: float) -> np.ndarray:
    """A square, unless the image is too narrow for one of that area."""
    area = share * height * width
    short = min(round(math.sqrt(area)), height, width)
    long = short if short < min(height, width) else round(area / short)
    rows, columns = (short, long) if height <= width else (long, short)
    mask = np.zeros((height, width), bool)
    top, left = (height - rows) // 2, (width - columns) // 2
    mask[top : top + rows, left : left + columns] = True
    return mask


def resize_mask(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    """A boolean mask at [height, width], by nearest neighbour."""
    return np.array(Image.fromarray(mask).resize((width, height), Image.Resampling.NEAREST))


def random_mask(kind: str, rng: Generator, height: int, width: int) -> np.ndarray:
    """A boolean [height, width] mask of `kind`, drawn from `rng`.

    Raises:
        InputError: `kind` is not one of `KINDS`, or a side is under 16.
    """
    if kind not in KINDS:
        raise InputError(f"unknown mask kind {kind!r}; there are {', '.join(KINDS)}")
    if min(height, width) < 16:
        raise InputError(f"masks are drawn from 16x16 up, not at {width}x{height}")
    if kind == "centre":
        return _centre(height, width, 0.4)
    if kind == "expansion":
        return ~_centre(height, width, rng.uniform(0.25, 0.5))
    if height * width > 2 * _LARGEST_CANVAS:
        shrink = math.sqrt(_LARGEST_CANVAS / (height * width))
        small = random_mask(kind, rng, max(16, int(height * shrink)), max(16, int(width * shrink)))
        return resize_mask(small, height, width)
    if kind in (*_RANGES, "mixed"):
        percentages = _RANGES[rng.integers(len(_RANGES))] if kind == "mixed" else kind
        low, high = percentages.split("-")
        return _by_share(rng, height, width, int(low) / 100, int(high) / 100)
    draw = _lama if kind == "lama" else _uffc
    while True:
        mask = draw(rng, height, width)
        wanted = kind in ("lama", "uffc") or (mask.mean() < 0.5) == (kind == "under-50")
        if wanted and not mask.all():
            return mask

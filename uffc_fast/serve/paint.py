"""What the page painted, as a hole.

The page sends its shapes and no bitmap: they are small, exact at the photo's own resolution, and
need no canvas as large as the photo, which phones do not have.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from uffc_fast.errors import InputError

MAX_POINTS = 50_000
MAX_TRAVEL = 20_000_000  # pixels: every step of the paths, plus its brush; drawing costs that
MAX_BRUSH = 4096
_FARTHEST = 10**6  # pixels from the corner; a stroke may leave the photo
_TOOLS = ("brush", "eraser", "rectangle", "lasso")


class Shape(NamedTuple):
    """One use of a tool, in pixels of the photo as it is seen. Pixel n runs from n to n + 1."""

    tool: str
    size: float  # the width of a brush or an eraser
    points: list[tuple[float, float]]  # x and y; a rectangle has two opposite corners


def _number(given: Any, least: float, most: float) -> float:
    if not isinstance(given, int | float) or not least <= given <= most:
        raise InputError(f"the paint needs a number from {least} to {most}, not {given!r:.40}")
    return given


def _shape(given: Any) -> Shape:
    match given:
        case {"tool": tool, "size": size, "points": [_, *_] as points} if tool in _TOOLS:
            if all(isinstance(point, list) and len(point) == 2 for point in points):
                numbers = [_number(n, -_FARTHEST, _FARTHEST) for point in points for n in point]
                pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
                return Shape(tool, _number(size, 1, MAX_BRUSH), pairs)
    raise InputError(f"a shape has a tool ({', '.join(_TOOLS)}), a size and points as [x, y]")


def _travel(shape: Shape) -> float:
    steps = itertools.starmap(math.dist, itertools.pairwise(shape.points))
    return sum(steps) + shape.size * len(shape.points)


def read_shapes(given: Any) -> list[Shape]:
    """From the page's JSON. Raises `InputError` if it is malformed or over the limits."""
    if not isinstance(given, list):
        raise InputError("the paint must be a list of shapes")
    shapes = [_shape(item) for item in given]
    if sum(len(s.points) for s in shapes) > MAX_POINTS or sum(map(_travel, shapes)) > MAX_TRAVEL:
        raise InputError(
            f"the paint is over the limit of {MAX_POINTS:,} points or {MAX_TRAVEL:,} pixels of "
            "strokes; undo some, and fill in parts"
        )
    return shapes


def _draw(canvas: ImageDraw.ImageDraw, shape: Shape) -> None:
    if shape.tool == "rectangle":
        left, right = sorted(round(x) for x, _ in (shape.points[0], shape.points[-1]))
        top, bottom = sorted(round(y) for _, y in (shape.points[0], shape.points[-1]))
        if left < right and top < bottom:
            canvas.rectangle((left, top, right - 1, bottom - 1), 1)
    elif shape.tool == "lasso":
        if len(shape.points) > 2:
            canvas.polygon(shape.points, 1)
    else:
        ink = int(shape.tool == "brush")
        for segment in itertools.pairwise(shape.points):
            canvas.line(segment, ink, round(shape.size))
        for point in shape.points:
            canvas.circle(point, (shape.size - 1) / 2, ink)
        canvas.point(shape.points, ink)  # Pillow draws no circle of one pixel


def hole_of(shapes: list[Shape], height: int, width: int) -> np.ndarray:
    """Boolean [height, width]: true where `shapes`, drawn in order, leave paint."""
    image = Image.new("L", (width, height))
    canvas = ImageDraw.Draw(image)
    for shape in shapes:
        _draw(canvas, shape)
    return np.asarray(image).view(bool)

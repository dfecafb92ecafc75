"""The README's picture: things removed, with no model, from photos that ship with scikit-image.

    python -m bench.removals docs/removals.jpg

`astronaut` is NASA's and `rocket` is SpaceX's, both in the public domain. `camera` is Lav
Varshney's, CC0. The masks are model-drawn.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import skimage.data
from PIL import Image, ImageDraw

from bench.script import run_script
from uffc_fast.data.pictures.strokes import grown
from uffc_fast.files import atomic_write
from uffc_fast.inference.api import inpaint

_SIDE, _GAP = 427, 6
_OUTLINE = np.array([255, 0, 160], np.uint8)


class _Removal(NamedTuple):
    photo: str
    shown: tuple[int, int]  # the left and top of the square that the picture shows
    polygons: list[str]  # as SVG writes their points


_REMOVALS = [
    _Removal(
        "astronaut",
        (80, 0),
        [
            "388,0 444,0 464,45 466,268 478,272 478,296 364,296 362,255 349,205 372,160 374,50",
            "152,344 188,344 213,368 213,404 188,429 152,429 127,404 127,368",
        ],
    ),
    _Removal(
        "camera", (85, 50), ["406,112 438,112 438,192 406,192", "316,228 347,228 347,246 316,246"]
    ),
    _Removal(
        "rocket",
        (106, 0),
        [
            "193,117 210,117 210,220 208,368 164,368 182,220",
            "438,117 454,117 466,220 482,392 440,392 434,220",
        ],
    ),
]


def _before_and_after(removal: _Removal) -> Image.Image:
    """The photo with its hole outlined, above the result."""
    image = Image.fromarray(getattr(skimage.data, removal.photo)())
    mask = Image.new("1", image.size)
    for polygon in removal.polygons:
        points = [int(number) for number in polygon.replace(",", " ").split()]
        ImageDraw.Draw(mask).polygon(points, fill=1)
    hole = np.array(mask)
    before, after = (np.array(x.convert("RGB")) for x in (image, inpaint(None, image, mask)))
    before[grown(hole, 2) & ~hole] = _OUTLINE
    left, top = removal.shown
    square = np.s_[top : top + _SIDE, left : left + _SIDE]
    gap = np.full((_GAP, _SIDE, 3), 255, np.uint8)
    return Image.fromarray(np.vstack([before[square], gap, after[square]]))


def main() -> None:
    """Write the picture where the process's argument says."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out, pitch = parser.parse_args().out, _SIDE + _GAP
    sheet = Image.new("RGB", (len(_REMOVALS) * pitch - _GAP, 2 * pitch - _GAP), "white")
    for column, removal in enumerate(_REMOVALS):
        sheet.paste(_before_and_after(removal), (column * pitch, 0))
    with atomic_write(out) as temporary:
        sheet.save(temporary, quality=90, subsampling=0)


if __name__ == "__main__":
    run_script(main)

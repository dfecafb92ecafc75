"""Holes that need no mask: boxes, and the erased part of the photo itself."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uffc_fast.data.pictures.photo import Photo, full_scale
from uffc_fast.errors import InputError

_FOUR_NUMBERS = re.compile(",".join([r"\s*(-?\d{1,9})\s*"] * 4))


class Rectangle(NamedTuple):
    """In pixels from the top left of the photo as it is seen."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def parse(cls, text: str) -> "Rectangle":
        """From `X,Y,W,H`. Raises `InputError` for anything else."""
        found = _FOUR_NUMBERS.fullmatch(text)
        if not found or min(int(found[3]), int(found[4])) < 1:
            raise InputError(
                f"a box is X,Y,W,H in whole pixels, with W and H of 1 or more; not {text!r}"
            )
        return cls(*map(int, found.groups()))


def boxed(photo: Photo, boxes: Sequence[Rectangle]) -> np.ndarray:
    """What `boxes` cover of `photo`. Raises `InputError` if one misses it altogether."""
    rows, columns = photo.seen.shape[:2]
    hole = np.zeros((rows, columns), bool)
    for x, y, width, height in boxes:
        part = hole[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]
        if not part.size:
            raise InputError(
                f"the box {x},{y},{width},{height} is outside the photo, which is {columns}x{rows}"
            )
        part.fill(True)
    return hole


def without_mask(photo: Photo, boxes: Sequence[Rectangle], invert: bool) -> np.ndarray:
    """The `boxes`, or with `invert` the rest; if there are none, all that is not fully opaque.

    Raises `InputError` if that is nothing.
    """
    if boxes:
        return boxed(photo, boxes) ^ invert
    if invert:
        raise InputError("invert has no effect without a mask or a box; leave it out")
    _, alpha = photo.channels()
    if alpha is None or not (erased := alpha < full_scale(alpha.dtype)).any():
        raise InputError(
            "nothing says what to fill: give a mask or --box X,Y,W,H, or erase a part of the photo"
        )
    return erased

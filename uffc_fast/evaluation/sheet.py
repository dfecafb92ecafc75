"""The contact sheet of an evaluation: where it may go, and what it shows."""

import io
import itertools
import os
from pathlib import Path

import numpy as np
from PIL import Image

from uffc_fast.errors import InputError
from uffc_fast.outputs import Outputs

ROWS = 9
_CELL = 256


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    """uint8 [H, W, 3] pixels, made to fit one cell."""
    height, width = pixels.shape[:2]
    scale = _CELL / max(height, width)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    return np.asarray(Image.fromarray(pixels).resize(size))


def declare_named(sheet: Path, outputs: Outputs) -> None:
    """Raise `InputError` unless a picture may be written at `sheet`, which the user named."""
    outputs.named(sheet)
    try:
        kind = Image.registered_extensions()[sheet.suffix.lower()]
        Image.new("RGB", (1, 1)).save(io.BytesIO(), kind)
    except (KeyError, OSError, ValueError) as error:
        raise InputError(f"cannot write a picture as {sheet}; end it in .jpg or .png") from error


def declare_derived(figures: Path | None, outputs: Outputs) -> Path:
    """The sheet's place beside the JSON file `figures`, or as `evaluation.jpg`.

    If a file is there that may not be replaced, the name gets a number. Raises `InputError` if the
    folder cannot be written in.
    """
    first = figures.with_suffix(".jpg") if figures else Path("evaluation.jpg")
    sheet = first
    numbers = itertools.count(2)
    try:
        outputs.derived(first)
    except InputError:
        while os.path.lexists(sheet):
            sheet = first.with_stem(f"{first.stem}-{next(numbers)}")
        outputs.derived(sheet)
    return sheet

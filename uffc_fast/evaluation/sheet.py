"""The contact sheet of an evaluation: where it may go, and what it shows."""

import io
import itertools
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from uffc_fast.data.pictures.sheets import write_label
from uffc_fast.errors import InputError
from uffc_fast.outputs import Outputs

ROWS = 9
_PICTURE = 256
_CAPTION = 18
CELL = _PICTURE + _CAPTION


def tile(pixels: np.ndarray, caption: str) -> np.ndarray:
    """One cell: uint8 [H, W, 3] pixels, made to fit, with `caption` under them."""
    height, width = pixels.shape[:2]
    scale = _PICTURE / max(height, width)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    cell = Image.new("RGB", (CELL, CELL), "white")
    cell.paste(Image.fromarray(pixels).resize(size))
    write_label(cell, (2, size[1]), caption, CELL)
    return np.asarray(cell)


def score_caption(scores: Mapping[str, float]) -> str:
    """PSNR and LPIPS, or what there is."""
    shown = [name for name in scores if name != "SSIM"] or list(scores)
    return ", ".join(f"{name} {scores[name]:.{2 if name == 'PSNR' else 3}f}" for name in shown)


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

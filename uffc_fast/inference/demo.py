"""The demonstration: a hole in a photo of bricks, filled by learning from the rest of it."""

from pathlib import Path

import numpy as np
import skimage.data

from uffc_fast.data.pictures import writing
from uffc_fast.data.pictures.sheets import with_hole, write_sheet
from uffc_fast.hardware import announce, pick_device
from uffc_fast.inference.api import inpaint
from uffc_fast.outputs import Outputs

DEFAULT_SHEET = Path("demo.png")


def demo(out: Path | None = None, steps: int | None = None, overwrite: bool = False) -> float:
    """Write a before and after sheet to `out`, and return the PSNR inside the hole.

    It learns for at most `steps`. Raises `InputError` if `out` cannot be written, or if it is left
    out, `DEFAULT_SHEET` exists and `overwrite` is not set.
    """
    outputs = Outputs([], overwrite)
    if out is None:
        out = DEFAULT_SHEET
        outputs.derived(out)
    else:
        outputs.named(out)
    writing.format_for(out)
    announce(pick_device())
    grey = skimage.data.brick().reshape(256, 2, 256, 2).mean((1, 3)).round().astype(np.uint8)  # CC0
    photo, hole = np.stack([grey] * 3, axis=2), np.zeros(grey.shape, bool)
    hole[108:148, 88:168] = True
    result = inpaint(None, np.where(hole[..., None], 0, photo), hole, steps=steps)
    write_sheet(
        out, ["with a hole", "filled", "the photo"], [[with_hole(photo, hole), result, photo]], 320
    )
    return float(10 * np.log10(255**2 / np.mean((result[hole].astype(float) - photo[hole]) ** 2)))

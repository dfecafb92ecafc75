"""The demonstration: a hole in a photo of bricks, filled after a UFFC model learns the rest."""

from pathlib import Path

import numpy as np
from PIL import Image

from uffc_fast.data.pictures import writing
from uffc_fast.data.pictures.sheets import with_hole, write_sheet
from uffc_fast.hardware import announce, pick_device
from uffc_fast.inference.api import inpaint
from uffc_fast.outputs import Outputs

DEFAULT_SHEET = Path("demo.png")
# scikit-image's `brick` (CC0), at half its size.
_BRICKS = Path(__file__).with_name("bricks.png")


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
    with Image.open(_BRICKS) as bricks:
        photo = np.array(bricks.convert("RGB"))
        hole = np.zeros((bricks.height, bricks.width), bool)
    hole[106:150, 86:170] = True
    blanked = np.where(hole[..., None], 0, photo)
    result = inpaint(None, blanked, hole, fit=True, steps=steps)

    row = [with_hole(photo, hole), result, photo]
    write_sheet(out, ["with a hole", "filled", "the photo"], [row], 320)
    squared_error = (result[hole].astype(float) - photo[hole]) ** 2
    return float(10 * np.log10(255**2 / squared_error.mean()))

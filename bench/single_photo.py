"""Inpainting with no model, against PatchMatch and OpenCV's shift-map and Telea.

    python -m bench.single_photo FOLDER [FOLDER ...] [--count 20] [--methods ours fit ...]

Each photo gets one hole about 80 px across. `fit` learns from the photo first, which is slow, so
it runs only when it is named.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from bench.holes import MARGIN, hole_for, score, summary
from bench.script import run_script
from uffc_fast.data.folder import find_images, spread
from uffc_fast.data.pictures import pillow
from uffc_fast.data.pictures.sheets import with_hole, write_sheet
from uffc_fast.data.pictures.strokes import bounds
from uffc_fast.inference.api import inpaint
from uffc_fast.metrics.networks import Lpips

_ACROSS = 80


def telea(photo: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """The uint8 [H, W, 3] `photo` with its boolean [H, W] `hole` filled by Telea's method."""
    blanked = np.where(hole[..., None], 0, photo)
    return cv2.inpaint(blanked, hole.astype(np.uint8), inpaintRadius=3, flags=cv2.INPAINT_TELEA)


def _patchmatch(photo: np.ndarray, hole: np.ndarray) -> np.ndarray:
    from patchmatch import patch_match

    return patch_match.inpaint(photo, hole.astype(np.uint8), patch_size=3)  # a radius: 7x7


def _shift_map(photo: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """It wants CIELab, and a mask that is zero in the hole."""
    lab = cv2.cvtColor(photo, cv2.COLOR_RGB2Lab)
    result = np.zeros_like(lab)
    cv2.xphoto.inpaint(lab, ~hole * np.uint8(255), result, cv2.xphoto.INPAINT_SHIFTMAP)
    return np.where(hole[..., None], cv2.cvtColor(result, cv2.COLOR_Lab2RGB), photo)


_METHODS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "ours": lambda photo, hole: inpaint(None, photo, hole),
    "patchmatch": _patchmatch,
    "shift-map": _shift_map,
    "telea": telea,
    "fit": lambda photo, hole: inpaint(None, photo, hole, fit=True),
}


def main() -> None:
    """Print each method's scores over the folders in the process's arguments, and write a sheet."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=20, help="photos from each folder")
    parser.add_argument("--methods", nargs="+", choices=_METHODS, default=list(_METHODS)[:-1])
    parser.add_argument("--sheet", type=Path, default=Path("results/single_photo.png"))
    args = parser.parse_args()
    lpips, scores, seconds, rows = Lpips(), defaultdict(list), defaultdict(list), []
    for folder in args.folders:
        for name in spread(find_images(folder), args.count):
            with pillow.opened(folder / name) as image:
                photo = np.array(pillow.to_rgb(image))
            hole = hole_for(name, photo.shape, _ACROSS)
            pictures = [with_hole(photo, hole)]
            for method in args.methods:
                start = time.process_time()
                pictures.append(_METHODS[method](np.where(hole[..., None], 0, photo), hole))
                seconds[method].append(time.process_time() - start)
                scores[method].append(score(lpips, pictures[-1], photo, hole))
            rows.append([picture[bounds(hole, 2 * MARGIN)] for picture in (*pictures, photo)])
    for method in args.methods:
        cpu = np.median(seconds[method])
        print(f"{method}, {len(rows)} photos: {summary(scores[method])}, {cpu:.2f} s of CPU time")
    write_sheet(args.sheet, ["input", *args.methods, "photo"], rows, cell=_ACROSS + 5 * MARGIN)


if __name__ == "__main__":
    run_script(main)

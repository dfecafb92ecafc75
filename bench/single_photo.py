"""Inpainting with no model, which learns from the one photo, against OpenCV's Telea.

    python -m bench.single_photo FOLDER [FOLDER ...] [--count 10] [--set steps=300 ...]

Each photo gets one box hole of 48 to 64 px a side in a 256 px centre crop. PSNR is over the hole,
and LPIPS over the hole with 32 px round it.
"""

import argparse
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from bench.script import run_script
from uffc_fast.data.crops import centre_crop
from uffc_fast.data.folder import find_images, hold_out
from uffc_fast.data.pictures.sheets import with_hole, write_sheet
from uffc_fast.inference.api import inpaint
from uffc_fast.inference.fit import Recipe
from uffc_fast.metrics.fidelity import psnr
from uffc_fast.metrics.networks import Lpips
from uffc_fast.settings import parse_assignments, updated

_SIZE = 256
_MARGIN = 32  # round the hole, for LPIPS and the sheet

Box = tuple[slice, slice]


def telea(photo: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """The uint8 [H, W, 3] `photo` with its boolean [H, W] `hole` filled by Telea's method."""
    blanked = np.where(hole[..., None], 0, photo)
    return cv2.inpaint(blanked, hole.astype(np.uint8), inpaintRadius=3, flags=cv2.INPAINT_TELEA)


def learned(photo: np.ndarray, hole: np.ndarray, recipe: Recipe) -> np.ndarray:
    """As `telea`, but filled by a model that `recipe` fits to the rest of the photo."""
    result = np.where(hole[..., None], 0, photo)
    result = inpaint(None, result, hole, steps=recipe.steps)
    return result


def _boxes(name: str) -> tuple[Box, Box]:
    """The hole of the photo called `name`, and the hole with its margin."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    top, left = rng.integers(64, 128, size=2)
    height, width = rng.integers(48, 65, size=2)
    bottom, right = top + height, left + width
    box = np.s_[top:bottom, left:right]
    near = np.s_[top - _MARGIN : bottom + _MARGIN, left - _MARGIN : right + _MARGIN]
    return box, near


@torch.no_grad()
def _score(metric: Callable[..., Tensor], result: np.ndarray, photo: np.ndarray, box: Box) -> float:
    def cropped(pixels: np.ndarray) -> Tensor:
        return torch.tensor(pixels[box]).permute(2, 0, 1)[None] / 255

    return float(metric(cropped(result), cropped(photo)))


def main() -> None:
    """Print the scores for each folder in the process's arguments, and write a contact sheet."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=10, help="photos from each folder")
    parser.add_argument("--set", nargs="*", default=[], help="fields of the recipe")
    parser.add_argument("--sheet", type=Path, default=Path("results/single_photo.png"))
    args = parser.parse_args()
    recipe = updated(Recipe(), parse_assignments(args.set))
    lpips = Lpips()
    rows = []
    for folder in args.folders:
        gains, our_lpips, their_lpips, seconds = [], [], [], []
        _, names = hold_out(find_images(folder), args.count)
        for name in names:
            photo = centre_crop(folder / name, _SIZE)
            box, near = _boxes(name)
            hole = np.zeros((_SIZE, _SIZE), bool)
            hole[box] = True

            start = time.process_time()
            ours = learned(photo, hole, recipe)
            theirs = telea(photo, hole)
            seconds.append(time.process_time() - start)

            gains.append(_score(psnr, ours, photo, box) - _score(psnr, theirs, photo, box))
            our_lpips.append(_score(lpips, ours, photo, near))
            their_lpips.append(_score(lpips, theirs, photo, near))
            pictures = (with_hole(photo, hole), ours, theirs, photo)
            rows.append([picture[near] for picture in pictures])
        print(
            f"{folder} {' '.join(args.set)}: medians of {len(names)}: "
            f"{np.median(gains):+.2f} dB over Telea (mean {np.mean(gains):+.2f}), "
            f"LPIPS {np.median(our_lpips):.3f} against {np.median(their_lpips):.3f}, "
            f"{np.median(seconds):.0f} s of CPU time"
        )
    write_sheet(args.sheet, ["input", "learned", "Telea", "photo"], rows, cell=128)


if __name__ == "__main__":
    run_script(main)

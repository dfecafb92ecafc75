"""Inpainting with no model, which learns from the one photo, against OpenCV's Telea.

    python -m bench.single_photo FOLDER [FOLDER ...] [--count 10] [--set steps=300 ...]

Each photo gets one box hole of 48 to 64 px a side in a 256 px centre crop. PSNR is over the hole,
and LPIPS over the hole with 32 px round it.
"""

import argparse
import time
import zlib
from pathlib import Path

import cv2
import numpy as np
import torch

from uffc_fast.data.crops import centre_crop
from uffc_fast.data.folder import find_images, hold_out
from uffc_fast.data.pictures.sheets import with_hole, write_sheet
from uffc_fast.evaluation.metrics import psnr
from uffc_fast.evaluation.networks import Lpips
from uffc_fast.inference import windows
from uffc_fast.inference.fit import Recipe, fit
from uffc_fast.inference.runner import Runner
from uffc_fast.settings import parse_assignments, updated


def telea(photo: np.ndarray, hole: np.ndarray) -> np.ndarray:
    blanked = np.where(hole[..., None], 0, photo)
    return cv2.inpaint(blanked, hole.astype(np.uint8), 3, cv2.INPAINT_TELEA)


def tensor(pixels: np.ndarray) -> torch.Tensor:
    return torch.tensor(pixels).permute(2, 0, 1)[None] / 255


def learned(photo: np.ndarray, hole: np.ndarray, recipe: Recipe) -> np.ndarray:
    result, remaining = np.where(hole[..., None], 0, photo), hole.copy()
    model, reach = fit(result, hole, recipe=recipe)
    for window in windows.windows(hole, reach):
        windows.apply(result, remaining, window, Runner(model))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=10, help="photos from each folder")
    parser.add_argument("--set", nargs="*", default=[], help="fields of the recipe")
    parser.add_argument("--sheet", type=Path, default=Path("results/single_photo.png"))
    args = parser.parse_args()
    recipe, lpips, rows = updated(Recipe(), parse_assignments(args.set)), Lpips(), []
    for folder in args.folders:
        scores = []
        for name in hold_out(find_images(folder), args.count)[1]:
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            (top, left), (down, across) = rng.integers(64, 128, 2), rng.integers(48, 65, 2)
            photo, hole = centre_crop(folder / name, 256), np.zeros((256, 256), bool)
            box = np.s_[top : top + down, left : left + across]
            near = np.s_[top - 32 : top + down + 32, left - 32 : left + across + 32]
            hole[box] = True
            start = time.process_time()
            results = [learned(photo, hole, recipe), telea(photo, hole)]
            seconds = time.process_time() - start
            ours, theirs = (float(psnr(tensor(r[box]), tensor(photo[box]))) for r in results)
            with torch.no_grad():
                distances = [float(lpips(tensor(r[near]), tensor(photo[near]))) for r in results]
            scores.append((ours - theirs, *distances, seconds))
            rows.append([p[near] for p in (with_hole(photo, hole), *results, photo)])
        gain, ours, theirs, seconds = np.median(scores, axis=0)
        print(
            f"{folder} {' '.join(args.set)}: medians of {len(scores)}: {gain:+.2f} dB over Telea "
            f"(mean {np.mean(scores, axis=0)[0]:+.2f}), LPIPS {ours:.3f} against {theirs:.3f}, "
            f"{seconds:.0f} s of CPU time"
        )
    write_sheet(args.sheet, ["input", "learned", "Telea", "photo"], rows, 128)


if __name__ == "__main__":
    main()

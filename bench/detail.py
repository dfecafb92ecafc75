"""The detail that a thick hole gets from patches, against enlarging the model's fill bicubically.

    python -m bench.detail PHOTO [PHOTO ...] [--holes 4] [--across 320] [--shrink 4]

The photo itself, reduced, stands in for a perfect model, so only the missing octaves are scored.
"""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from bench.holes import MARGIN, hole_for, score, summary
from bench.script import run_script
from uffc_fast.data.pictures import pillow
from uffc_fast.data.pictures.sheets import with_hole, write_sheet
from uffc_fast.data.pictures.strokes import bounds
from uffc_fast.inference import by_model, windows
from uffc_fast.inference.channels import Gap
from uffc_fast.inference.view import View
from uffc_fast.metrics.networks import Lpips

_DETAIL_ON = {"bicubic": None, "detail": torch.device("cpu")}


def _filled(photo: np.ndarray, hole: np.ndarray, shrink: int, way: str) -> np.ndarray:
    """Through one window, with as much round the hole as the hole is wide."""
    core = bounds(hole)
    box = bounds(hole, core[1].stop - core[1].start)
    part = np.where(hole[..., None], 0, photo)[box]
    window = windows.whole_frame(hole[box])._replace(shrink=shrink)
    perfect, _ = by_model.reduced(photo[box], np.zeros_like(hole[box]), shrink)
    gap = Gap(part, hole[box], hole[box].copy())
    by_model.paste(View(gap, window), perfect, _DETAIL_ON[way])
    result = photo.copy()
    result[box] = part
    return result


def main() -> None:
    """Print the scores over the photos in the process's arguments, and write a sheet."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--holes", type=int, default=4, help="in each photo, one at a time")
    parser.add_argument("--across", type=int, default=320)
    parser.add_argument("--shrink", type=int, default=4)
    parser.add_argument("--sheet", type=Path, default=Path("results/detail.png"))
    args = parser.parse_args()
    lpips, scores, rows = Lpips(), defaultdict(list), []
    for path, index in itertools.product(args.photos, range(args.holes)):
        with pillow.opened(path) as image:
            photo = np.array(pillow.to_rgb(image))
        hole = hole_for(f"{path.name} {index}", photo.shape, args.across)
        results = {way: _filled(photo, hole, args.shrink, way) for way in _DETAIL_ON}
        for way, result in results.items():
            scores[way].append(score(lpips, result, photo, hole))
        pictures = (with_hole(photo, hole), *results.values(), photo)
        rows.append([picture[bounds(hole, MARGIN)].copy() for picture in pictures])
    for way in _DETAIL_ON:
        print(f"{way}, {len(rows)} holes: {summary(scores[way])}")
    write_sheet(args.sheet, ["input", *_DETAIL_ON, "photo"], rows, cell=args.across + 4 * MARGIN)


if __name__ == "__main__":
    run_script(main)

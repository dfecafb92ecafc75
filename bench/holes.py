"""What the benchmarks of single fills share: where a hole goes, and how its fill is scored."""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage

from uffc_fast.data.pictures.strokes import bounds
from uffc_fast.metrics.fidelity import psnr
from uffc_fast.metrics.networks import Lpips

MARGIN = 16  # round the hole, for LPIPS and the sheets


class Scores(NamedTuple):
    """Of one fill."""

    lpips: float  # over the hole's box, with `MARGIN` round it
    psnr: float  # over the hole
    contrast: float  # the fine contrast in the hole, as a share of the photo's


def hole_for(name: str, shape: tuple[int, ...], across: int) -> np.ndarray:
    """An ellipse or a rounded box about `across` pixels wide, whose place depends on `name`."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    centre = [rng.uniform(0.9 * across, side - 0.9 * across) for side in shape[:2]]
    radii, power = across / 2 * rng.uniform(0.85, 1.15, 2), rng.choice([2, 4])
    down, along = (
        abs((np.arange(side) - middle) / radius) ** power
        for side, middle, radius in zip(shape[:2], centre, radii, strict=True)
    )
    return down[:, None] + along <= 1


def _fine_contrast(pixels: np.ndarray, hole: np.ndarray) -> float:
    """The standard deviation of what a Gaussian blur of one pixel takes from the brightness."""
    brightness = pixels.mean(2)
    return float((brightness - ndimage.gaussian_filter(brightness, 1))[hole].std())


@torch.no_grad()
def score(lpips: Lpips, result: np.ndarray, photo: np.ndarray, hole: np.ndarray) -> Scores:
    """`result` against `photo`, both uint8 [H, W, 3]."""
    box = bounds(hole, MARGIN)
    result, photo, hole = result[box], photo[box], hole[box]
    ours, truth = (torch.tensor(pixels).permute(2, 0, 1)[None] / 255 for pixels in (result, photo))
    return Scores(
        lpips=float(lpips(ours, truth)),
        psnr=float(psnr(ours[:, :, hole, None], truth[:, :, hole, None])),
        contrast=_fine_contrast(result, hole) / max(_fine_contrast(photo, hole), 1e-6),
    )


def summary(scores: list[Scores]) -> str:
    """Mean LPIPS, the mean and median PSNR, and the median contrast with its quartiles."""
    lpips, decibels, contrast = np.array(scores).T
    low, middle, high = np.percentile(contrast, [25, 50, 75])
    return (
        f"LPIPS {lpips.mean():.4f}, PSNR {decibels.mean():.2f} (median {np.median(decibels):.2f}), "
        f"fine contrast {middle:.0%} ({low:.0%} to {high:.0%})"
    )

"""Learning to fill a photo's holes from the rest of that photo.

The trainer's own step runs on crops from round the holes, with random extra holes as its targets.
Pixels under the user's mask are zeroed before anything else sees them, and no loss looks there.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uffc_fast.console import progress
from uffc_fast.data.batches import Batch
from uffc_fast.hardware import pick_device
from uffc_fast.inference import windows
from uffc_fast.models.generator import Generator
from uffc_fast.models.padding import mirrored
from uffc_fast.settings import updated
from uffc_fast.training import config as configs
from uffc_fast.training import networks
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.inpainting import Inpainting, Networks
from uffc_fast.training.stepper import Stepper

_MOST_REGIONS = 32


@dataclass(frozen=True)
class Recipe:
    """Chosen with bench/single_photo.py."""

    steps: int = 300
    batch: int = 2
    lr: float = 4e-3
    crop: int = 128
    thickest: int = 80  # a thicker hole is reduced, with its surroundings, until it is not
    surround: int = 64  # how far beyond a window the crops come from
    grain: float = 20.0
    check_every: int = 30
    patience: int = 4  # checks


@dataclass
class _Region:
    image: Tensor  # [3, H, W]
    known: Tensor  # [1, H, W], boolean
    shape: Tensor  # [h, w]: the window's own hole, cut to its bounds
    held_out: Tensor | None = None


def _regions(
    planes: np.ndarray, hole: np.ndarray, reach: windows.Reach, recipe: Recipe
) -> list[_Region]:
    every = list(windows.windows(hole, reach))
    regions = []
    for window in every[:: -(-len(every) // _MOST_REGIONS)]:
        more = recipe.surround * window.shrink
        box = tuple(slice(max(0, span.start - more), span.stop + more) for span in window.box)
        image, unknown = windows.reduced(planes[box], hole[box], window.shrink)
        shape = torch.from_numpy(window.target[:: window.shrink, :: window.shrink].copy())
        regions.append(_Region(mirrored(image[None])[0], mirrored(~unknown[None, None])[0], shape))
    return regions


def _place(
    rng: np.random.Generator, outer: tuple[int, ...], inner: tuple[int, ...]
) -> tuple[Any, ...]:
    starts = (int(rng.integers(max(a - b, 0) + 1)) for a, b in zip(outer[-2:], inner, strict=True))
    return (..., *(slice(start, start + side) for start, side in zip(starts, inner, strict=True)))


def _extra_hole(rng: np.random.Generator, region: _Region, size: tuple[int, int]) -> Tensor:
    """A box about as large as the user's hole, or that hole's own shape."""
    mask = torch.zeros(1, *size, dtype=torch.bool)
    largest = [
        min(max(side, 16), limit * 2 // 3)
        for side, limit in zip(region.shape.shape, size, strict=True)
    ]
    if rng.random() < 0.5:
        shape = region.shape[_place(rng, region.shape.shape, tuple(largest))]
        if shape.any():
            mask[_place(rng, size, shape.shape)] = shape
            return mask
    mask[_place(rng, size, tuple(int(side * rng.uniform(0.5, 1)) for side in largest))] = True
    return mask


def _sample(rng: np.random.Generator, region: _Region, size: tuple[int, int]) -> tuple[Tensor, ...]:
    """The better known of two crops."""
    visible = region.known if region.held_out is None else region.known & ~region.held_out
    crop = max(
        (_place(rng, visible.shape, size) for _ in range(2)), key=lambda c: int(visible[c].sum())
    )
    valid = visible[crop]
    return region.image[crop] * valid, _extra_hole(rng, region, size) | ~valid, valid


def _hold_out(
    rng: np.random.Generator, regions: list[_Region], size: tuple[int, int]
) -> Batch | None:
    """Known patches that training never sees, each with its crop; none if the photo is small."""
    samples = []
    for region in regions[:4]:
        if region.known.sum() < 3 * size[0] * size[1]:
            continue
        region.held_out = torch.zeros_like(region.known)
        for _ in range(max(1, 4 // len(regions))):
            crop, target = (
                _place(rng, region.known.shape, size),
                torch.zeros(1, *size, dtype=torch.bool),
            )
            target[:, size[0] * 3 // 8 : size[0] * 5 // 8, size[1] * 3 // 8 : size[1] * 5 // 8] = (
                True
            )
            region.held_out[crop] |= target
            samples.append((region.image[crop], target | ~region.known[crop], region.known[crop]))
    return Batch(*map(torch.stack, zip(*samples, strict=True))) if samples else None


def _config(recipe: Recipe, start: Generator | None, precision: str | None) -> TrainConfig:
    base = configs.preset("tiny")
    config = updated(
        base,
        {
            "size": recipe.crop,
            "steps": recipe.steps,
            "decay_steps": recipe.steps,
            "warmup": min(30, recipe.steps // 4),
            "lr": recipe.lr,
            "average": 0.95,
            "precision": precision or "auto",
            "model.size": recipe.crop,
            "loss.grain": recipe.grain,
        },
    )
    if start is None:
        return config
    # A wider network takes a lower rate, and a trained one keeps its statistics.
    rate = recipe.lr / 4 * min(1, base.model.width / start.config.width) ** 2
    return replace(config, model=start.config, lr=rate, freeze_norm=True)


@torch.inference_mode(False)
def fit(
    planes: np.ndarray,
    hole: np.ndarray,
    start: Generator | None = None,
    steps: int | None = None,
    precision: str | None = None,
    device_name: str | None = None,
    recipe: Recipe = Recipe(),
) -> tuple[Generator, windows.Reach]:
    """A model for these holes, and the windows that it is to be run on. `start` is not changed."""
    recipe = recipe if steps is None else replace(recipe, steps=steps)
    context = (recipe.crop - recipe.thickest) // 2
    reach = windows.Reach(recipe.crop, context, recipe.thickest, recipe.crop)
    config, device, rng = (
        _config(recipe, start, precision),
        pick_device(device_name),
        np.random.default_rng(0),
    )
    regions = _regions(planes, hole, reach, recipe)
    height, width = (min(recipe.crop, *(r.known.shape[dim] for r in regions)) for dim in (1, 2))
    held_out = _hold_out(rng, regions, (height, width))
    built = networks.build(config) if start is None else Networks(copy.deepcopy(start))
    learner = Inpainting(config, device, built)
    stepper = Stepper(learner, graphs=device.type == "cuda")
    best, stale = float("inf"), 0
    with torch.enable_grad(), progress("learning from the photo", config.steps) as bar:
        for step in range(config.steps):
            chosen = (regions[i] for i in rng.integers(len(regions), size=recipe.batch))
            samples = [_sample(rng, region, (height, width)) for region in chosen]
            terms = stepper(Batch(*map(torch.stack, zip(*samples, strict=True))), step)
            bar.advance()
            if (step + 1) % recipe.check_every == 0:
                learner.check(terms, step)
                if held_out is not None:
                    batch = held_out.to(device)
                    assert batch.valid is not None
                    error = float(
                        (learner.complete(batch) - batch.image).mul(batch.valid).abs().mean()
                    )
                    best, stale = (error, 0) if error < best else (best, stale + 1)
                    if stale >= recipe.patience:
                        break
    return learner.average, reach

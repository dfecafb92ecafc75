"""Learning to fill a photo's holes from the rest of that photo.

The inpainting task runs on crops from round the holes, with random extra holes as its targets.
Pixels under the user's mask are zeroed before anything else sees them, and no loss looks there.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uffc_fast.console import progress
from uffc_fast.data.batches import Batch
from uffc_fast.models.generator import Generator
from uffc_fast.settings import updated
from uffc_fast.training.config import TrainConfig, preset
from uffc_fast.training.tasks import networks
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.training.tasks.networks import Networks
from uffc_fast.training.trainer import Trainer

Size = tuple[int, int]  # height and width
Crop = tuple[EllipsisType, slice, slice]

_SMALLEST_EXTRA_HOLE = 16  # pixels a side
_HELD_OUT_PATCHES = 4


@dataclass(frozen=True)
class Recipe:
    """How a photo is learned. The loss is L1 alone, since one that rewards grain teaches a mesh."""

    steps: int = 300
    batch: int = 2
    lr: float = 4e-3
    crop: int = 128
    thickest: int = 80  # a thicker hole is reduced, with its surroundings, until it is not
    surround: int = 64  # how far beyond a window the crops come from
    check_every: int = 30
    patience: int = 4  # checks


@dataclass
class Region:
    """The surroundings of one hole, at the scale at which the model will fill it."""

    image: Tensor  # [3, H, W]
    known: Tensor  # [1, H, W], boolean
    hole: Tensor  # [h, w], boolean: the hole itself, cut to its bounds
    held_out: Tensor | None = None  # [1, H, W], boolean: known, but kept for early stopping


class _Sample(NamedTuple):
    """One image of a `Batch`."""

    image: Tensor
    mask: Tensor
    valid: Tensor


def _stacked(samples: Sequence[_Sample]) -> Batch:
    return Batch(
        image=torch.stack([sample.image for sample in samples]),
        mask=torch.stack([sample.mask for sample in samples]),
        valid=torch.stack([sample.valid for sample in samples]),
    )


def _random_crop(rng: np.random.Generator, picture: Tensor, size: Sequence[int]) -> Crop:
    """The index of `size` pixels, somewhere in the last two dimensions of `picture`."""
    height, width = size
    top = int(rng.integers(max(picture.shape[-2] - height, 0) + 1))
    left = int(rng.integers(max(picture.shape[-1] - width, 0) + 1))
    return ..., slice(top, top + height), slice(left, left + width)


def _extra_hole(rng: np.random.Generator, region: Region, size: Size) -> Tensor:
    """A box about as large as the user's hole, or that hole's own shape."""
    mask = torch.zeros(1, *size, dtype=torch.bool)
    largest = [
        min(max(side, _SMALLEST_EXTRA_HOLE), limit * 2 // 3)
        for side, limit in zip(region.hole.shape, size, strict=True)
    ]
    if rng.random() < 0.5:
        piece = region.hole[_random_crop(rng, region.hole, largest)]
        if piece.any():
            mask[_random_crop(rng, mask, piece.shape)] = piece
            return mask
    box = [int(side * rng.uniform(0.5, 1)) for side in largest]
    mask[_random_crop(rng, mask, box)] = True
    return mask


def _sample(rng: np.random.Generator, region: Region, size: Size) -> _Sample:
    """The better known of two crops."""
    visible = region.known if region.held_out is None else region.known & ~region.held_out
    crops = [_random_crop(rng, visible, size) for _ in range(2)]
    crop = max(crops, key=lambda each: int(visible[each].sum()))
    valid = visible[crop]
    mask = _extra_hole(rng, region, size) | ~valid
    return _Sample(image=region.image[crop] * valid, mask=mask, valid=valid)


def _hold_out(rng: np.random.Generator, regions: Sequence[Region], size: Size) -> Batch | None:
    """Known patches that training never sees, each with its crop; none if the photo is small."""
    height, width = size
    patch = torch.zeros(1, height, width, dtype=torch.bool)
    patch[:, height * 3 // 8 : height * 5 // 8, width * 3 // 8 : width * 5 // 8] = True
    samples = []
    for region in regions[:_HELD_OUT_PATCHES]:
        if region.known.sum() < 3 * height * width:
            continue
        region.held_out = torch.zeros_like(region.known)
        for _ in range(max(1, _HELD_OUT_PATCHES // len(regions))):
            crop = _random_crop(rng, region.known, size)
            region.held_out[crop] |= patch
            known = region.known[crop]
            samples.append(_Sample(image=region.image[crop], mask=patch | ~known, valid=known))
    return _stacked(samples) if samples else None


def _mean_error(task: Inpainting, held_out: Batch) -> float:
    batch = held_out.to(task.device)
    assert batch.valid is not None
    difference = task.complete(batch) - batch.image
    return float((difference * batch.valid).abs().mean())


class _Best:
    """The weights of a task's EMA that have done best on the held-out patches."""

    def __init__(self, task: Inpainting, held_out: Batch | None) -> None:
        self._task, self._held_out = task, held_out
        self._error, self._weights = math.inf, dict[str, Tensor]()
        self.checks_since = 0

    def check(self) -> None:
        """Score the EMA as it is now, and keep it if it is the best."""
        if self._held_out is None:
            return
        self.checks_since += 1
        if (error := _mean_error(self._task, self._held_out)) < self._error:
            self._error, self.checks_since = error, 0
            self._weights = copy.deepcopy(self._task.ema.state_dict())

    def model(self) -> Generator:
        """The EMA, with the kept weights put back."""
        if self._weights:
            self._task.ema.load_state_dict(self._weights)
        return self._task.ema


def _config(recipe: Recipe, start: Generator | None, precision: str | None) -> TrainConfig:
    base = preset("tiny")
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
        },
    )
    if start is None:
        return config
    # A wider network takes a lower rate, and a trained one keeps its statistics.
    rate = recipe.lr / 4 * min(1, base.model.width / start.config.width) ** 2
    return replace(config, model=start.config, lr=rate, freeze_norm=True)


def train(
    regions: Sequence[Region],
    recipe: Recipe,
    start: Generator | None,
    precision: str | None,
    device: torch.device,
) -> Generator:
    """Train on `regions` until the held-out patches stop improving, and return the best EMA.

    A photo that is too small to hold any patch out gets the last.

    Args:
        regions: at least one. Their `held_out` is set here.
        recipe: its `steps` are the most that are taken.
        start: a model to adapt a copy of. With None, a `tiny` one starts from scratch.
        precision: by default the fastest on `device`.
        device: where it learns, and where the result is.

    Raises:
        InputError: `recipe` or `precision` is out of range.
        TrainingError: the loss is not finite, or there is no memory for a step.
    """
    config = _config(recipe, start, precision)
    rng = np.random.default_rng(0)
    height = min(recipe.crop, *(region.known.shape[-2] for region in regions))
    width = min(recipe.crop, *(region.known.shape[-1] for region in regions))
    held_out = _hold_out(rng, regions, (height, width))

    built = networks.build(config) if start is None else Networks(copy.deepcopy(start))
    task = Inpainting(config, device, built)
    trainer = Trainer(task, graphs=device.type == "cuda")

    best = _Best(task, held_out)
    if start is not None:
        best.check()
    with torch.enable_grad(), progress("learning from the photo", config.steps) as bar:
        for step in range(config.steps):
            chosen = rng.integers(len(regions), size=recipe.batch)
            batch = _stacked([_sample(rng, regions[i], (height, width)) for i in chosen])
            terms = trainer.step(batch, step)
            bar.advance()
            if (step + 1) % recipe.check_every and step + 1 < config.steps:
                continue
            trainer.optimiser.check_progress(terms, step)
            best.check()
            if best.checks_since >= recipe.patience:
                break
    return best.model()

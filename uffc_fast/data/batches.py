"""Training batches. Each is a function of the seed and the step, so resuming needs no state."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from uffc_fast.data.crops import Augmentation, random_crop
from uffc_fast.data.folder import Files, shuffled
from uffc_fast.data.masks import random_mask
from uffc_fast.data.own_masks import OwnMasks
from uffc_fast.errors import InputError

Item = TypeVar("Item")

SIZE_STEP = 16
_MAX_FAILURES = 1000  # in a row, after which a folder counts as unreadable


class Batch(NamedTuple):
    """Photos and their holes, as bytes on the host or as floats on a device."""

    image: Tensor  # [B, 3, H, W]
    mask: Tensor  # [B, 1, H, W]
    valid: Tensor | None = None  # [B, 1, H, W]: where `image` is known even to the loss

    @classmethod
    def of(cls, images: Sequence[np.ndarray], *masks: Sequence[np.ndarray]) -> "Batch":
        """From uint8 [H, W, 3] `images`, their boolean [H, W] masks, and perhaps `valid`."""
        planes = (torch.from_numpy(np.stack(m))[:, None] for m in masks)
        return cls(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), *planes)

    def to(self, device: torch.device) -> "Batch":
        """As floats in [0, 1]; bytes are what crosses to the device."""
        image, mask, valid = (t if t is None else t.to(device, non_blocking=True) for t in self)
        assert image is not None and mask is not None
        image = image.contiguous()
        return Batch(image / 255 if image.dtype == torch.uint8 else image, mask.float(), valid)

    def pinned(self) -> "Batch":
        """In memory that a card copies from without making the host wait."""
        return Batch._make(t if t is None else t.pin_memory() for t in self)

    def part(self, rows: slice) -> "Batch":
        """A view of the images in `rows`."""
        return Batch._make(t if t is None else t[rows] for t in self)


def dynamic_size(step: int, largest: int, smallest: int | None, cycle: int) -> int:
    """From `largest` down to `smallest` and back in `cycle` steps (Cao et al., ECCV 2022)."""
    if smallest is None:
        return largest
    levels = (largest - smallest) // SIZE_STEP
    place = step % cycle * 2 * levels // cycle
    return largest - SIZE_STEP * min(place, 2 * levels - place)


def _first_readable(
    files: Files, index: int, read: Callable[[Path], Item], faults: dict[str, str], seed: int
) -> Item:
    stand_ins = (shuffled(i, len(files), seed) for i in range(min(len(files), _MAX_FAILURES)))
    for i in itertools.chain([index], stand_ins):
        try:
            return read(files[i])
        except InputError as error:
            if not os.path.isdir(files[i].parent):  # noqa: PTH112 (a lost disk may raise)
                raise InputError(f"the folder {files[i].parent} has vanished") from error
            faults[str(files[i])] = last = str(error)
    raise InputError(f"none of the pictures in {files.root} can be read; for one, {last}")


@dataclass
class PhotoBatches:
    """`batches[step]` is that step's batch and the files that could not be read for it."""

    photos: Files
    masks: OwnMasks | str
    augmentation: Augmentation
    size_at: Callable[[int], int]
    batch: int
    seed: int
    rank: int = 0
    ranks: int = 1

    def _sample(self, position: int, size: int, faults: dict[str, str]) -> tuple[np.ndarray, ...]:
        rng = np.random.default_rng((self.seed, position))
        image = _first_readable(
            self.photos,
            shuffled(position, len(self.photos), self.seed),
            lambda path: random_crop(path, size, rng, self.augmentation),
            faults,
            position,
        )
        if isinstance(self.masks, str):
            return image, random_mask(self.masks, rng, size, size)
        index = int(rng.integers(len(self.masks.files)))
        read = functools.partial(self.masks.read, size=size)
        return image, _first_readable(self.masks.files, index, read, faults, position)

    def __getitem__(self, step: int) -> tuple[Batch | InputError, dict[str, str]]:
        first, size = (step * self.ranks + self.rank) * self.batch, self.size_at(step)
        faults: dict[str, str] = {}
        try:
            samples = [self._sample(first + i, size, faults) for i in range(self.batch)]
        except InputError as error:  # returned, so that the files' faults go with it
            return error, faults
        return Batch.of(*zip(*samples, strict=True)), faults

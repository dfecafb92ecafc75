"""Training batches. Each is a function of the seed and the step, so resuming needs no state."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from uffc_fast.data.crops import Augmentation, random_crop
from uffc_fast.data.folder import Files, shuffled
from uffc_fast.data.masks import random_mask
from uffc_fast.errors import InputError

if TYPE_CHECKING:  # it brings in SciPy, which those who only need a `Batch` can do without
    from uffc_fast.data.own_masks import OwnMasks

Item = TypeVar("Item")

SIZE_STEP = 16
_MAX_FAILURES = 1000  # in a row, after which a folder counts as unreadable


class Batch(NamedTuple):
    """Photos and their holes, as bytes on the host or as floats on a device."""

    image: Tensor  # [B, 3, H, W]
    mask: Tensor  # [B, 1, H, W]
    valid: Tensor | None = None  # [B, 1, H, W]: where `image` is known even to the loss

    @classmethod
    def of(cls, images: Sequence[np.ndarray], masks: Sequence[np.ndarray]) -> "Batch":
        """From uint8 [H, W, 3] `images`, and their boolean [H, W] `masks`."""
        image = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
        mask = torch.from_numpy(np.stack(masks))[:, None]
        return cls(image, mask)

    def to(self, device: torch.device) -> "Batch":
        """On `device`, with `image` and `mask` as floats in [0, 1]. They cross to it as bytes."""
        image = self.image.to(device, non_blocking=True).contiguous()
        mask = self.mask.to(device, non_blocking=True)
        valid = None if self.valid is None else self.valid.to(device, non_blocking=True)
        if image.dtype == torch.uint8:
            image = image / 255
        return Batch(image, mask.float(), valid)

    def pinned(self) -> "Batch":
        """In memory that a card copies from without making the host wait."""
        return Batch._make(t if t is None else t.pin_memory() for t in self)

    def part(self, rows: slice) -> "Batch":
        """A view of the images in `rows`."""
        return Batch._make(t if t is None else t[rows] for t in self)


def dynamic_size(step: int, largest: int, smallest: int | None, cycle: int) -> int:
    """The side of the crops at `step` (Cao et al., ECCV 2022).

    It goes from `largest` down to `smallest` and back in `cycle` steps, or with None stays put.
    """
    if smallest is None:
        return largest
    levels = (largest - smallest) // SIZE_STEP
    place = step % cycle * 2 * levels // cycle
    return largest - SIZE_STEP * min(place, 2 * levels - place)


def _first_readable(
    files: Files, index: int, read: Callable[[Path], Item], errors: dict[str, str], seed: int
) -> Item:
    substitutes = (shuffled(i, len(files), seed) for i in range(min(len(files), _MAX_FAILURES)))
    for i in itertools.chain([index], substitutes):
        try:
            return read(files[i])
        except InputError as error:
            if not os.path.isdir(files[i].parent):  # noqa: PTH112 (a lost disk may raise)
                raise InputError(f"the folder {files[i].parent} has vanished") from error
            errors[str(files[i])] = last = str(error)
    raise InputError(f"none of the pictures in {files.root} can be read; for one, {last}")


@dataclass
class PhotoBatches:
    """The batches of the process `rank`, out of `ranks`, indexed by step."""

    photos: Files
    masks: "OwnMasks | str"  # the user's files, or a kind of random mask
    augmentation: Augmentation
    size_at: Callable[[int], int]  # from a step to the side of its crops
    batch: int
    seed: int
    rank: int = 0
    ranks: int = 1

    def _sample(
        self, position: int, size: int, errors: dict[str, str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The crop and the mask at `position` in the endless sequence of all processes' samples."""
        rng = np.random.default_rng((self.seed, position))
        image = _first_readable(
            self.photos,
            index=shuffled(position, len(self.photos), self.seed),
            read=lambda path: random_crop(path, size, rng, self.augmentation),
            errors=errors,
            seed=position,
        )
        if isinstance(self.masks, str):
            return image, random_mask(self.masks, rng, size, size)
        mask = _first_readable(
            self.masks.files,
            index=int(rng.integers(len(self.masks.files))),
            read=functools.partial(self.masks.read, size=size),
            errors=errors,
            seed=position,
        )
        return image, mask

    def __getitem__(self, step: int) -> tuple[Batch | InputError, dict[str, str]]:
        """The batch of `step`, and why each file that was passed over could not be read.

        An error that leaves no batch is returned in its place, so that those reasons go with it.
        """
        first = (step * self.ranks + self.rank) * self.batch
        size = self.size_at(step)
        errors: dict[str, str] = {}
        try:
            samples = [self._sample(first + i, size, errors) for i in range(self.batch)]
        except InputError as error:
            return error, errors
        images, masks = zip(*samples, strict=True)
        return Batch.of(images, masks), errors

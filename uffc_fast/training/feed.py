"""The photos of a run: the training batches in order, and the fixed validation set."""

import functools
import logging
import os
import signal
from collections.abc import Generator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from uffc_fast.data.batches import Batch, PhotoBatches, dynamic_size
from uffc_fast.data.crops import Augmentation
from uffc_fast.data.folder import Files, find_images, hold_out
from uffc_fast.data.pairing import outside
from uffc_fast.errors import InputError
from uffc_fast.training import distributed
from uffc_fast.training.config import TrainConfig

_log = logging.getLogger("uffc_fast")

_VALIDATION_SEED = 2**32 + 1  # no run's own


def _leave_signals_to_the_trainer(_: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _as_it_is(item: Any) -> Any:
    return item


class Feed:
    def __init__(self, folder: Path, out: Path, config: TrainConfig) -> None:
        self.config = config
        self.unreadable: set[str] = set()
        names = find_images(folder, skip=out)
        if config.mask_folder:
            names = outside(names, folder, Path(config.mask_folder)) or names
        val = Path(config.val) if config.val else folder
        if config.val:
            held = hold_out(find_images(val, skip=out), config.val_images)[1]
            names = outside(names, folder, val) or names
        else:
            rest, held = hold_out(names, min(config.val_images, max(1, len(names) // 10)))
            names = rest or held
        masks: Files | str = config.masks
        if config.mask_folder:
            masks = Files(Path(config.mask_folder), find_images(Path(config.mask_folder)))
        self.photos, self._held = Files(folder, names), Files(val, held)
        size_at = functools.partial(
            dynamic_size, largest=config.size, smallest=config.min_size, cycle=config.size_cycle
        )
        self.batches = PhotoBatches(
            *(self.photos, masks, config.augment, size_at, config.batch, config.seed),
            *(distributed.rank(), distributed.ranks()),
        )
        self._unpack(self.batches[0])  # a folder with nothing readable fails before the run exists

    def _unpack(self, item: tuple[Batch | InputError, dict[str, str]]) -> Batch:
        batch, faults = item
        new = faults.keys() - self.unreadable
        self.unreadable |= new
        if isinstance(batch, InputError):
            raise batch
        for path in sorted(new):
            _log.warning("Skipping: %s", faults[path])
        return batch

    def training(self, start: int, device: torch.device) -> Generator[Batch, None, None]:
        workers = self.config.workers
        if workers is None:  # on the CPU they would only take cores from the model
            sharing = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            workers = 0 if device.type == "cpu" else min(8, ((os.cpu_count() or 1) - 1) // sharing)
        loader: DataLoader[Any] = DataLoader(
            self.batches,  # type: ignore[arg-type]
            batch_size=None,
            sampler=range(start, self.config.steps),
            num_workers=workers,
            collate_fn=_as_it_is,
            pin_memory=device.type == "cuda",
            worker_init_fn=_leave_signals_to_the_trainer,
            generator=torch.Generator(),
        )
        for item in loader:
            yield self._unpack(item)

    def validation(self) -> list[Batch]:
        """One image a batch, cropped as in training but always alike, and not recoloured."""
        plain = Augmentation(self.config.augment.scale, flip=False, colour=0)

        def crops(files: Files, count: int) -> list[Batch]:
            source = PhotoBatches(
                files, self.batches.masks, plain, lambda _: self.config.size, 1, _VALIDATION_SEED
            )
            return [self._unpack(source[i]) for i in range(count)]

        count = max(len(self._held), min(8, self.config.val_images))
        try:
            return crops(self._held, count)
        except InputError as error:
            if self.config.val:
                raise
            _log.warning("Validating on training photos: of those held out, %s", error)
            return crops(self.photos, count)

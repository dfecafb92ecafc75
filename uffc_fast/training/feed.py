"""The photos of a run: the training batches in order, and the fixed validation set."""

import collections
import functools
import itertools
import logging
import os
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from uffc_fast.data.batches import Batch, PhotoBatches, dynamic_size
from uffc_fast.data.crops import Augmentation
from uffc_fast.data.folder import Files, find_images, hold_out
from uffc_fast.data.pairing import outside
from uffc_fast.errors import InputError
from uffc_fast.training import distributed
from uffc_fast.training.config import TrainConfig

_log = logging.getLogger("uffc_fast")

_VALIDATION_SEED = 2**32 + 1  # no run's own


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
        """The batches from step `start` on.

        Threads read ahead, since the decoders release the interpreter's lock. Processes would need
        shared memory, which containers ration, and a guarded main module where they are spawned.
        """
        workers, steps = self.config.workers, range(start, self.config.steps)
        if workers is None:  # on the CPU they would only take cores from the model
            sharing = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            workers = 0 if device.type == "cpu" else min(8, ((os.cpu_count() or 1) - 1) // sharing)
        if not workers:
            yield from (self._unpack(self.batches[step]) for step in steps)
            return
        pool = ThreadPoolExecutor(workers, "loader")
        try:
            coming = (pool.submit(self.batches.__getitem__, step) for step in steps)
            queue = collections.deque(itertools.islice(coming, workers))
            while queue:
                queue.extend(itertools.islice(coming, 1))
                batch = self._unpack(queue.popleft().result())
                yield batch.pinned() if device.type == "cuda" else batch
        finally:
            pool.shutdown(cancel_futures=True)

    def validation(self) -> Callable[[], Iterator[Batch]]:
        """A function that reads the validation set anew, so that it takes no memory in between.

        It has one image a batch, cropped as in training but always alike, and not recoloured.
        """
        plain = Augmentation(self.config.augment.scale, flip=False, colour=0)
        count = max(len(self._held), min(8, self.config.val_images))

        def crops(files: Files) -> Iterator[Batch]:
            source = PhotoBatches(
                files, self.batches.masks, plain, lambda _: self.config.size, 1, _VALIDATION_SEED
            )
            return (self._unpack(source[i]) for i in range(count))

        try:
            next(crops(self._held))
        except InputError as error:
            if self.config.val:
                raise
            _log.warning("Validating on training photos: of those held out, %s", error)
            return functools.partial(crops, self.photos)
        return functools.partial(crops, self._held)

"""The photos of a run: the training batches in order, and the fixed validation set."""

import collections
import functools
import itertools
import logging
import os
import zlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from uffc_fast.data.batches import Batch, PhotoBatches, dynamic_size
from uffc_fast.data.crops import Augmentation
from uffc_fast.data.folder import Files
from uffc_fast.data.own_masks import OwnMasks
from uffc_fast.data.pairing import outside
from uffc_fast.data.photos import enlargement, find_photos
from uffc_fast.data.split import Photos, split
from uffc_fast.errors import InputError
from uffc_fast.training import distributed
from uffc_fast.training.checkpoint import PREVIEWS
from uffc_fast.training.config import TrainConfig

_log = logging.getLogger("uffc_fast")

_VALIDATION_SEED = 2**32 + 1  # no run's own
_READ_AHEAD_BYTES = 1 << 30
_LARGEST_PROBE = 256  # pixels a side


def _photos(folder: Path, out: Path, config: TrainConfig) -> Photos:
    names = find_photos(folder, skip=out / PREVIEWS)
    if config.mask_folder:
        names = outside(names, folder, Path(config.mask_folder))
    if not names:
        raise InputError(f"no photos in {folder}, apart from the masks in {config.mask_folder}")
    return Photos(folder, names)


def _masks(config: TrainConfig) -> OwnMasks | str:
    if not config.mask_folder:
        return config.masks
    return OwnMasks.find(Path(config.mask_folder), config.invert_masks, config.large_holes)


class Feed:
    """A run's photos and masks. Making one only lists them, and takes little memory.

    Args:
        folder: the photos. Some are held out, unless `config.val` names others.
        out: the run's folder, whose previews are not taken for photos.
        config: the run's settings.

    Attributes:
        photos, held_out: the files to train on, and to validate on.
        unreadable: the files that have had to be skipped.

    Raises:
        InputError: there are no photos or masks that can be read.
    """

    def __init__(self, folder: Path, out: Path, config: TrainConfig) -> None:
        self.config = config
        self.unreadable: set[str] = set()
        val = _photos(Path(config.val), out, config) if config.val else None
        training, held = split(_photos(folder, out, config), val, config.val_images)
        self.photos = Files(training.root, training.names)
        self.held_out = Files(held.root, held.names)
        size_at = functools.partial(
            dynamic_size, largest=config.size, smallest=config.min_size, cycle=config.size_cycle
        )
        self.batches = PhotoBatches(
            photos=self.photos,
            masks=_masks(config),
            augmentation=config.augment,
            size_at=size_at,
            batch=config.batch,
            seed=config.seed,
            rank=distributed.rank(),
            ranks=distributed.ranks(),
        )
        # One small crop, since nobody has yet said that a whole batch fits in memory.
        probe = replace(self.batches, size_at=lambda _: min(config.size, _LARGEST_PROBE), batch=1)
        self._unpack(probe[0])
        if distributed.rank() == 0 and (
            note := enlargement(training.root, training.names, config.size)
        ):
            _log.warning("%s", note)

    def held_out_fingerprint(self) -> int:
        """Of the validation photos' bytes and the mask files' names, wherever the folders are."""
        masks = self.batches.masks
        total = 0 if isinstance(masks, str) else masks.files.fingerprint
        for index in range(len(self.held_out)):
            try:
                with self.held_out[index].open("rb") as file:
                    total = zlib.crc32(file.read(1 << 20), total)
            except OSError:
                continue  # it is named when it is first cropped
        return total

    def _unpack(self, item: tuple[Batch | InputError, dict[str, str]]) -> Batch:
        batch, errors = item
        if isinstance(batch, InputError):
            raise batch
        for path in sorted(errors.keys() - self.unreadable):
            _log.warning("Skipping: %s", errors[path])
        self.unreadable.update(errors)
        return batch

    def _workers(self, device: torch.device) -> int:
        config = self.config
        if config.workers is not None:
            return config.workers
        if device.type == "cpu":  # they would only take cores from the model
            return 0
        sharing = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        cores = ((os.cpu_count() or 1) - 1) // sharing
        batch_bytes = 4 * config.batch * config.size**2
        return min(8, cores, max(1, _READ_AHEAD_BYTES // batch_bytes))

    def training(self, start: int, device: torch.device) -> Generator[Batch, None, None]:
        """The batches from step `start` on, in memory that `device` copies from without a wait.

        Threads read ahead, since the decoders release the interpreter's lock. Processes would need
        shared memory, which containers ration, and a guarded main module where they are spawned.

        Raises:
            InputError: a folder has vanished, or none of its files can be read.
        """
        workers = self._workers(device)
        steps = range(start, self.config.steps)
        if not workers:
            yield from (self._unpack(self.batches[step]) for step in steps)
            return
        pool = ThreadPoolExecutor(workers, thread_name_prefix="loader")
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

        Raises:
            InputError: none of the photos in `config.val` can be read.
        """
        plain = Augmentation(self.config.augment.scale, flip=False, colour=0)
        count = max(len(self.held_out), min(8, self.config.val_images))

        def crops(files: Files) -> Iterator[Batch]:
            source = PhotoBatches(
                photos=files,
                masks=self.batches.masks,
                augmentation=plain,
                size_at=lambda _: self.config.size,
                batch=1,
                seed=_VALIDATION_SEED,
            )
            return (self._unpack(source[i]) for i in range(count))

        try:
            next(crops(self.held_out))
        except InputError as error:
            if self.config.val:
                raise
            self.unreadable.update(str(self.held_out[i]) for i in range(len(self.held_out)))
            _log.warning("Validating on training photos: of those held out, %s", error)
            return functools.partial(crops, self.photos)
        return functools.partial(crops, self.held_out)

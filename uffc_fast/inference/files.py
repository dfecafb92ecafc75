"""Inpainting files and folders: which result goes where, with reading and writing overlapped."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, cast

import torch

from uffc_fast.console import progress
from uffc_fast.data import pairing
from uffc_fast.data.folder import find_images
from uffc_fast.data.pictures import writing
from uffc_fast.data.pictures.holes import read_hole
from uffc_fast.data.pictures.reading import is_cmyk, read_photo
from uffc_fast.errors import InputError, UffcError
from uffc_fast.inference.by_model import BATCH_PIXELS
from uffc_fast.inference.inpainter import Inpainter, Settled
from uffc_fast.inference.marks import Rectangle, boxed, without_mask
from uffc_fast.outputs import Outputs, identity

_log = logging.getLogger("uffc_fast")

_MOST_TOGETHER = 16  # photos
_FAILURES = (UffcError, OSError, MemoryError, torch.OutOfMemoryError)


class Job(NamedTuple):
    """One result: its photo, what marks the hole, and where it goes."""

    photo: Path
    mask: Path | None  # with neither this nor `boxes`, the hole is the photo's erased part
    out: Path
    boxes: Sequence[Rectangle] = ()
    lacks_its_mask: bool = False


_Done = Callable[[Job, BaseException | None], None]


def _with_suffix(stem: Path, suffix: str, photo: Path) -> Path:
    return Path(f"{stem}{suffix or writing.lossless_suffix(is_cmyk(photo))}")


def _folder_jobs(photos: Path, masks: Path | None, out: Path, suffix: str) -> list[Job]:
    """A result is named after its photo, or after its mask if the photo has several."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; for a folder of photos --out names a folder")
    if identity(out) in (identity(photos), identity(masks or photos)):
        raise InputError(f"{out} holds the inputs; choose another folder for the results")
    paired: dict[str, list[Path]]
    if masks is None:
        paired = {name: [] for name in find_images(photos, out)}
    else:
        paired = pairing.pair(photos, masks, out)
    pairs = [
        (name, mask, Path(name).with_name(mask.name) if mask and len(found) > 1 else Path(name))
        for name, found in paired.items()
        for mask in cast(list[Path | None], found) or [None]
    ]
    if not pairs:
        raise InputError(f"{photos} holds only masks")
    stems = pairing.distinct_stems([label.as_posix() for *_, label in pairs])
    return [
        Job(
            photos / name,
            mask,
            _with_suffix(out / stem, suffix, photos / name),
            lacks_its_mask=masks is not None and mask is None,
        )
        for (name, mask, _), stem in zip(pairs, stems, strict=True)
    ]


def _name_left_out(jobs: list[Job], photos: Path, masks: Path | None, out: Path) -> None:
    used = {path for job in jobs for path in (job.photo, job.mask) if path}
    folders = [photos, masks] if masks and masks.is_dir() else [photos]
    for path, reason in pairing.left_out(folders, used, out):
        _log.warning("Left out: %s: %s.", path, reason)


def plan(
    photos: Path,
    masks: Path | None,
    out: Path | None,
    kind: str | None = None,
    overwrite: bool = False,
    boxes: Sequence[Rectangle] = (),
) -> list[Job]:
    """Which photo takes which mask, and where its result goes. It logs the files left out.

    `photos` and `masks` are each a file or a folder. `out` is a file or a folder, by default beside
    `photos`. `kind` is the suffix for results that `out` does not name, and `overwrite` lets those
    replace earlier ones. `boxes` are filled in every photo, as well as any mask; with neither, a
    photo's erased part is.

    Raises `InputError` if an input is missing, or if any result may not be written.
    """
    for path in (photos, masks):
        if path is not None and not path.exists():
            raise InputError(f"{path}: no such file or folder")
    suffix = "" if kind is None else f".{kind.lstrip('.').lower()}"
    if suffix:
        writing.format_for(Path(f"result{suffix}"))

    if photos.is_dir():
        out = out or Path(f"{photos.resolve()}_inpainted")
        jobs = _folder_jobs(photos, masks, out, suffix)
        outputs = Outputs([photos, masks, *(job.photo for job in jobs)], overwrite)
        for job in jobs:
            if not job.lacks_its_mask:
                outputs.derived(job.out)
        _name_left_out(jobs, photos, masks, out)
        return [job._replace(boxes=boxes) for job in jobs]

    if masks and masks.is_dir():
        raise InputError(f"{masks} is a folder; one photo takes one mask file")
    outputs = Outputs([photos, masks], overwrite)
    if out is None or out.is_dir() or (suffix and not out.suffix):
        out = _with_suffix((out or photos.parent) / f"{photos.stem}_inpainted", suffix, photos)
        outputs.derived(out)
    elif suffix:
        raise InputError(f"--format has no effect when --out names a file, as {out} does")
    else:
        writing.format_for(out)
        outputs.named(out)
    return [Job(photos, masks, out, boxes)]


def _read(inpainter: Inpainter, job: Job) -> Settled:
    """The photo and its hole, once all is known to be in order for the result."""
    if job.lacks_its_mask:
        raise InputError(
            f"no mask is named {job.photo.stem}, {job.photo.stem}_mask or {job.photo.stem}_mask001"
        )
    photo = read_photo(job.photo)
    if job.mask is None:
        drawn = without_mask(photo, job.boxes, inpainter.invert)
    else:
        drawn = read_hole(job.mask, photo, invert=inpainter.invert) | boxed(photo, job.boxes)
    hole = inpainter.settle(photo, drawn)
    writing.check_before_filling(job.out, photo, hole)
    return Settled(photo, hole, job.mask)


def inpaint_file(inpainter: Inpainter, job: Job) -> None:
    """Do one job. Raises `InputError` if its photo or mask cannot be used."""
    photo, hole, what = _read(inpainter, job)
    inpainter.fill_settled(photo, hole, what)
    writing.write_photo(photo, hole, job.out)


class _Conveyor:
    """Reads ahead of the filling and writes behind it. Each job ends in one call of `done`."""

    def __init__(self, inpainter: Inpainter, pool: ThreadPoolExecutor, done: _Done) -> None:
        self._inpainter, self._pool, self._done = inpainter, pool, done
        self._writing: list[tuple[Job, Future[None]]] = []

    def _groups(self, jobs: list[Job]) -> Iterator[list[tuple[Job, Settled]]]:
        """The photos that can be read: each alone, or as many small ones as make a batch."""
        most = _MOST_TOGETHER if self._inpainter.takes_batches else 1
        group: list[tuple[Job, Settled]] = []
        reading = self._pool.submit(_read, self._inpainter, jobs[0])
        for index, job in enumerate(jobs, 1):
            current = reading
            if index < len(jobs):
                reading = self._pool.submit(_read, self._inpainter, jobs[index])
            try:
                group.append((job, current.result()))
            except _FAILURES as error:
                self._done(job, error)
            is_full = len(group) == most or sum(s.hole.size for _, s in group) >= BATCH_PIXELS
            if group and (is_full or index == len(jobs)):
                yield group
                group = []

    def _finish_writing(self) -> None:
        for job, future in self._writing:
            self._done(job, future.exception())
        self._writing = []

    def run(self, jobs: list[Job]) -> None:
        """Do all of `jobs`."""
        for group in self._groups(jobs):
            try:
                self._inpainter.fill_together(settled for _, settled in group)
            except _FAILURES as error:
                if len(group) == 1:
                    self._done(group[0][0], error)
                    continue
                for job, _ in group:  # afresh and alone, so that one photo fails no other
                    self.run([job])
                continue
            self._finish_writing()
            self._writing = [
                (job, self._pool.submit(writing.write_photo, photo, hole, job.out))
                for job, (photo, hole, _) in group
            ]
        self._finish_writing()


def inpaint_files(inpainter: Inpainter, jobs: list[Job]) -> int:
    """Do all of `jobs`, and return how many failed. Each failure is logged.

    Reading and writing overlap the filling. At most three photos, or three batches of small ones,
    are in memory at once.
    """
    failures = []
    with ThreadPoolExecutor(2) as pool, progress("inpainting", len(jobs)) as bar:

        def done(job: Job, error: BaseException | None) -> None:
            bar.advance()
            if error is not None:
                failures.append(job)
                _log.error("Failed: %s: %s", job.photo, error)

        _Conveyor(inpainter, pool, done).run(jobs)
    return len(failures)

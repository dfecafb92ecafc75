"""Inpainting files and folders: which result goes where, with reading and writing overlapped."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch

from uffc_fast.console import progress
from uffc_fast.data import pairing
from uffc_fast.data.pictures import writing
from uffc_fast.data.pictures.holes import read_hole
from uffc_fast.data.pictures.photo import Photo
from uffc_fast.data.pictures.reading import is_cmyk, read_photo
from uffc_fast.errors import InputError, UffcError
from uffc_fast.inference.inpainter import Inpainter
from uffc_fast.outputs import Outputs, identity

_log = logging.getLogger("uffc_fast")


class Job(NamedTuple):
    """One result: its photo, its mask (None if none was found) and where it goes."""

    photo: Path
    mask: Path | None
    out: Path


def _with_suffix(stem: Path, suffix: str, photo: Path) -> Path:
    return Path(f"{stem}{suffix or writing.lossless_suffix(is_cmyk(photo))}")


def _folder_jobs(photos: Path, masks: Path, out: Path, suffix: str) -> list[Job]:
    """A result is named after its photo, or after its mask if the photo has several."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; for a folder of photos --out names a folder")
    if identity(out) in (identity(photos), identity(masks)):
        raise InputError(f"{out} holds the inputs; choose another folder for the results")
    pairs = [
        (name, mask, Path(name).with_name(mask.name) if mask and len(found) > 1 else Path(name))
        for name, found in pairing.pair(photos, masks, out).items()
        for mask in cast(list[Path | None], found) or [None]
    ]
    if not pairs:
        raise InputError(f"{photos} holds only masks")
    stems = pairing.distinct_stems([label.as_posix() for *_, label in pairs])
    return [
        Job(photos / name, mask, _with_suffix(out / stem, suffix, photos / name))
        for (name, mask, _), stem in zip(pairs, stems, strict=True)
    ]


def _name_left_out(jobs: list[Job], photos: Path, masks: Path, out: Path) -> None:
    used = {path for job in jobs for path in (job.photo, job.mask) if path}
    folders = [photos, masks] if masks.is_dir() else [photos]
    for path, reason in pairing.left_out(folders, used, out):
        _log.warning("Left out: %s: %s.", path, reason)


def plan(
    photos: Path, masks: Path, out: Path | None, kind: str | None = None, overwrite: bool = False
) -> list[Job]:
    """Which photo takes which mask, and where its result goes. It logs the files left out.

    `photos` and `masks` are each a file or a folder. `out` is a file or a folder, by default beside
    `photos`. `kind` is the suffix for results that `out` does not name, and `overwrite` lets those
    replace earlier ones.

    Raises `InputError` if an input is missing, or if any result may not be written.
    """
    for path in (photos, masks):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
    suffix = "" if kind is None else f".{kind.lstrip('.').lower()}"
    if suffix:
        writing.format_for(Path(f"result{suffix}"))

    if photos.is_dir():
        out = out or Path(f"{photos.resolve()}_inpainted")
        jobs = _folder_jobs(photos, masks, out, suffix)
        outputs = Outputs([photos, masks, *(job.photo for job in jobs)], overwrite)
        for job in jobs:
            if job.mask:
                outputs.derived(job.out)
        _name_left_out(jobs, photos, masks, out)
        return jobs

    if masks.is_dir():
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
    return [Job(photos, masks, out)]


def _read(inpainter: Inpainter, job: Job) -> tuple[Photo, np.ndarray]:
    """The photo and its hole, once all is known to be in order for the result."""
    if job.mask is None:
        raise InputError(
            f"no mask is named {job.photo.stem}, {job.photo.stem}_mask or {job.photo.stem}_mask001"
        )
    photo = read_photo(job.photo)
    hole = inpainter.settle(photo, read_hole(job.mask, photo, invert=inpainter.invert))
    writing.check_before_filling(job.out, photo, hole)
    return photo, hole


def inpaint_file(inpainter: Inpainter, job: Job) -> None:
    """Do one job. Raises `InputError` if its photo or mask cannot be used."""
    photo, hole = _read(inpainter, job)
    inpainter.fill_settled(photo, hole, job.mask)
    writing.write_photo(photo, hole, job.out)


def inpaint_files(inpainter: Inpainter, jobs: list[Job]) -> int:
    """Do all of `jobs`, and return how many failed. Each failure is logged.

    Reading and writing overlap the filling. At most three photos are in memory at once.
    """
    failures = []

    def failed(job: Job, error: BaseException | None) -> None:
        if error is not None:
            failures.append(job)
            _log.error("Failed: %s: %s", job.photo, error)

    with ThreadPoolExecutor(2) as pool, progress("inpainting", len(jobs)) as bar:
        reading = pool.submit(_read, inpainter, jobs[0])
        written: tuple[Job, Future[None]] | None = None
        for index, job in enumerate(jobs, 1):
            current = reading
            if index < len(jobs):
                reading = pool.submit(_read, inpainter, jobs[index])
            try:
                photo, hole = current.result()
                inpainter.fill_settled(photo, hole, job.mask)
            except (UffcError, OSError, MemoryError, torch.OutOfMemoryError) as error:
                failed(job, error)
            else:
                if written:
                    failed(written[0], written[1].exception())
                written = job, pool.submit(writing.write_photo, photo, hole, job.out)
            bar.advance()
        if written:
            failed(written[0], written[1].exception())
    return len(failures)

"""Inpainting files and folders: which result goes where, with reading and writing overlapped."""

import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch

from uffc_fast.console import progress
from uffc_fast.data import pairing
from uffc_fast.data.pictures import writing
from uffc_fast.data.pictures.holes import read_hole
from uffc_fast.data.pictures.photo import Photo, read_photo
from uffc_fast.errors import InputError, UffcError
from uffc_fast.inference.inpainter import Inpainter

_log = logging.getLogger("uffc_fast")


class Job(NamedTuple):
    photo: Path
    mask: Path | None
    out: Path
    named: bool  # whether `out` has its suffix; if not, it gets a lossless one


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _folder_jobs(photos: Path, masks: Path, out: Path, suffix: str) -> list[Job]:
    """A result is named after its photo, or after its mask if the photo has several."""
    pairs = [
        (name, mask, Path(name).with_name(mask.name) if mask and len(found) > 1 else Path(name))
        for name, found in pairing.pair(photos, masks, out).items()
        for mask in cast(list[Path | None], found) or [None]
    ]
    stems = pairing.distinct_stems([label.as_posix() for *_, label in pairs])
    return [
        Job(photos / name, mask, out / (stem + suffix), bool(suffix))
        for (name, mask, _), stem in zip(pairs, stems, strict=True)
    ]


def plan(photos: Path, masks: Path, out: Path | None, kind: str | None = None) -> list[Job]:
    """`kind` is the suffix for results that `out` does not name."""
    for path in (photos, masks):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
    suffix = f".{kind.lstrip('.').lower()}" if kind else ""
    if suffix:
        writing.format_for(Path(f"result{suffix}"))
    if photos.is_dir():
        out = out or Path(f"{photos.resolve()}_inpainted")
        if out.exists() and not out.is_dir():
            raise InputError(f"{out} is a file; for a folder of photos --out names a folder")
        if _identity(out) in (_identity(photos), _identity(masks)):
            raise InputError(f"{out} holds the inputs; choose another folder for the results")
        if not (jobs := _folder_jobs(photos, masks, out, suffix)):
            raise InputError(f"{photos} holds only masks")
        return jobs
    if masks.is_dir():
        raise InputError(f"{masks} is a folder; one photo takes one mask file")
    if out is None or out.is_dir():
        return [
            Job(
                photos,
                masks,
                (out or photos.parent) / f"{photos.stem}_inpainted{suffix}",
                bool(suffix),
            )
        ]
    writing.format_for(out)
    return [Job(photos, masks, out, True)]


def _read(job: Job, inputs: set[tuple[int, int] | None]) -> tuple[Photo, np.ndarray, Path]:
    if job.mask is None:
        raise InputError(
            f"no mask is named {job.photo.stem}, {job.photo.stem}_mask or {job.photo.stem}_mask001"
        )
    photo = read_photo(job.photo)
    out = job.out if job.named else Path(f"{job.out}{writing.lossless_suffix(photo)}")
    if _identity(out) in inputs:
        raise InputError(f"{out} is one of the inputs, which are never overwritten")
    writing.format_for(out, photo)
    folder = next(parent for parent in out.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {out}: {folder} is not a writable folder")
    return photo, read_hole(job.mask), out


def _inputs(jobs: list[Job]) -> set[tuple[int, int] | None]:
    return {_identity(path) for job in jobs for path in job[:2] if path} - {None}


def inpaint_file(inpainter: Inpainter, job: Job) -> Path:
    photo, mask, out = _read(job, _inputs([job]))
    inpainter.fill(photo, mask, job.mask)
    writing.write_photo(photo, out)
    return out


def inpaint_files(inpainter: Inpainter, jobs: list[Job]) -> int:
    """Returns how many failed; each is logged. At most three photos are in memory at once."""
    inputs, failures = _inputs(jobs), []

    def failed(job: Job, error: BaseException | None) -> None:
        if error is not None:
            failures.append(job)
            _log.error("Failed: %s: %s", job.photo, error)

    with ThreadPoolExecutor(2) as pool, progress("inpainting", len(jobs)) as bar:
        reading = pool.submit(_read, jobs[0], inputs)
        written: tuple[Job, Future[None]] | None = None
        for index, job in enumerate(jobs, 1):
            current = reading
            if index < len(jobs):
                reading = pool.submit(_read, jobs[index], inputs)
            try:
                photo, mask, out = current.result()
                inpainter.fill(photo, mask, job.mask)
            except (UffcError, OSError, MemoryError, torch.OutOfMemoryError) as error:
                failed(job, error)
            else:
                if written:
                    failed(written[0], written[1].exception())
                written = job, pool.submit(writing.write_photo, photo, out)
            bar.advance()
        if written:
            failed(written[0], written[1].exception())
    return len(failures)

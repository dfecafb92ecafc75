"""Scoring models, or another tool's results, on the same photos and masks."""

import collections
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from uffc_fast.console import progress
from uffc_fast.data import pairing
from uffc_fast.data.crops import centre_crop
from uffc_fast.data.folder import find_images, hold_out
from uffc_fast.data.pictures.holes import read_hole
from uffc_fast.data.pictures.photo import Photo
from uffc_fast.data.pictures.sheets import with_hole, write_sheet
from uffc_fast.errors import InputError
from uffc_fast.evaluation import cases
from uffc_fast.evaluation.networks import VGG
from uffc_fast.evaluation.scorer import METRICS, Scorer
from uffc_fast.hardware import announce, pick_device
from uffc_fast.inference.inpainter import Inpainter
from uffc_fast.models.config import MAX_SIDE, MIN_SIDE
from uffc_fast.models.generator import Generator

_log = logging.getLogger("uffc_fast")

OWN = "own masks"
_SHEET_ROWS = 9


class Case(NamedTuple):
    kind: str
    photo: np.ndarray
    hole: np.ndarray
    names: tuple[str, ...]  # under which another tool may have saved its result


Method = Callable[[Case], np.ndarray]
Filler = Callable[[np.ndarray, np.ndarray], np.ndarray]  # uint8 photo and boolean hole -> result


def _size(pixels: np.ndarray) -> str:
    return f"{pixels.shape[1]}x{pixels.shape[0]}"


def _model_method(model: Generator, precision: str | None) -> Method:
    inpainters = {full: Inpainter(model, precision=precision, full=full) for full in (False, True)}

    def run(case: Case) -> np.ndarray:
        result = Photo(case.photo.copy(), "rgb")
        inpainters[case.kind not in (cases.FULL, OWN)].fill(result, case.hole)
        return result.pixels

    return run


def _folder_method(folder: Path) -> Method:
    files = collections.defaultdict(list)
    for name in find_images(folder):
        files[pairing.stem(name)].append(folder / name)

    def read(case: Case) -> np.ndarray:
        found = next((files[name] for name in case.names if name in files), [])
        if len(found) != 1:
            raise InputError(f"{folder} has {len(found)} results named {case.names[0]}, not one")
        result = centre_crop(found[0], None)
        if result.shape != case.photo.shape:
            raise InputError(f"{found[0]} is {_size(result)}, but its photo is {_size(case.photo)}")
        return result

    return read


def _method(
    given: Generator | Path | Filler, device: torch.device, precision: str | None
) -> Method:
    if isinstance(given, Generator):
        return _model_method(given.to(device), precision)
    if isinstance(given, Path):
        return _folder_method(given)
    return lambda case: given(np.where(case.hole[..., None], 0, case.photo), case.hole)


def _cases(
    path: Path, name: str, masks: list[Path] | None, kinds: Sequence[str], size: int, seed: int
) -> Iterator[Case]:
    if masks is None:
        crops = {
            full: centre_crop(path, None if full else size)
            for full in {kind == cases.FULL for kind in kinds}
        }
        for kind in kinds:
            photo = crops[kind == cases.FULL]
            if min(photo.shape[:2]) < MIN_SIDE:
                continue  # too small for LPIPS at its own size
            yield Case(kind, photo, cases.seeded_mask(kind, name, photo.shape, seed), ())
        return
    photo = centre_crop(path, None)
    for mask in masks:
        hole = read_hole(mask)
        if hole.shape != photo.shape[:2]:
            raise InputError(f"{mask} is {_size(hole)}, but {path} is {_size(photo)}")
        if hole.all() or min(hole.shape) < MIN_SIDE:
            raise InputError(f"{mask} covers everything, or is under {MIN_SIDE} px a side")
        own = (name.casefold(), pairing.stem(name), f"{pairing.stem(name)}_inpainted")
        by_mask = pairing.stem(Path(name).with_name(mask.name).as_posix())
        yield Case(OWN, photo, hole, (by_mask,) if len(masks) > 1 else (*own, by_mask))


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(ImageOps.contain(Image.fromarray(pixels), (256, 256)))


@torch.no_grad()
def evaluate(
    folder: str | os.PathLike[str],
    models: Mapping[str, Generator | Path | Filler],
    *,
    kinds: Sequence[str] = cases.TABLES,
    masks: Path | None = None,
    size: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    scores: Sequence[str] = METRICS,
    lpips: str = VGG,
    inception: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    sheet: Path | None = None,
) -> dict[str, Any]:
    """`report["tables"][model][kind][metric]`, and the notes that go with those figures.

    Each of `models` is a generator, a function, or a folder of another tool's results for `masks`.
    """
    folder, where, kinds = Path(folder), pick_device(device), list(dict.fromkeys(kinds))
    cases.check_kinds(kinds)
    if not models:
        raise InputError("nothing to score: give a model or a folder of results")
    if masks is None and any(isinstance(m, Path) for m in models.values()):
        raise InputError("a folder of results needs the masks that it was made with; give --masks")
    size = size or min(
        (m.config.size for m in models.values() if isinstance(m, Generator)), default=256
    )
    if not MIN_SIDE <= size <= MAX_SIDE // 2:
        raise InputError(f"size must be from {MIN_SIDE} to {MAX_SIDE // 2}, not {size}")
    paired = pairing.pair(folder, masks) if masks else dict.fromkeys(find_images(folder))
    if missing := [name for name, found in paired.items() if found == []]:
        raise InputError(f"{masks} has no mask for {missing[0]} ({len(missing)} photos lack one)")
    names = hold_out(list(paired), limit)[1] if limit else list(paired)
    announce(where)
    methods = {name: _method(m, where, precision) for name, m in models.items()}
    scorer, skipped = Scorer(scores, lpips, inception, where), 0
    rows: list[list[np.ndarray]] = []
    with progress("evaluating", len(names)) as bar:
        for index, name in enumerate(names):
            try:
                found = list(_cases(folder / name, name, paired[name], kinds, size, seed))
            except InputError as error:
                _log.warning("Skipping: %s", error)
                found, skipped = [], skipped + 1
            # The sheet's rows are spread over the folder, and take the kinds of mask in turn.
            shown = len(rows) if index * _SHEET_ROWS >= len(rows) * len(names) else None
            for place, case in enumerate(found):
                results = {label: method(case) for label, method in methods.items()}
                scorer.add(case.kind, case.photo, results)
                if sheet and shown is not None and place == shown % len(found):
                    pictures = (with_hole(case.photo, case.hole), *results.values(), case.photo)
                    rows.append([_thumbnail(picture) for picture in pictures])
            bar.advance()
    if not (tables := scorer.tables()):
        raise InputError(f"none of the {len(names)} photos in {folder} could be scored")
    if sheet:
        write_sheet(sheet, ["input", *methods, "photo"], rows)
    return {
        "format_version": 1,
        "size": None if masks else size,
        "seed": seed,
        "skipped": skipped,
        "tables": tables,
        "notes": scorer.notes(),
    }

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
from torch import Tensor

from uffc_fast.console import progress
from uffc_fast.data import pairing
from uffc_fast.data.crops import centre_crop
from uffc_fast.data.folder import find_images, hold_out
from uffc_fast.data.holes import read_hole
from uffc_fast.data.photo import Photo
from uffc_fast.data.sheets import with_hole, write_sheet
from uffc_fast.errors import InputError
from uffc_fast.evaluation import cases, distributions, metrics
from uffc_fast.evaluation.networks import VGG, Inception, Lpips
from uffc_fast.hardware import pick_device
from uffc_fast.inference.inpainter import Inpainter
from uffc_fast.models.config import MAX_SIDE, MIN_SIDE
from uffc_fast.models.generator import Generator
from uffc_fast.settings import suggestion

_log = logging.getLogger("uffc_fast")

METRICS = ("psnr", "ssim", "lpips", "fid")
OWN = "own masks"
_SHEET_ROWS = 9


class Case(NamedTuple):
    kind: str
    photo: np.ndarray
    hole: np.ndarray
    names: tuple[str, ...]  # under which another tool may have saved its result


Method = Callable[[Case], np.ndarray]
Filler = Callable[[np.ndarray, np.ndarray], np.ndarray]  # uint8 photo and boolean hole -> result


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
            sizes = ["x".join(map(str, x.shape[1::-1])) for x in (result, case.photo)]
            raise InputError(f"{found[0]} is {sizes[0]}, but its photo is {sizes[1]}")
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


class _Scores:
    """Running scores of one method on one kind of mask. No picture is kept."""

    def __init__(self) -> None:
        self.values: dict[str, list[float]] = collections.defaultdict(list)
        self.real: list[Tensor] = []
        self.fake: list[Tensor] = []
        self.pairs = 0

    def summary(self, suffix: str) -> dict[str, float | None]:
        row: dict[str, float | None] = {"pairs": self.pairs}
        row |= {name: float(np.mean(values)) for name, values in self.values.items()}
        if self.real:
            real, fake = torch.cat(self.real), torch.cat(self.fake)
            row[f"FID{suffix}"] = distributions.fid(real, fake) if self.pairs > 1 else None
            enough = self.pairs >= distributions.ENOUGH_PAIRS
            row[f"U-IDS{suffix}"] = distributions.u_ids(real, fake) if enough else None
        return row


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
            yield Case(kind, photo, cases.seeded_mask(kind, name, photo.shape, seed), ())
        return
    photo = centre_crop(path, None)
    for mask in masks:
        hole = read_hole(mask)
        if hole.shape != photo.shape[:2]:
            raise InputError(
                f"{mask} is {hole.shape[1]}x{hole.shape[0]}, but {path} is {photo.shape[1]}x{photo.shape[0]}"
            )
        own = (name.casefold(), pairing.stem(name), f"{pairing.stem(name)}_inpainted")
        by_mask = pairing.stem(Path(name).with_name(mask.name).as_posix())
        yield Case(OWN, photo, hole, (by_mask,) if len(masks) > 1 else (*own, by_mask))


def _tensor(pixels: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(pixels.copy()).to(device).permute(2, 0, 1)[None] / 255


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(ImageOps.contain(Image.fromarray(pixels), (256, 256)))


def _notes(tables: Mapping[str, Any], inception: Inception | None) -> list[str]:
    notes = []
    if inception and not inception.standard:
        notes.append(
            "FID and U-IDS are not from the standard FID Inception weights, and cannot be compared with published figures."
        )
    fewest = min(row["pairs"] for table in tables.values() for row in table.values())
    if inception and fewest < distributions.ENOUGH_PAIRS:
        notes.append(
            "With under 2,048 pairs FID is biased upward, and U-IDS, which would be 0 for any model, is withheld."
        )
    return notes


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
    if unknown := [name for name in scores if name not in METRICS]:
        raise InputError(f"unknown metric {unknown[0]!r}; {suggestion(unknown[0], METRICS)}")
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
    methods = {name: _method(m, where, precision) for name, m in models.items()}
    measures: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        name.upper(): getattr(metrics, name) for name in ("psnr", "ssim") if name in scores
    }
    if "lpips" in scores:
        network = Lpips(lpips).to(where)
        measures[network.label] = network
    features = Inception(inception).to(where) if "fid" in scores else None

    totals: dict[str, dict[str, _Scores]] = {
        name: collections.defaultdict(_Scores) for name in methods
    }
    rows: list[list[np.ndarray]] = []
    skipped = 0
    with progress("evaluating", len(names)) as bar:
        for index, name in enumerate(names):
            try:
                found = list(_cases(folder / name, name, paired[name], kinds, size, seed))
            except InputError as error:
                _log.warning("Skipping: %s", error)
                found, skipped = [], skipped + 1
            known: dict[int, Tensor] = {}  # several kinds share a crop
            for place, case in enumerate(found):
                t, results = (
                    _tensor(case.photo, where),
                    {n: method(case) for n, method in methods.items()},
                )
                for label, result in results.items():
                    y, total = _tensor(result, where), totals[label][case.kind]
                    total.pairs += 1
                    for metric, measure in measures.items():
                        total.values[metric].append(float(measure(y, t)))
                    if features is not None:
                        if id(case.photo) not in known:
                            known[id(case.photo)] = features(t).cpu()
                        total.real.append(known[id(case.photo)])
                        total.fake.append(features(y).cpu())
                if sheet and len(rows) < _SHEET_ROWS and place == index % len(found):
                    rows.append(
                        [
                            _thumbnail(p)
                            for p in (
                                with_hole(case.photo, case.hole),
                                *results.values(),
                                case.photo,
                            )
                        ]
                    )
            bar.advance()
    if skipped == len(names):
        raise InputError(f"none of the {skipped} photos in {folder} could be scored")
    if sheet:
        write_sheet(sheet, ["input", *methods, "photo"], rows)
    suffix = features.suffix if features else ""
    tables = {
        name: {kind: s.summary(suffix) for kind, s in table.items()}
        for name, table in totals.items()
    }
    return {
        "format_version": 1,
        "size": None if masks else size,
        "seed": seed,
        "skipped": skipped,
        "tables": tables,
        "notes": _notes(tables, features),
    }

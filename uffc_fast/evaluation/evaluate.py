"""Scoring models, or another tool's results, on the same photos and masks."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from uffc_fast.console import progress
from uffc_fast.data.folder import hold_out
from uffc_fast.data.photos import enlargement
from uffc_fast.data.pictures.sheets import with_hole, write_sheet
from uffc_fast.errors import InputError
from uffc_fast.evaluation import sheet as sheets
from uffc_fast.evaluation.cases import FULL, TABLES, Cases, OwnCases, SeededCases, check_kinds
from uffc_fast.evaluation.methods import Contender, Method, method
from uffc_fast.evaluation.scorer import METRICS, Scorer
from uffc_fast.hardware import announce, pick_device
from uffc_fast.models.config import MAX_SIDE, MIN_SIDE
from uffc_fast.models.generator import Generator
from uffc_fast.outputs import Outputs

Place = str | os.PathLike[str]

_SIZE = 256  # of the crops, where no model has one


def _refuse_idle(reason: str, **options: object) -> None:
    for name, given in options.items():
        if given is not None and given is not False:
            raise InputError(f"{name} has no effect {reason}; leave it out")


def _crop_size(size: int | None, generators: list[Generator]) -> int:
    if size is None:
        size = min((model.config.size for model in generators), default=_SIZE)
    if not MIN_SIDE <= size <= MAX_SIDE // 2:
        raise InputError(f"size must be from {MIN_SIDE} to {MAX_SIDE // 2}, not {size}")
    return size


def _score(
    cases: Cases, methods: Mapping[str, Method], scorer: Scorer, sheet_rows: int
) -> list[list[np.ndarray]]:
    """Give `scorer` every result, one at a time. Returns up to `sheet_rows` rows of thumbnails."""
    rows: list[list[np.ndarray]] = []
    with progress("evaluating", len(cases.names)) as bar:
        for index, name in enumerate(cases.names):
            # The rows are spread over the folder, and take the kinds of mask in turn.
            is_due = len(rows) < sheet_rows and index * sheet_rows >= len(rows) * len(cases.names)
            shown = len(rows) % cases.count(name) if is_due else None
            for place, case in enumerate(cases.of(name)):
                thumbnails = []
                for label, fill in methods.items():
                    result = fill(case)
                    scorer.add(label, case.kind, case.photo, result)
                    if place == shown:
                        thumbnails.append(sheets.thumbnail(result))
                    del result
                if place == shown:
                    holed = sheets.thumbnail(with_hole(case.photo, case.hole))
                    rows.append([holed, *thumbnails, sheets.thumbnail(case.photo)])
                del case
            bar.advance()
    return rows


@torch.no_grad()
def evaluate(
    folder: Place,
    models: Mapping[str, Contender],
    *,
    kinds: Sequence[str] | None = None,
    size: int | None = None,
    seed: int | None = None,
    masks: Place | None = None,
    invert: bool = False,
    large_hole: bool = False,
    limit: int | None = None,
    scores: Sequence[str] | None = None,
    lpips: str | None = None,
    inception: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    sheet: Place | None = None,
) -> dict[str, Any]:
    """Score each of `models` on the photos in `folder`, or on `limit` of them.

    Each is a generator, a function from a photo and its hole to the result, or the `Path` of
    another tool's results for `masks`. Generators run on `device` in `precision`, and are left as
    and where they are.

    Holes are of `kinds`, drawn from `seed` on crops of `size`. Or they are `masks`, a folder or
    one file, for which `invert` and `large_hole` are as for `inpaint`. `scores` names the metrics,
    by default all, and `lpips` and `inception` their weights. `sheet` is where to write a contact
    sheet.

    Returns a report with `report["tables"][model][kind][metric]`, and notes on those figures.
    Raises `InputError` for an option that is wrong or has no effect, a missing mask or result, a
    `sheet` that may not be written, and if nothing can be scored.
    """
    folder, where = Path(folder), pick_device(device)
    generators = [given for given in models.values() if isinstance(given, Generator)]
    results = [given for given in models.values() if isinstance(given, Path)]
    if not models:
        raise InputError("nothing to score: give a model or a folder of results")
    if not generators:
        _refuse_idle("without a model", precision=precision)
    if limit is not None and limit < 1:
        raise InputError(f"limit must be 1 or more, not {limit}")
    if sheet is not None:
        inputs = [folder, *results, *(Path(place) for place in (masks, lpips, inception) if place)]
        sheets.declare_named(Path(sheet), Outputs(inputs))

    cases: Cases
    if masks is None:
        _refuse_idle("without masks", invert=invert, large_hole=large_hole)
        kinds = list(dict.fromkeys(kinds or TABLES))
        check_kinds(kinds)
        if kinds == [FULL]:
            _refuse_idle(f"on {FULL} photos", size=size)
        crop_size = _crop_size(size, generators)
        size = None if kinds == [FULL] else crop_size
        cases = SeededCases(folder, kinds, crop_size, seed or 0)
    else:
        _refuse_idle("with masks of your own", kinds=kinds, size=size, seed=seed)
        cases = OwnCases(folder, Path(masks), results, invert, large_hole)
    if limit:
        cases.names = hold_out(cases.names, limit)[1]

    announce(where)
    methods = {label: method(given, cases, where, precision) for label, given in models.items()}
    scorer = Scorer(scores or METRICS, lpips, inception, where)
    rows = _score(cases, methods, scorer, 0 if sheet is None else sheets.ROWS)
    reasons = list(cases.skipped.values())
    if not (tables := scorer.tables()):
        cause = f"; for one, {reasons[0]}" if reasons else ""
        raise InputError(f"none of the photos in {folder} could be scored{cause}")
    if sheet is not None:
        write_sheet(Path(sheet), ["input", *methods, "photo"], rows)

    notes = scorer.notes()
    if size and (note := enlargement(folder, cases.names, size)):
        notes.append(note)
    if reasons:
        notes.append(f"Files that could not be scored: {len(reasons)}; for one, {reasons[0]}.")
    return {
        "format_version": 1,
        "size": size,
        "seed": seed or 0,
        "skipped": len(reasons),
        "tables": tables,
        "notes": notes,
    }

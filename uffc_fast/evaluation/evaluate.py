"""Scoring models, or another tool's results, on the same photos and masks."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch

from uffc_fast.console import progress
from uffc_fast.data.folder import hold_out
from uffc_fast.data.photos import enlargement
from uffc_fast.data.pictures.sheets import with_hole, write_sheet
from uffc_fast.errors import InputError
from uffc_fast.evaluation import per_photo as csv_file
from uffc_fast.evaluation import sheet as sheets
from uffc_fast.evaluation.cases import FULL, TABLES, Cases, OwnCases, SeededCases, check_kinds
from uffc_fast.evaluation.methods import Method, Scorable, method
from uffc_fast.evaluation.paired import Difference
from uffc_fast.evaluation.scorer import METRICS, Row, Scorer
from uffc_fast.hardware import announce, pick_device
from uffc_fast.models.config import MAX_SIDE, MIN_SIDE
from uffc_fast.models.generator import Generator
from uffc_fast.outputs import Outputs

Place = str | os.PathLike[str]

_SIZE = 256  # of the crops, where no model has one


class Report(TypedDict):
    """What `evaluate` returns, and `uffc evaluate --json` writes."""

    format_version: int
    size: int | None  # of the crops; None if only whole photos were scored
    seed: int
    skipped: int  # files that could not be scored
    tables: dict[str, dict[str, Row]]  # by model, and then by kind of mask
    differences: dict[str, dict[str, dict[str, Difference]]]  # likewise, less the first model
    notes: list[str]


def _refuse_unused(reason: str, **options: object) -> None:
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
                    scored = scorer.add(label, case, result)
                    if place == shown:
                        thumbnails.append(sheets.tile(result, sheets.score_caption(scored.scores)))
                    del result
                if place == shown:
                    mask = f"{case.mask.name if case.mask else case.kind}, {scored.hole:.0%} hole"
                    holed = sheets.tile(with_hole(case.photo, case.hole), mask)
                    rows.append([holed, *thumbnails, sheets.tile(case.photo, name)])
                del case
            bar.advance()
    return rows


@torch.no_grad()
def evaluate(
    folder: Place,
    models: Mapping[str, Scorable],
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
    per_photo: Place | None = None,
) -> Report:
    """Score models, or other tools' results, on the same photos and masks.

    Args:
        folder: the photos.
        models: by the labels of their tables. Each is a generator, which is left as and where it
            is; None, for the fill with no model; a function from a photo and its hole to the
            result; or the `Path` of another tool's results for `masks`.
        kinds: of random mask; by default those of both papers' tables.
        size: of the crops; by default the smallest that any of the generators was trained at.
        seed: of the random masks.
        masks: the user's own, in place of random ones: a folder, or one file for all photos.
        invert: in `masks`, black is the hole.
        large_hole: in `masks`, holes of over 80 % are meant.
        limit: the most photos to score.
        scores: the metrics; by default all.
        lpips: the weights for LPIPS.
        inception: the weights for FID and U-IDS.
        precision: that the generators run in.
        device: that the generators and the metrics run on.
        sheet: where to write a contact sheet.
        per_photo: where to write the scores of each photo and mask, as CSV.

    Returns:
        `report["tables"][model][kind][metric]`; under `"differences"`, each later model's paired
        difference from the first, with its 95 % confidence interval; and notes on those figures.

    Raises:
        InputError: an option is wrong or has no effect, a mask or a result is missing, an output
            may not be written, or nothing can be scored.
    """
    folder = Path(folder)
    where = pick_device(device)
    generators = [given for given in models.values() if isinstance(given, Generator)]
    results = [given for given in models.values() if isinstance(given, Path)]
    if not models:
        raise InputError("nothing to score: give a model or a folder of results")
    if not generators:
        _refuse_unused("without a model", precision=precision)
    if limit is not None and limit < 1:
        raise InputError(f"limit must be 1 or more, not {limit}")
    outputs = Outputs([folder, *results, *(Path(p) for p in (masks, lpips, inception) if p)])
    if sheet is not None:
        sheets.declare_named(Path(sheet), outputs)
    if per_photo is not None:
        outputs.named(Path(per_photo))

    cases: Cases
    if masks is None:
        _refuse_unused("without masks", invert=invert, large_hole=large_hole)
        kinds = list(dict.fromkeys(kinds or TABLES))
        check_kinds(kinds)
        if kinds == [FULL]:
            _refuse_unused(f"on {FULL} photos", size=size)
        crop_size = _crop_size(size, generators)
        size = None if kinds == [FULL] else crop_size
        cases = SeededCases(folder, kinds, crop_size, seed or 0)
    else:
        _refuse_unused("with masks of your own", kinds=kinds, size=size, seed=seed)
        cases = OwnCases(folder, Path(masks), results, invert=invert, large_hole=large_hole)
    if limit:
        _, cases.names = hold_out(cases.names, limit)

    announce(where)
    methods = {label: method(given, cases, where, precision) for label, given in models.items()}
    scorer = Scorer(scores or METRICS, lpips, inception, where)
    rows = _score(cases, methods, scorer, sheet_rows=0 if sheet is None else sheets.ROWS)
    reasons = list(cases.skipped.values())
    if not (tables := scorer.tables()):
        cause = f"; for one, {reasons[0]}" if reasons else ""
        raise InputError(f"none of the photos in {folder} could be scored{cause}")
    if sheet is not None:
        write_sheet(Path(sheet), ["input", *methods, "photo"], rows, sheets.CELL)
    if per_photo is not None:
        csv_file.write(Path(per_photo), scorer.scored)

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
        "differences": scorer.differences(),
        "notes": notes,
    }

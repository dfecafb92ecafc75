"""Every case's scores, as a CSV file."""

import csv
from collections.abc import Sequence
from pathlib import Path

from uffc_fast.console import printable
from uffc_fast.evaluation.scorer import Scored
from uffc_fast.files import atomic_write


def _as_text(name: object) -> str:
    """A spreadsheet would take some names for formulas, but not after an apostrophe."""
    text = printable(name)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write(path: Path, scored: Sequence[Scored]) -> None:
    """Write one line for each of `scored`, of which there is at least one."""
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["photo", "masks", "mask file", "hole", "model", *scored[0].scores])
        for each in scored:
            case = map(_as_text, (each.photo, each.kind, each.mask or ""))
            writer.writerow([*case, each.hole, _as_text(each.method), *each.scores.values()])

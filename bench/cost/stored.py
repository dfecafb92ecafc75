"""The committed counts. Reading them takes no time, where scheduling stock takes minutes."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bench.cost.cards import CARDS, Card, seconds
from bench.cost.cases import LARGE_STEP, PATHS, PICTURE, STEP, STOCK, Case, Count
from bench.cost.launches import Launches
from uffc_fast.ops.backends import KERNEL_BACKENDS

FILE = Path(__file__).parents[1] / "results" / "cost.json"
CASES = (STEP, LARGE_STEP, PICTURE)
CARD, OLDER_CARD, FASTER_CARD = CARDS["3060"], CARDS["T4"], CARDS["H100"]
_GEFORCE = (86, 89, 120)
_HEADER = {
    "command": "python -m bench.cost --save",
    "hardware": "none: counted on a stand-in for each card",
    "columns": ["bytes", "flops", "float32", "launches"],
}


def _encoded(count: Count) -> dict[str, Any]:
    by_part: dict[str, list[list[float]]] = {}
    for row in count.rows:
        numbers = [round(row.bytes), round(row.flops), int(row.float32), row.number]
        by_part.setdefault(row.part, []).append(numbers)
    return count._asdict() | {"case": count.case._asdict(), "rows": by_part}


def _decoded(record: dict[str, Any]) -> Count:
    rows = [
        Launches(size, flops, bool(float32), number, part)
        for part, numbers in record["rows"].items()
        for size, flops, float32, number in numbers
    ]
    return Count(**record)._replace(case=Case(**record["case"]), rows=rows)


def load() -> list[Count]:
    """Every committed count."""
    return [_decoded(record) for record in json.loads(FILE.read_text(encoding="utf-8"))["counts"]]


def save(counts: Iterable[Count]) -> None:
    """These replace their like in the file, and the others stay. Each takes one line."""
    latest = {(c.case, c.card, c.path): c for c in (*(load() if FILE.exists() else ()), *counts)}
    ordered = sorted(
        latest.values(), key=lambda c: (CASES.index(c.case), PATHS.index(c.path), c.card)
    )
    lines = ",\n".join(json.dumps(_encoded(count), separators=(",", ":")) for count in ordered)
    header = json.dumps(_HEADER).removesuffix("}")
    FILE.write_text(f'{header}, "counts": [\n{lines}\n]}}\n', encoding="utf-8")


def counted_as(card: Card, path: str) -> Card:
    """The card whose committed counts serve for `card`.

    The T4 and the H100 get other kernels than a GeForce card does. Stock does the same work on all.
    """
    if path == STOCK:
        return CARD
    if card.half != CARD.half:
        return OLDER_CARD
    return CARD if card.capability in _GEFORCE or path not in KERNEL_BACKENDS else FASTER_CARD


def counts_for(card: Card) -> list[Count]:
    """The committed counts that serve for `card`."""
    return [count for count in load() if count.card == counted_as(card, count.path).name]


def estimates(card: Card) -> dict[str, dict[str, float]]:
    """Estimated seconds for a whole batch on `card`, by the case's title and then by path."""
    found: dict[str, dict[str, float]] = {}
    for count in counts_for(card):
        found.setdefault(count.case.title, {})[count.path] = seconds(count.rows, card)
    return found

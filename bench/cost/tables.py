"""Counts and estimates, as records for JSON and as Markdown tables."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.cost import parts, stored
from bench.cost.cards import CARDS, Card, seconds
from bench.cost.cases import PATHS, STOCK, Count
from bench.cost.launches import Launches

PAGE = Path(__file__).parents[2] / "docs" / "cost.md"
_GENERATED = re.compile(r"(?<=<!-- stored -->\n).*(?=<!-- end of stored -->)", re.DOTALL)
_DETAILED = (STOCK, "triton")  # the paths that the manual shows part by part


class Totals(NamedTuple):
    """For one image, except `launches`, which are the whole batch's."""

    gflop: float
    mb_in_products: float
    mb_in_other_passes: float
    launches: float
    estimated_ms: float


def totals(rows: Sequence[Launches], card: Card, batch: int) -> Totals:
    """The sums of `rows`, which are those of a `batch`, with their estimated time on `card`."""
    return Totals(
        gflop=sum(row.flops for row in rows) / batch / 1e9,
        mb_in_products=sum(row.bytes for row in rows if row.flops) / batch / 1e6,
        mb_in_other_passes=sum(row.bytes for row in rows if not row.flops) / batch / 1e6,
        launches=sum(row.number for row in rows),
        estimated_ms=seconds(rows, card) / batch * 1e3,
    )


def _by_part(count: Count, card: Card) -> dict[str, Totals]:
    groups = {part: [row for row in count.rows if row.part == part] for part in parts.ORDER}
    groups["total"] = count.rows
    return {part: totals(rows, card, count.case.batch) for part, rows in groups.items() if rows}


def record(count: Count, card: Card) -> dict[str, Any]:
    """`count` part by part, as JSON takes it."""
    return {
        "case": count.case.title,
        "path": count.path,
        "card": card._asdict(),
        "versions": count.versions,
        "savings": count.savings,
        "parts": {part: sums._asdict() for part, sums in _by_part(count, card).items()},
    }


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Padded, so that it reads as well in a terminal. All but the first column are numbers."""
    lines = [header, *rows]
    widths = [max(4, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])

    def padded(cells: Sequence[str]) -> list[str]:
        rest = zip(cells[1:], widths[1:], strict=True)
        return [cells[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in rest)]

    return "\n".join(f"| {' | '.join(padded(cells))} |" for cells in lines)


_COLUMNS = ("GFLOP", "MB, products", "MB, other passes", "Launches", "Estimated ms")


def _cells(sums: Totals) -> list[str]:
    return [*(f"{number:,.0f}" for number in sums[:4]), f"{sums.estimated_ms:,.1f}"]


def _parts_table(count: Count, card: Card) -> str:
    rows = [[part, *_cells(sums)] for part, sums in _by_part(count, card).items()]
    return markdown([f"`{count.path}`", *_COLUMNS], rows)


def _paths_table(counts: Sequence[Count], card: Card) -> str:
    sums = {count.path: totals(count.rows, card, count.case.batch) for count in counts}
    header, rows = ["Path", *_COLUMNS], [[f"`{path}`", *_cells(s)] for path, s in sums.items()]
    if STOCK in sums:
        header.append("Estimated speed over stock's")
        for row, own in zip(rows, sums.values(), strict=True):
            row.append(f"{sums[STOCK].estimated_ms / own.estimated_ms:.2f}x")
    return markdown(header, rows)


def report(counts: Sequence[Count], card: Card, detailed: Sequence[str] = PATHS) -> str:
    """Each case: its paths side by side, and then those in `detailed` part by part."""
    blocks = []
    for case in dict.fromkeys(count.case for count in counts):
        own = sorted((c for c in counts if c.case == case), key=lambda c: PATHS.index(c.path))
        blocks += [
            f"### {case.title}",
            f"For one image; launches are a batch's. Times are estimates for the {card.name}.",
            _paths_table(own, card),
            "\n".join(f"- `{c.path}`: {c.savings}" for c in own if c.savings),
            *(_parts_table(count, card) for count in own if count.path in detailed),
        ]
    return "\n\n".join(filter(None, blocks))


def cards_table() -> str:
    """From the committed counts: stock's time on every card, and each back end's speed over it."""
    rows = []
    for case in stored.CASES:
        for card in CARDS.values():
            times = stored.estimates(card)[case.title]
            ratios = [f"{times[STOCK] / times[path]:.2f}x" for path in PATHS[1:]]
            rows.append(
                [f"{case.title}: {card.name}", f"{times[STOCK] / case.batch * 1e3:,.1f}", *ratios]
            )
    return markdown(["Estimated", "Stock, ms an image", *(f"`{p}`" for p in PATHS[1:])], rows)


def stored_report(card: Card) -> str:
    """The table of all cards, and then the committed counts in full for `card`."""
    counts = stored.counts_for(card)
    versions = "; ".join(dict.fromkeys(count.versions for count in counts))
    return f"{cards_table()}\n\n{report(counts, card, _DETAILED)}\n\nCounted with {versions}."


def page() -> str:
    """The manual's page, with its tables made from the committed counts."""
    tables = stored_report(stored.CARD)
    return _GENERATED.sub(lambda _: f"\n{tables}\n\n", PAGE.read_text(encoding="utf-8"))

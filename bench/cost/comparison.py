"""Estimates beside the times that were measured on a card."""

from collections.abc import Iterable

from bench.cost.cards import CARDS, Card
from bench.cost.cases import PICTURE, STEP, STOCK, Case
from bench.cost.stored import estimates
from bench.cost.tables import markdown
from bench.speed.report import Record

# The timed paths that have counts, and the names that they are counted under.
_COUNTED_AS = {
    "stock-default": STOCK,
    "stock-eager": "reference",
    "torch": "torch",
    "triton": "triton",
    "cuda": "cuda",
}


def _card_of(record: Record, capability: int) -> Card:
    """A card of the manual's table by its name; any other by the rates measured in the same run."""
    for card in CARDS.values():
        if f" {card.name} " in record["device"] and " Ti " not in record["device"]:
            return card
    return Card(
        "this card's measured ceilings",
        flops=record["flops_ceiling"],
        bandwidth=record["bytes_ceiling"],
        capability=capability,
    )


def _case_of(record: Record, card: Card) -> Case | None:
    for suite, case in (("step", STEP), ("inference", PICTURE)):
        shape = f"{case.batch}x{case.size}x{case.size}"
        if record["case"] == f"{suite} {case.preset} {shape} {case.precision_on(card)}":
            return case
    return None


def beside_measurements(records: Iterable[Record], capability: int) -> str:
    """A Markdown table of every timed path that has committed counts; empty if there is none."""
    rows, names = [], set()
    for record in records:
        if "flops_ceiling" not in record:  # it was skipped, or it failed
            continue
        card = _card_of(record, capability)
        if (case := _case_of(record, card)) is None:
            continue
        names.add(card.name)
        estimated = estimates(card)[case.title]
        for path, counted_as in _COUNTED_AS.items():
            if measured := record["paths"].get(path, {}).get("median"):
                times = [f"{seconds * 1e3:.1f}" for seconds in (measured, estimated[counted_as])]
                rows.append([f"{record['case']}: {path}", *times])
    if not rows:
        return ""
    return markdown(["Case", "Measured ms", f"Estimated ms, for {', '.join(names)}"], rows)

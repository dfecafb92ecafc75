"""Printing what `uffc evaluate` has found."""

from typing import TYPE_CHECKING

from uffc_fast.cli.options import print_table
from uffc_fast.console import printable

if TYPE_CHECKING:  # `uffc --help` does not wait for torch
    from uffc_fast.evaluation.evaluate import Report
    from uffc_fast.evaluation.paired import Difference


def _cell(metric: str, number: float | None, sign: str = "") -> str:
    if number is None:
        return "-"
    digits = 0 if metric == "pairs" else 2 if metric.startswith(("PSNR", "FID")) else 4
    return f"{number:{sign}.{digits}f}"


def _difference(metric: str, found: "Difference") -> str:
    mean = _cell(metric, found["mean"], sign="+")
    if found["low"] is None or found["high"] is None:
        return mean
    is_clear = found["low"] > 0 or found["high"] < 0
    return f"{mean} +/- {_cell(metric, found['high'] - found['mean'])}{' *' if is_clear else ''}"


def _print_alone(report: "Report", size: str) -> None:
    ((name, table),) = report["tables"].items()
    print(f"\n{printable(name)}{size}")
    metrics = list(next(iter(table.values())))
    rows = [
        [kind, *(_cell(metric, row[metric]) for metric in metrics)] for kind, row in table.items()
    ]
    print_table(("masks", *metrics), rows)


def _print_side_by_side(report: "Report", size: str) -> None:
    """A table for each metric. Models go by numbers there, since their names can be long."""
    tables, differences = report["tables"], report["differences"]
    numbers = {name: f"({number})" for number, name in enumerate(tables, 1)}
    print()
    for name, number in numbers.items():
        print(number, printable(name))

    first = next(iter(tables.values()))
    paired = next(iter(next(iter(differences.values())).values()))
    for metric in (name for name in next(iter(first.values())) if name != "pairs"):
        compared = list(differences) if metric in paired else []
        print(f"\n{metric}{size}")
        header = ["masks", "pairs", *numbers.values(), *(f"{numbers[n]} - (1)" for n in compared)]
        rows = [
            [
                kind,
                _cell("pairs", row["pairs"]),
                *(_cell(metric, table[kind][metric]) for table in tables.values()),
                *(_difference(metric, differences[name][kind][metric]) for name in compared),
            ]
            for kind, row in first.items()
        ]
        print_table(header, rows)
    if paired:
        print(
            "\nDifferences are paired, with 95 % confidence intervals; * marks one that excludes 0."
        )


def print_report(report: "Report") -> None:
    """Print the tables of `report`, and its notes."""
    size = f", {report['size']} px" if report["size"] else ""
    if len(report["tables"]) == 1:
        _print_alone(report, size)
    else:
        _print_side_by_side(report, size)
    print()
    for note in report["notes"]:
        print(printable(note))

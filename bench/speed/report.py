"""Reading a folder's speed.jsonl: the full report, the plot, and one short row for each case."""

import importlib.util
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from bench.speed.case import PUBLISHED, STOCK

Record = dict[str, Any]

_OURS = ("auto", "cuda", "triton", "torch", "loader")  # the first that was run stands for us
_RUNTIMES = ("openvino", "onnxruntime")
_SHOWN_DISAGREEMENTS = 8
_LEGEND = f"`{PUBLISHED}` is the published form on our own `reference`, not the authors' code."


class Row(NamedTuple):
    """A figure is None where its path was not timed; a ratio also where ours was wrong."""

    case: str
    ours_ms: float | None
    stock_ms: float | None  # the fastest stock path
    times_stock: float | None
    times_published: float | None
    note: str


def append(out: Path, record: Record) -> None:
    """Add a case's `record` to the results in the folder `out`."""
    with (out / "speed.jsonl").open("a") as file:
        file.write(json.dumps(record) + "\n")


def read(out: Path) -> list[Record]:
    """Each case's latest record."""
    if not (out / "speed.jsonl").exists():
        return []
    lines = (out / "speed.jsonl").read_text().splitlines()
    return list({record["case"]: record for record in map(json.loads, lines)}.values())


def _wrong(path: Record) -> bool:
    return bool(path.get("error") or path.get("disagreements"))


def failed(record: Record) -> bool:
    """Whether the case, or any of its paths, raised or disagreed."""
    return "error" in record or any(map(_wrong, record["paths"].values()))


def _medians(record: Record) -> dict[str, float]:
    return {name: path["median"] for name, path in record["paths"].items() if "median" in path}


def _ours(record: Record) -> str | None:
    return next((name for name in _OURS if name in record["paths"]), None)


def _best_stock(record: Record) -> str | None:
    medians = _medians(record)
    stock = [name for name in medians if name.startswith(STOCK)]
    return min(stock, key=medians.__getitem__, default=None)


def _remarks(record: Record) -> list[str]:
    remarks = [f"FAILED: {record['error']}"] if "error" in record else []
    if "skipped" in record:
        remarks.append(f"skipped: {record['skipped']}")
    if "batch_reduced_from" in record:
        remarks.append(f"batch reduced from {record['batch_reduced_from']} to fit")
    return remarks


def _row(record: Record) -> Row:
    ms = {name: 1e3 * median for name, median in _medians(record).items()}
    ours, stock = _ours(record), _best_stock(record)

    def times(other: str | None) -> float | None:
        if ours not in ms or other not in ms or _wrong(record["paths"][ours]):
            return None
        return ms[other] / ms[ours]

    notes = [" against ".join(filter(None, (ours, stock))), *_remarks(record)]
    runtime = min(ms.keys() & _RUNTIMES, key=ms.__getitem__, default=None)
    if (ratio := times(runtime)) is not None:
        notes.append(f"{ratio:.2f} times {runtime}")
    if wrong := [name for name, path in record["paths"].items() if _wrong(path)]:
        notes.append(f"FAILED: {', '.join(wrong)}")
    return Row(
        case=record["case"],
        ours_ms=ms.get(ours or ""),
        stock_ms=ms.get(stock or ""),
        times_stock=times(stock),
        times_published=times(PUBLISHED),
        note="; ".join(filter(None, notes)),
    )


def rows(records: Iterable[Record]) -> list[Row]:
    """One short row for each of `records`."""
    return [_row(record) for record in records]


def table(short_rows: Iterable[Row]) -> str:
    """In Markdown, to paste into a report."""

    def figure(value: float | None, digits: int) -> str:
        return "" if value is None else f"{value:.{digits}f}"

    lines = [
        "| Case | Ours, ms | Best stock, ms | Times stock | Times published | Paths |",
        "|---|---|---|---|---|---|",
    ]
    for row in short_rows:
        cells = [row.case, figure(row.ours_ms, 3), figure(row.stock_ms, 3)]
        cells += [figure(row.times_stock, 2), figure(row.times_published, 2), row.note]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", _LEGEND])


def _finding(finding: Record) -> str:
    return (
        f"{finding['tensor']}: error {finding['error']:.1e}, "
        f"stock's {finding['stock_error']:.1e}, limit {finding['limit']:.1e}"
    )


def _facts(record: Record) -> list[str]:
    facts, ours = _remarks(record), record["paths"].get(_ours(record), {})
    for kind, unit in (("flops", "GFLOP/s"), ("bytes", "GB/s")):
        if record.get(kind) and "median" in ours:
            rate = record[kind] / ours["median"]
            share = rate / record[f"{kind}_ceiling"]
            facts.append(f"{rate / 1e9:.0f} {unit}, {share:.0%} of the ceiling")
    if record.get("peak_bytes"):
        facts.append(f"peak {record['peak_bytes'] / 2**20:.0f} MiB")
    if ours.get("watts"):
        facts.append(f"{ours['watts']:.0f} W")
    if count := record.get("tensors_checked"):
        blind = len(record["blind_spots"])
        facts.append(f"{count} tensors checked" + f", {blind} too noisy to judge" * bool(blind))
    if "order" in record:
        facts.append(f"timed {record['order']}")
    return facts


def describe(record: Record) -> str:
    """Every path of one case, and whatever is wrong with it."""
    medians, stock = _medians(record), _best_stock(record)
    lines = [f"{record['case']}: {'; '.join(_facts(record))}"]
    for name, path in record["paths"].items():
        line = f"  {name:34}"
        if name in medians:
            line += f"{path['median'] * 1e3:10.3f} ms  IQR {path['iqr'] / path['median']:4.0%}"
            for other in filter(medians.__contains__, (PUBLISHED, stock or "")):
                line += f"  {medians[other] / path['median']:5.2f}x {other}"
        lines.append(line)
        lines += [f"    warning: {warning}" for warning in path.get("warnings", [])]
        if "error" in path:
            lines.append(f"    FAILED: {path['error']}")
        if wrong := path.get("disagreements"):
            lines.append(f"    DISAGREES with float32 on {len(wrong)} tensors, the worst first:")
            lines += [f"      {_finding(finding)}" for finding in wrong[:_SHOWN_DISAGREEMENTS]]
    return "\n".join(lines)


def plot(records: list[Record], file: Path) -> None:
    """Nothing is drawn without matplotlib."""
    timed = {r["case"]: medians for r in records if (medians := _medians(r))}
    if not timed or importlib.util.find_spec("matplotlib") is None:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.5 + 0.5 * len(timed)), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for medians in timed.values() for name in medians):
        places = [(i, medians) for i, medians in enumerate(timed.values()) if name in medians]
        gains = [next(iter(medians.values())) / medians[name] for _, medians in places]
        axes.scatter(gains, [i for i, _ in places], label=name)
    axes.set_yticks(range(len(timed)), list(timed))
    axes.set(xlabel="times as fast as the case's first path", title=records[0]["device"])
    axes.invert_yaxis()
    figure.legend(loc="outside right upper")
    figure.savefig(file)


def report(out: Path) -> str:
    """Writes speed.png, and returns every case in full."""
    if not (records := read(out)):
        return "nothing was timed"
    plot(records, out / "speed.png")
    heading = [records[0]["device"], records[0]["versions"], _LEGEND]
    return "\n".join([*heading, *map(describe, records)])

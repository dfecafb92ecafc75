"""The table and the plot of a folder's speed.jsonl."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def _lines(record: dict[str, Any]) -> list[str]:
    paths = record["paths"]
    baseline = next(iter(paths.values()))["median"]
    stock = min(
        (p["median"] for name, p in paths.items() if name.startswith("stock")), default=None
    )
    facts = [
        f"{record[f'{kind}_per_second'] / 1e9:.0f} {unit}, "
        f"{record[f'{kind}_per_second'] / record[f'{kind}_ceiling']:.0%} of the ceiling"
        for kind, unit in (("flops", "GFLOP/s"), ("bytes", "GB/s"))
        if record[f"{kind}_per_second"]
    ]
    facts += [f"peak {record['peak_bytes'] / 2**20:.0f} MiB"] if record["peak_bytes"] else []
    facts += [f"{record['watts']:.0f} W"] if record["watts"] else []
    lines = [f"{record['case']}: {'; '.join(facts)}"]
    for name, path in paths.items():
        line = (
            f"  {name:34}{path['median'] * 1e3:10.3f} ms  IQR {path['iqr'] / path['median']:4.0%}"
        )
        line += f"  {baseline / path['median']:5.2f}x the first"
        lines.append(line + (f"  {stock / path['median']:5.2f}x the best stock" if stock else ""))
    return lines


def report(out: Path) -> str:
    """Writes speed.png and returns the table, from each case's latest record."""
    if not (out / "speed.jsonl").exists():
        return "nothing was timed"
    lines = (out / "speed.jsonl").read_text().splitlines()
    records = list({r["case"]: r for r in map(json.loads, lines)}.values())
    figure = Figure(figsize=(10, 1.5 + 0.5 * len(records)), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for r in records for name in r["paths"]):
        rows = [(i, r["paths"]) for i, r in enumerate(records) if name in r["paths"]]
        gains = [next(iter(p.values()))["median"] / p[name]["median"] for _, p in rows]
        axes.scatter(gains, [i for i, _ in rows], label=name)
    axes.set_yticks(range(len(records)), [r["case"] for r in records])
    axes.set(xlabel="times as fast as the case's first path", title=records[0]["device"])
    axes.invert_yaxis()
    figure.legend(loc="outside right upper")
    figure.savefig(out / "speed.png")
    heading = [records[0]["device"], records[0]["versions"]]
    return "\n".join(heading + [line for record in records for line in _lines(record)])

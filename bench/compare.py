"""Train a table of variants on equal budgets, and write their scores, curves and pictures.

    python -m bench.compare TRAIN VAL [--table bench/comparison.yaml] [--scale small] [--out DIR]

Run it again after a stop and it goes on where it was. Several copies may run side by side: each
takes the runs that no other holds.
"""

import argparse
import contextlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from matplotlib.figure import Figure

import uffc_fast as uf
from bench.single_photo import telea
from uffc_fast.data.batches import Batch
from uffc_fast.data.crops import centre_crop
from uffc_fast.data.folder import find_images, hold_out
from uffc_fast.data.pictures.sheets import with_hole, write_sheet
from uffc_fast.evaluation.cases import seeded_mask
from uffc_fast.files import atomic_write
from uffc_fast.models.generator import Generator
from uffc_fast.ops.backends.protocol import CLIP_MARGIN
from uffc_fast.settings import read_yaml
from uffc_fast.training import checkpoint, resolve

Scores = dict[str, float]


def _examples(val: Path, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    names = hold_out(find_images(val), 8)[1]
    return [(centre_crop(val / n, size), seeded_mask("mixed", n, (size, size), 0)) for n in names]


@torch.no_grad()
def clipping(model: Generator, val: Path) -> Scores:
    """The share of the units' outputs that AdaClip cuts, and of those, the share at the corners."""
    counts = torch.zeros(3)

    def note(_: Any, inputs: tuple[torch.Tensor], out: torch.Tensor) -> None:
        low, high = (f(inputs[0], (1, 2, 3), keepdim=True) for f in (torch.amin, torch.amax))
        cut = ((out == low - CLIP_MARGIN) | (out == high + CLIP_MARGIN)).cpu()
        counts.add_(
            torch.tensor([cut.numel(), cut.sum(), cut.roll((1, 1), (2, 3))[..., :3, :3].sum()])
        )

    with contextlib.ExitStack() as hooks:
        for unit in model.modules():
            if isinstance(unit, uf.UnbiasedFourierUnit):
                hooks.enter_context(unit.register_forward_hook(note))
        batch = Batch.of(*zip(*_examples(val, model.config.size), strict=True))
        model(*batch.to(next(model.parameters()).device)[:2])
    return (
        {
            "clipped": float(counts[1] / counts[0]),
            "at corners": float(counts[2] / counts[1].clamp_min(1)),
        }
        if counts[0]
        else {}
    )


def _score(method: Any, val: Path, size: int, scored: dict[str, str]) -> Scores:
    scores: Scores = {}
    for times, limit in scored.items():
        report = uf.evaluate(
            val,
            {"": method},
            kinds=["mixed"],
            size=size * int(times),
            limit=int(limit),
            scores=["psnr", "lpips"],
        )
        scores |= {
            f"{name} {times}x": v
            for name, v in report["tables"][""]["mixed"].items()
            if name != "pairs"
        }
    return scores


def _complete(
    run: Path,
    settings: dict[str, Any] | None,
    size: int,
    args: argparse.Namespace,
    scored: dict[str, str],
) -> None:
    """Train and score one run, unless it is done or another process has it. None is Telea."""
    with contextlib.suppress(Timeout), FileLock(f"{run}.lock", timeout=0):
        if (run / "scores.json").exists():
            return
        if settings is None:
            scores = _score(telea, args.val, size, scored)
        else:
            resume = (run / checkpoint.CHECKPOINT).exists()
            model = uf.train(args.train, run, resume=resume, val=args.val, **settings)
            scores = _score(model, args.val, size, scored) | clipping(model, args.val)
        with atomic_write(run / "scores.json") as temporary:
            temporary.write_text(json.dumps(scores))


def _curve(run: Path) -> np.ndarray:
    """Rows of step, seconds of training and validation PSNR."""
    batch, points, seconds, before = int(read_yaml(run / checkpoint.CONFIG)["batch"]), [], 0.0, 0
    for record in map(json.loads, (run / "log.jsonl").read_text().splitlines()):
        if "images_per_second" in record:
            wall = (record["step"] - before) * batch / record["images_per_second"]
            seconds += wall if torch.cuda.is_available() else record["cpu_seconds"]
            before = record["step"]
        else:
            points.append((record["step"], seconds, record["val_psnr"]))
    return np.array(points)


def _table(runs: dict[str, list[Path]]) -> str:
    found = {
        name: [json.loads((run / "scores.json").read_text()) for run in group]
        for name, group in runs.items()
    }
    columns = list(dict.fromkeys(key for group in found.values() for key in group[0]))

    def cell(group: list[Scores], key: str) -> str:
        values, digits = [s[key] for s in group if key in s], 2 if key.startswith("PSNR") else 4
        spread = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
        return f"{np.mean(values):.{digits}f}{spread}" if values else ""

    rows = [["variant", *columns], ["---"] * (len(columns) + 1)]
    rows += [[name, *(cell(group, key) for key in columns)] for name, group in found.items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _draw(runs: dict[str, list[Path]], val: Path, size: int, out: Path) -> None:
    figure = Figure(figsize=(12, 5), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for index, (name, group) in enumerate(runs.items()):
        steps, seconds, psnr = np.mean([_curve(run) for run in group], axis=0).T
        style = "-" if index < 10 else "--"
        by_step.plot(steps, psnr, style, label=name)
        by_time.plot(seconds, psnr, style)
    by_step.set(xlabel="step", ylabel="validation PSNR, dB")
    by_time.set(xlabel="seconds" if torch.cuda.is_available() else "seconds of CPU time")
    figure.legend(loc="outside right upper")
    figure.savefig(out / "curves.png")
    models = [uf.load(group[0] / checkpoint.MODEL) for group in runs.values()]
    rows = [
        [with_hole(photo, hole), *(uf.inpaint(m, photo, hole, full=True) for m in models), photo]
        for photo, hole in _examples(val, size)
    ]
    write_sheet(out / "sheet.png", ["input", *runs, "photo"], rows, max(size, 128))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--table", type=Path, default=Path(__file__).with_name("comparison.yaml"))
    parser.add_argument("--scale", default="small")
    parser.add_argument("--out", type=Path, default=Path("results/comparison"))
    args = parser.parse_args(argv)
    table = read_yaml(args.table)
    scale, runs = table["scales"][args.scale], {}
    common = resolve.requested(None, None, scale["settings"])
    size = resolve.from_scratch(common).size
    args.out.mkdir(parents=True, exist_ok=True)
    for name, variant in table["variants"].items():
        folder = re.sub(r"\W+", "-", name)
        runs[name] = [args.out / f"{folder}-{seed}" for seed in range(int(variant.get("seeds", 1)))]
        for seed, run in enumerate(runs[name]):
            _complete(
                run,
                common | variant.get("settings", {}) | {"seed": seed},
                size,
                args,
                scale["scored"],
            )
    baseline = args.out / "telea"
    _complete(baseline, None, size, args, scale["scored"])
    everything = runs | {"Telea": [baseline]}
    if all((run / "scores.json").exists() for group in everything.values() for run in group):
        (args.out / "table.md").write_text(text := _table(everything), encoding="utf-8")
        _draw(runs, args.val, size, args.out)
        print(text)


if __name__ == "__main__":
    main()

"""Train a table of variants on equal budgets, and write their scores, curves and pictures.

    python -m bench.compare TRAIN VAL [--table bench/comparison.yaml] [--scale small] [--out DIR]

Run it again after a stop and it goes on where it was. Several copies may run side by side: each
takes the runs that no other holds.
"""

import argparse
import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from matplotlib.figure import Figure
from torch import Tensor, nn

import uffc_fast as uf
from bench.script import run_script
from bench.single_photo import telea
from uffc_fast.data.batches import Batch
from uffc_fast.data.crops import centre_crop
from uffc_fast.data.folder import find_images, hold_out
from uffc_fast.data.pictures.sheets import with_hole, write_sheet
from uffc_fast.evaluation.cases import seeded_mask
from uffc_fast.evaluation.methods import Scorable
from uffc_fast.files import atomic_write
from uffc_fast.models.generator import Generator
from uffc_fast.ops.backends.protocol import CLIP_MARGIN
from uffc_fast.settings import Value, read_yaml
from uffc_fast.training import checkpoint
from uffc_fast.training.config import resolve

Scores = dict[str, float]
Runs = dict[str, list[Path]]  # each variant's folders, one for each seed

SCORES = "scores.json"
_EXAMPLES = 8
_COLOURS = 10  # in matplotlib's cycle


class Protocol(NamedTuple):
    """What every run is trained and scored on."""

    train: Path
    val: Path
    size: int
    scored: Mapping[str, str]  # for each multiple of `size`, how many photos


def _examples(val: Path, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """A few photos, each with its hole."""
    _, names = hold_out(find_images(val), _EXAMPLES)
    return [
        (centre_crop(val / name, size), seeded_mask("mixed", name, (size, size), seed=0))
        for name in names
    ]


@torch.no_grad()
def clipping(model: Generator, val: Path) -> Scores:
    """The share of the units' outputs that AdaClip cuts, and of those, the share at the corners.

    It is measured on a few photos in the folder `val`, and is empty if `model` has no UFFC unit.
    """
    outputs = clipped = at_corners = 0

    def count(_: nn.Module, inputs: tuple[Tensor], out: Tensor) -> None:
        nonlocal outputs, clipped, at_corners
        (x,) = inputs
        low = x.amin((1, 2, 3), keepdim=True) - CLIP_MARGIN
        high = x.amax((1, 2, 3), keepdim=True) + CLIP_MARGIN
        cut = (out == low) | (out == high)
        # The 3x3 pixels round the origin, which wrap into all four corners.
        corners = cut.roll(shifts=(1, 1), dims=(2, 3))[..., :3, :3]
        outputs += cut.numel()
        clipped += int(cut.sum())
        at_corners += int(corners.sum())

    photos, holes = zip(*_examples(val, model.config.size), strict=True)
    batch = Batch.of(photos, holes).to(next(model.parameters()).device)
    with contextlib.ExitStack() as hooks:
        for unit in model.modules():
            if isinstance(unit, uf.UnbiasedFourierUnit):
                hooks.enter_context(unit.register_forward_hook(count))
        model(batch.image, batch.mask)
    if not outputs:
        return {}
    return {"clipped": clipped / outputs, "at corners": at_corners / max(clipped, 1)}


def _score(method: Scorable, protocol: Protocol) -> Scores:
    scores: Scores = {}
    for times, limit in protocol.scored.items():
        report = uf.evaluate(
            protocol.val,
            {"": method},
            kinds=["mixed"],
            size=protocol.size * int(times),
            limit=int(limit),
            scores=["psnr", "lpips"],
        )
        row = report["tables"][""]["mixed"]
        for name, score in row.items():
            if name != "pairs" and score is not None:
                scores[f"{name} {times}x"] = score
    return scores


def complete(
    run: Path, settings: Mapping[str, Value] | None, protocol: Protocol, init: Path | None = None
) -> None:
    """Train `run` from `init` and score it, unless it is done or another process has it.

    Without `settings`, Telea is scored.
    """
    with contextlib.suppress(Timeout), FileLock(f"{run}.lock", timeout=0):
        if (run / SCORES).exists():
            return
        if settings is None:
            scores = _score(telea, protocol)
        else:
            resume = (run / checkpoint.CHECKPOINT).exists()
            init = None if resume else init
            model = uf.train(
                protocol.train, run, init=init, resume=resume, val=protocol.val, **settings
            )
            scores = _score(model, protocol) | clipping(model, protocol.val)
        with atomic_write(run / SCORES) as temporary:
            temporary.write_text(json.dumps(scores))


def _curve(run: Path) -> np.ndarray:
    """Rows of step, seconds of training and validation PSNR."""
    batch = int(read_yaml(run / checkpoint.CONFIG)["batch"])
    points = []
    seconds = 0.0
    last_step = 0
    for record in map(json.loads, (run / "log.jsonl").read_text().splitlines()):
        if "images_per_second" in record:
            wall = (record["step"] - last_step) * batch / record["images_per_second"]
            seconds += wall if torch.cuda.is_available() else record["cpu_seconds"]
            last_step = record["step"]
        else:
            points.append((record["step"], seconds, record["val_psnr"]))
    return np.array(points)


def _cell(seeds: list[Scores], column: str) -> str:
    """The mean over the seeds and, if there are several, the standard deviation."""
    values = [scores[column] for scores in seeds if column in scores]
    if not values:
        return ""
    digits = 2 if column.startswith("PSNR") else 4
    spread = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{spread}"


def markdown(rows: list[list[str]]) -> str:
    """A table whose first row is its header."""
    header, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))


def score_table(runs: Runs) -> str:
    """The scores of each variant, over its seeds."""
    found = {
        name: [json.loads((run / SCORES).read_text()) for run in group]
        for name, group in runs.items()
    }
    columns = list(dict.fromkeys(key for first, *_ in found.values() for key in first))
    rows = [["variant", *columns]]
    for name, seeds in found.items():
        rows.append([name, *(_cell(seeds, column) for column in columns)])
    return markdown(rows)


def _draw_curves(runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(12, 5), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for index, (name, group) in enumerate(runs.items()):
        steps, seconds, psnr = np.mean([_curve(run) for run in group], axis=0).T
        style = "-" if index < _COLOURS else "--"
        by_step.plot(steps, psnr, style, label=name)
        by_time.plot(seconds, psnr, style)
    by_step.set(xlabel="step", ylabel="validation PSNR, dB")
    by_time.set(xlabel="seconds" if torch.cuda.is_available() else "seconds of CPU time")
    figure.legend(loc="outside right upper")
    figure.savefig(path)


def draw_sheet(runs: Runs, protocol: Protocol, path: Path) -> None:
    """Write a few fills by the first seed of each variant to `path`."""
    models = [uf.load(first / checkpoint.MODEL) for first, *_ in runs.values()]
    rows = []
    for photo, hole in _examples(protocol.val, protocol.size):
        fills = [uf.inpaint(model, photo, hole, full=True) for model in models]
        rows.append([with_hole(photo, hole), *fills, photo])
    write_sheet(path, ["input", *runs, "photo"], rows, cell=max(protocol.size, 128))


def main(argv: list[str] | None = None) -> None:
    """Run the comparison that the arguments `argv` describe; by default, the process's own."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--table", type=Path, default=Path(__file__).with_name("comparison.yaml"))
    parser.add_argument("--scale", default="small")
    parser.add_argument("--out", type=Path, default=Path("results/comparison"))
    args = parser.parse_args(argv)

    table = read_yaml(args.table)
    scale = table["scales"][args.scale]
    common = resolve.requested(None, None, scale["settings"])
    size = resolve.from_scratch(common).size
    protocol = Protocol(train=args.train, val=args.val, size=size, scored=scale["scored"])
    args.out.mkdir(parents=True, exist_ok=True)

    runs: Runs = {}
    for name, variant in table["variants"].items():
        folder = re.sub(r"\W+", "-", name)
        seeds = range(int(variant.get("seeds", 1)))
        runs[name] = [args.out / f"{folder}-{seed}" for seed in seeds]
        settings = common | variant.get("settings", {})
        for seed, run in enumerate(runs[name]):
            complete(run, settings | {"seed": seed}, protocol)
    baseline = args.out / "telea"
    complete(baseline, settings=None, protocol=protocol)

    everything = runs | {"Telea": [baseline]}
    if all((run / SCORES).exists() for group in everything.values() for run in group):
        text = score_table(everything)
        (args.out / "table.md").write_text(text, encoding="utf-8")
        _draw_curves(runs, args.out / "curves.png")
        draw_sheet(runs, protocol, args.out / "sheet.png")
        print(text)


if __name__ == "__main__":
    run_script(main)

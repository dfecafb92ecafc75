"""Convert trained LaMa models to UFFC, and go on training them with either unit.

    python -m bench.conversion TRAIN VAL [--table bench/conversion.yaml] [--out DIR]

The first table scores the conversion alone, and the second the runs that follow it. Run it again
after a stop and it goes on where it was.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import uffc_fast as uf
from bench import compare
from bench.script import run_script
from uffc_fast.models.generator import Generator
from uffc_fast.settings import Value, read_yaml
from uffc_fast.training.config import resolve
from uffc_fast.training.tasks import networks

_PRESETS = {"LaMa's unit": "tiny-lama", "UFFC": "tiny"}


def _converted(lama: Generator, adaclip_share: float) -> Generator:
    config = resolve.fine_tuning({"preset": "tiny"}, lama.config, has_discriminator=False)
    model = networks.build(config, networks.Networks(lama)).generator.eval()
    networks.set_adaclip_share(model, adaclip_share)
    return model


def _conversion_rows(
    name: str, run: Path, val: Path, scored: list[Mapping[str, str]]
) -> list[list[str]]:
    """The PSNR of the model in `run`, and of its conversion, under each of `scored`."""
    lama = uf.load(run)
    models = {
        name: lama,
        f"{name}, converted": _converted(lama, 0),
        f"{name}, converted, all of AdaClip at once": _converted(lama, 1),
    }
    rows = [[label] for label in models]
    for how in scored:
        report = uf.evaluate(
            val,
            models,
            kinds=["mixed"],
            size=int(how["size"]),
            limit=int(how["photos"]),
            scores=["psnr"],
            precision=how["precision"],
        )
        for row, table in zip(rows, report["tables"].values(), strict=True):
            row.append(f"{table['mixed']['PSNR']:.2f}")
    return rows


def _continued(
    start: Path, seeds: int, settings: Mapping[str, Value], protocol: compare.Protocol
) -> compare.Runs:
    """Train on from the run `start` with each unit. Runs of one seed see the same batches."""
    runs: compare.Runs = {}
    for seed in range(1, seeds + 1):  # the start has seen the batches of seed 0
        for unit, preset in _PRESETS.items():
            run = start.with_name(f"{start.name}-{preset}-{seed}")
            own = {k: v for k, v in settings.items() if unit == "UFFC" or k != "adaclip_warmup"}
            compare.complete(run, own | {"preset": preset, "seed": seed}, protocol, init=start)
            runs.setdefault(unit, []).append(run)
    return runs


def _differences(runs: compare.Runs) -> str:
    lama, uffc = (
        [json.loads((run / compare.SCORES).read_text()) for run in group] for group in runs.values()
    )
    lines = []
    for metric in lama[0]:
        gaps = np.subtract([s[metric] for s in uffc], [s[metric] for s in lama])
        lines.append(
            f"UFFC less LaMa's, {metric}, by seed: {', '.join(f'{g:+.4f}' for g in gaps)}\n"
        )
    return "".join(lines)


def main(argv: list[str] | None = None) -> None:
    """Run the experiment that the arguments `argv` describe; by default, the process's own."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--table", type=Path, default=Path(__file__).with_name("conversion.yaml"))
    parser.add_argument("--out", type=Path, default=Path("results/conversion"))
    args = parser.parse_args(argv)

    table = read_yaml(args.table)
    scored = table["scored"]
    protocol = compare.Protocol(
        args.train, args.val, size=int(scored[0]["size"]), scored={"1": scored[0]["photos"]}
    )
    args.out.mkdir(parents=True, exist_ok=True)

    rows = [["PSNR", *(f"{how['size']} px, {how['precision']}" for how in scored)]]
    continued = []
    for name, start in table["starts"].items():
        run = args.out / name
        compare.complete(
            run, table["settings"] | {"preset": "tiny-lama"} | start["settings"], protocol
        )
        runs = _continued(
            run, int(start["seeds"]), table["settings"] | start["continued"], protocol
        )
        rows += _conversion_rows(name, run, args.val, scored)
        everything = {name: [run]} | runs
        continued.append(f"{compare.score_table(everything)}\n{_differences(runs)}")
        compare.draw_sheet(everything, protocol, args.out / f"{name}.png")
    text = "\n".join([compare.markdown(rows), *continued])
    (args.out / "table.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    run_script(main)

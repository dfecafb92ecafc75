"""Train a preset on the fast paths and on `reference`, and compare the loss curves.

    python -m bench.curves [--preset uffc] [--photos FOLDER] [--steps 600] [--set key=value ...]

Both start from one seed and see the same batches, in bfloat16. Adversarial training is chaotic, so
the curves are compared as means over each fifth of the run. It needs no network: the photos are
scikit-image's, and the two terms that need pretrained weights are off unless --set names them.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import uffc_fast as uf
from bench.fixtures import sample_photos
from bench.script import run_script
from bench.speed.case import KERNELS
from uffc_fast.settings import parse_assignments

_JUDGED = ("l1", "frequency", "wavelet")
_SHOWN = (*_JUDGED, "adversarial", "feature_matching", "discriminator")
_TOLERANCE = 0.1

Log = list[dict[str, float]]


def _training_log(run: Path) -> Log:
    records = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    return [record for record in records if "l1" in record]


def _terms(logs: dict[str, Log]) -> list[str]:
    return [term for term in _SHOWN if term in logs["reference"][0]]


def _curve(log: Log, term: str) -> np.ndarray:
    return np.array([record[term] for record in log], float)


def _means_of_fifths(curve: np.ndarray) -> np.ndarray:
    return np.array([part.mean() for part in np.array_split(curve, 5)])


def _compare(logs: dict[str, Log]) -> float:
    """Print each term's means, and return the largest gap from `reference` in a judged term."""
    gaps = []
    for term in _terms(logs):
        expected = _means_of_fifths(_curve(logs["reference"], term))
        for backend, log in logs.items():
            means = _means_of_fifths(_curve(log, term))
            gap = np.abs(means / expected - 1).max()
            print(f"{term:18}{backend:10}{np.array2string(means, precision=4)}  {gap:.1%}")
            if term in _JUDGED:
                gaps.append(gap)
    return float(np.max(gaps))  # unlike `max`, it keeps a NaN


def _draw(logs: dict[str, Log], path: Path) -> None:
    figure = Figure(figsize=(12, 6), layout="constrained")
    for axes, term in zip(figure.subplots(2, 3).flat, _terms(logs), strict=False):
        for backend, log in logs.items():
            axes.semilogy(_curve(log, term), label=backend, linewidth=0.6)
        axes.set(title=term, xlabel="step")
    figure.axes[0].legend()
    figure.savefig(path)


def main(argv: list[str] | None = None) -> int:
    """Train and compare as the arguments `argv` say. Returns 0 if the curves agree, or else 1."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="uffc")
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "results/curves")))
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args(argv)
    settings = {
        "steps": args.steps,
        "precision": "bfloat16",
        "log_every": 1,
        "val_every": args.steps,
        "checkpoint_every": args.steps,
        "loss.resnet": 0,
        "loss.mae": 0,
        **parse_assignments(args.set),
    }
    logs = {}
    with tempfile.TemporaryDirectory() as scratch:
        photos = args.photos or sample_photos(Path(scratch, "photos"))
        for backend in ("reference", *(KERNELS or ["torch"])):
            run = Path(scratch, backend)
            uf.train(photos, run, args.preset, backend=backend, **settings)
            logs[backend] = _training_log(run)

    worst = _compare(logs)
    args.out.mkdir(parents=True, exist_ok=True)
    _draw(logs, args.out / "curves.png")
    (args.out / "curves.json").write_text(json.dumps(logs))
    print(f"largest gap in the pixel losses: {worst:.1%}; allowed: {_TOLERANCE:.0%}")
    return int(not worst <= _TOLERANCE)


if __name__ == "__main__":
    run_script(main)

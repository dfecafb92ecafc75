"""Train the full `uffc` preset on the kernels and on `reference`, and compare the loss curves.

    python -m bench.curves [--photos FOLDER] [--steps 600] [--set key=value ...]

Both start from one seed and see the same batches, in bfloat16. Adversarial training is chaotic, so
the curves are compared as means over each fifth of the run. It needs no network: the photos are
scikit-image's, and the two terms that need pretrained weights are off unless --set names them.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import uffc_fast as uf
from bench.fixtures import sample_photos
from bench.speed.case import KERNELS
from uffc_fast.settings import parse_assignments

_JUDGED = ("l1", "frequency", "wavelet")
_TOLERANCE = 0.1


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "results/curves")))
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args(argv)
    settings = {
        "steps": args.steps,
        "precision": "bfloat16",
        "log_every": 1,
        "loss.resnet": 0,
        "loss.mae": 0,
    }
    settings |= {"val_every": args.steps, "checkpoint_every": args.steps} | parse_assignments(
        args.set
    )
    logs = {}
    with tempfile.TemporaryDirectory() as scratch:
        photos = args.photos or sample_photos(Path(scratch, "photos"))
        for backend in ("reference", *(KERNELS or ["torch"])):
            run = Path(scratch, backend)
            uf.train(photos, run, "uffc", backend=backend, **settings)
            logs[backend] = [
                r
                for r in map(json.loads, (run / "log.jsonl").read_text().splitlines())
                if "l1" in r
            ]
    args.out.mkdir(parents=True, exist_ok=True)
    terms, worst = (*_JUDGED, "adversarial", "feature_matching", "discriminator"), 0.0
    figure = Figure(figsize=(12, 6), layout="constrained")
    for axes, term in zip(figure.subplots(2, 3).flat, terms, strict=True):
        curves = {backend: np.array([r[term] for r in log], float) for backend, log in logs.items()}
        means = {
            b: np.array([part.mean() for part in np.array_split(c, 5)]) for b, c in curves.items()
        }
        for backend, curve in curves.items():
            axes.semilogy(curve, label=backend, linewidth=0.6)
            gap = np.abs(means[backend] / means["reference"] - 1).max()
            worst = np.maximum(worst, gap) if term in _JUDGED else worst
            print(f"{term:18}{backend:10}{np.array2string(means[backend], precision=4)}  {gap:.1%}")
        axes.set(title=term, xlabel="step")
    figure.axes[0].legend()
    figure.savefig(args.out / "curves.png")
    (args.out / "curves.json").write_text(json.dumps(logs))
    print(f"largest gap in {', '.join(_JUDGED)}: {worst:.1%}; allowed: {_TOLERANCE:.0%}")
    return int(not worst <= _TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())

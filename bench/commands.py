"""`uffc train` and then `uffc inpaint` on each kernel back end, against `reference`.

    python -m bench.commands [--photos FOLDER] [--photo FILE --mask FILE] [--set size=1024 ...]

All start from one seed and see the same batches. The first step's losses must agree closely, and
the pixel losses over the whole run loosely, since adversarial training is chaotic. Each model then
fills a photo on its own back end and on `reference`. The frozen networks have random weights.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bench.fixtures import random_networks, sample_photos
from bench.script import run_script
from bench.speed.case import KERNELS
from uffc_fast import cli
from uffc_fast.settings import parse_assignments
from uffc_fast.training.config import TERMS, resolve
from uffc_fast.training.report import LOG

_FIRST_STEP, _WHOLE_RUN = 0.002, 0.1  # relative gaps; an H100's first was a tenth of that
_LEAST_PSNR = 40.0  # dB inside the hole, in float32


def _uffc(*words: object) -> None:
    try:
        cli.main([str(word) for word in words])
    except SystemExit as stop:
        if stop.code:
            raise


def _train(photos: Path, run: Path, settings: Mapping[str, Any]) -> list[dict[str, float]]:
    flags = [word for key, item in settings.items() for word in ("--set", f"{key}={item}")]
    _uffc("train", photos, "--out", run, *flags)
    records = map(json.loads, (run / LOG).read_text().splitlines())
    return [record for record in records if "images_per_second" in record]


def _gap(ours: Sequence[dict[str, float]], theirs: Sequence[dict[str, float]], term: str) -> float:
    a, b = (np.array([record[term] for record in log], float).mean() for log in (ours, theirs))
    return float(abs(a / b - 1))


def _psnr_in_hole(run: Path, photo: Path, mask: Path, backend: str) -> float:
    fills = []
    for name in (backend, "reference"):
        out = run / f"{name}.png"
        options = ("--model", run, "--backend", name, "--precision", "float32", "--out", out)
        _uffc("inpaint", photo, mask, *options)
        fills.append(np.asarray(Image.open(out), float)[np.asarray(Image.open(mask).convert("1"))])
    error = np.mean((fills[0] - fills[1]) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def compare(
    backends: Sequence[str], settings: dict[str, Any], photos: Path, photo: Path, mask: Path
) -> list[dict[str, Any]]:
    """One record for each back end. `reference` gets no memory cap, or it would split its batch."""
    config, found = resolve.from_scratch(resolve.requested(None, None, settings)), []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        settings = random_networks(config, scratch) | settings
        uncapped = {key: item for key, item in settings.items() if key != "memory"}
        expected = _train(photos, scratch / "reference", uncapped | {"backend": "reference"})
        for backend in backends:
            log = _train(photos, scratch / backend, settings | {"backend": backend})
            first = np.max([_gap(log[:1], expected[:1], t) for t in TERMS if t in expected[0]])
            whole = _gap(log, expected, "l1" if "l1" in expected[0] else "l1_known")
            psnr = _psnr_in_hole(scratch / backend, photo, mask, backend)
            found.append(
                {
                    "case": f"{config.preset}, {config.size} px x {config.batch}",
                    "back end": backend,
                    "budget GiB": config.memory,
                    "steps": config.steps,
                    "gap at the first step": float(first),
                    "gap in L1 over the run": whole,
                    "dB from reference's fill": psnr,
                    "agrees": bool(
                        first <= _FIRST_STEP and whole <= _WHOLE_RUN and psnr >= _LEAST_PSNR
                    ),
                }
            )
    return found


def _box_mask(photo: Path, path: Path) -> Path:
    with Image.open(photo) as image:
        mask, (width, height) = Image.new("1", image.size), image.size
    mask.paste(1, (width // 3, height // 3, width // 2, height // 2))
    mask.save(path)
    return path


def main(argv: list[str] | None = None) -> int:
    """Run the command on `argv`, and return its exit status."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--photos", type=Path, help="to train on; by default scikit-image's")
    parser.add_argument("--photo", type=Path, help="to fill")
    parser.add_argument("--mask", type=Path, help="by default a box")
    parser.add_argument("--backends", nargs="+", default=KERNELS or ["torch"])
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args(argv)
    settings = {"steps": 20, "log_every": 1, "val_images": 2, "loss.self_perceptual_start": 0}
    with tempfile.TemporaryDirectory() as name:
        samples = sample_photos(Path(name, "photos"))
        photo = args.photo or samples / "chelsea.bmp"
        records = compare(
            args.backends,
            settings | parse_assignments(args.set),
            photos=args.photos or samples,
            photo=photo,
            mask=args.mask or _box_mask(photo, Path(name, "mask.png")),
        )
    print(*map(json.dumps, records), sep="\n")
    return int(not all(record["agrees"] for record in records))


if __name__ == "__main__":
    run_script(main)

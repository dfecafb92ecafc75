"""A real run, with validation and checkpoints, beside the memory that was planned for it.

    python -m bench.memory SIZE BATCH --memory GIB [--set precision=float16 backend=torch ...]

It fails if the run had to retreat to leaner settings, or passed its budget. On the CPU the peak is
the process's resident memory; on a GPU, the allocator's and the allowance for the context. Every
other step has R1, and `auto` makes its trials. The frozen networks have random weights.
"""

import argparse
import json
import logging
import sys
import tempfile
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch

import uffc_fast as uf
from bench.fixtures import random_networks, sample_photos
from bench.script import run_script
from bench.speed.case import DEVICE, GPU, HALF
from uffc_fast.hardware import peak_memory, resolve_precision
from uffc_fast.ops import backends
from uffc_fast.ops.backends.diagnosis import machine
from uffc_fast.settings import parse_assignments
from uffc_fast.training import memory
from uffc_fast.training.config import resolve
from uffc_fast.training.memory import allocator
from uffc_fast.training.memory.allocator import GIB
from uffc_fast.training.report import LOG


def measure(settings: dict[str, Any], photos: Path | None) -> dict[str, Any]:
    """Train with `settings`, on `photos` or on samples, and return the record of plan and peak."""
    config = resolve.from_scratch(resolve.requested(None, None, settings))
    precision = resolve_precision(config.precision, DEVICE)
    with allocator.limited(DEVICE, config.memory) as budget:
        plan = memory.Planner(config, precision, budget.margin).fit(budget.bytes)
    messages = BufferingHandler(sys.maxsize)
    logging.getLogger("uffc_fast").addHandler(messages)
    with tempfile.TemporaryDirectory() as name, backends.tuning():
        scratch = Path(name)
        photos = photos or sample_photos(scratch / "photos")
        settings.update(random_networks(config, scratch))
        uf.train(photos, scratch / "run", **settings)
        log = [json.loads(line) for line in (scratch / "run" / LOG).read_text().splitlines()]
    steps = [record for record in log if "images_per_second" in record]
    said = [record.getMessage() for record in messages.buffer]
    print(*said, sep="\n", file=sys.stderr)

    def seconds(with_r1: bool) -> float | None:
        rates = [r["images_per_second"] for r in steps if ("r1" in r) == with_r1]
        return round(config.batch / max(rates), 3) if rates else None

    return {
        "case": f"{config.preset}, {config.size} px x {config.batch}",
        **machine(DEVICE),
        "precision": config.precision,
        "back end": config.backend,
        "savings": plan.settings._asdict(),
        "margin": budget.margin,
        "budget GiB": round(budget.bytes / GIB, 2),
        "predicted GiB": round(plan.total / GIB, 2),
        "peak GiB": round((peak_memory(DEVICE) + GPU * allocator.RUNTIME) / GIB, 2),
        "tensors GiB": round(torch.cuda.max_memory_allocated() / GIB, 2) if GPU else None,
        "retreats": sum("out of memory" in message.lower() for message in said),
        "wrong kernels": sum("WRONG RESULT" in message for message in said),
        "seconds": seconds(with_r1=False),
        "seconds with R1": seconds(with_r1=True),
        "finite": all(value is not None for value in log[-1].values()),
    }


def main(argv: list[str] | None = None) -> int:
    """Run the command on `argv`, and return its exit status."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("size", type=int)
    parser.add_argument("batch", type=int)
    parser.add_argument("--memory", type=float, help="GiB; by default, what is free")
    parser.add_argument("--steps", type=int, default=6 if GPU else 2)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args(argv)
    settings = {
        "size": args.size,
        "batch": args.batch,
        "memory": args.memory,
        "steps": args.steps,
        "precision": HALF,
        "log_every": 1,
        "val_every": max(1, args.steps // 2),
        "val_images": 2,
        "loss.r1_every": 2,
        "loss.self_perceptual_start": 0,
    }
    record = measure(settings | parse_assignments(args.set), args.photos)
    print(json.dumps(record))
    within = record["peak GiB"] <= record["budget GiB"] and not record["retreats"]
    return int(not (within and record["finite"] and not record["wrong kernels"]))


if __name__ == "__main__":
    run_script(main)

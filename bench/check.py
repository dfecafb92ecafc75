"""The whole GPU check in one command, with no network, sized to the card.

It builds the extension, runs the equivalence tests (the extension's also under compute-sanitizer),
trains under memory caps, trains and inpaints through the command on each back end, and times the
headline cases. It ends with a table to paste into a report. With no GPU it rehearses at toy sizes.
"""

import argparse
import fnmatch
import importlib.util
import json
import math
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import torch

from bench import jobs
from bench.cost.comparison import beside_measurements
from bench.jobs import Job, Result, Room
from bench.speed import report, steps
from bench.speed.case import DEVICE, GPU
from uffc_fast.ops.backends import availability
from uffc_fast.ops.backends.diagnosis import machine
from uffc_fast.training.memory.allocator import GIB

_PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_BENCH = [sys.executable, "-m", "bench"]
_PRIMITIVES = "tests/kernels/test_primitives.py"
_TESTS = {
    "primitives": _PRIMITIVES,
    "composed": "tests/kernels/test_composed.py",
    "winograd": "tests/kernels/test_winograd.py",
    "tables": "tests/kernels/test_tables.py",
    "linear": "tests/ops/test_linear.py",
    "inference": "tests/ops/test_inference.py",
    "guard": "tests/inference/test_guard.py",
    "auto": "tests/ops/test_auto.py",
    "training": "tests/training/test_gpu.py",
}
_OLD_CARD = ["precision=float16", "backend=torch"]
# The rows of docs/high-resolution.md: size, batch, budget and settings.
_BUDGETS = {
    "1024x4": (1024, 4, 8, []),
    "2048x1": (2048, 1, 8, _OLD_CARD),
    "512x4": (512, 4, 4, _OLD_CARD),
    "far-1024x2": (1024, 2, 8, ["preset=uffc-far"]),
}
_NOMINAL = 0.9  # a card sold as 8 GB has at least this share of 8 GiB
_UNCAPPED_REFERENCE_GIB = 32  # what `reference` needs at 1024 px x 4


def _module(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"bench.{name}", *map(str, arguments)]


def proofs(total_gib: float, photos: list[str]) -> tuple[list[Job], dict[str, Result]]:
    """The jobs that time nothing, for a card of that size, and those that it cannot run."""
    found, skipped = [], {}

    def add(job: Job, obstacle: str | None = None) -> None:
        if job.gib * _NOMINAL > total_gib:
            obstacle = f"it needs a card of {job.gib:g} GiB"
        if obstacle:
            skipped[job.name] = Result("skipped", detail=obstacle)
        else:
            found.append(job)

    no_nvcc = None if shutil.which("nvcc") else "nvcc is not on the PATH"
    add(Job("build", [sys.executable, "setup.py", "build_ext", "--inplace"]), no_nvcc)
    for part in steps.PARTS:  # these fill the compiler's cache for the stock baselines
        command = [*_BENCH, "step", "-k", "headline", "--modes=default", "--compile-only", part]
        add(Job(f"compile-{part}", command, gib=4))
    command = [*_BENCH, "unit", "inference", "-k", "headline", "--modes=default", "--compile-only"]
    add(Job("compile-inference", command, gib=2))
    for name, (size, batch, gib, settings) in _BUDGETS.items():
        command = _module("memory", size, batch, "--memory", gib, "--set", *settings)
        add(Job(f"memory-{name}", command, gib=gib, after=None if settings else "build"))
    small = ["batch=4", "memory=4"]
    add(Job("commands-256", _module("commands", *photos, "--set", *small), gib=4, after="build"))
    large = _module("commands", *photos, "--set", "size=1024", "batch=4", "memory=8", "steps=6")
    add(Job("commands-1024", large, gib=_UNCAPPED_REFERENCE_GIB, after="build"))
    for name, path in _TESTS.items():
        add(Job(f"tests-{name}", [*_PYTEST, path], gib=2, after="build"))
    no_sanitizer = None if shutil.which("compute-sanitizer") else "compute-sanitizer is missing"
    for tool in ("memcheck", "racecheck"):
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        command += ["--kernel-name", "kns=uffc", *_PYTEST, _PRIMITIVES]
        command += ["-k", "(test_convolution or test_epilogues) and cuda and not 384 and not 512"]
        add(Job(tool, command, gib=2, after="build"), no_nvcc or no_sanitizer)
    return found, skipped


def _rehearsals(photos: list[str]) -> list[Job]:
    toy = ["preset=tiny", "size=32", "batch=2", "steps=2"]
    return [
        Job("memory-64x2", _module("memory", 64, 2, "--memory", 2, "--set", "preset=tiny")),
        Job("commands-32", _module("commands", *photos, "--set", *toy)),
        Job("tests-primitives", [*_PYTEST, _PRIMITIVES]),
    ]


def _timings(out: Path, everything: bool) -> list[Job]:
    options = ["--modes=default"] if GPU else ["--modes=", "--small", "--rounds=1"]
    command = [*_BENCH, *options, "--out", str(out), "-k"]
    found = [Job("speed-headline", [*command, "headline"])]
    return found + [Job("speed-rest", [*command, "not headline"])] * everything


def _records(log: Path) -> list[report.Record]:
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    return [json.loads(line) for line in lines if line.startswith('{"case"')]


def _detail(name: str, log: Path) -> str:
    """What a job found, in a few words."""
    if name.startswith("memory"):
        return "; ".join(
            f"peak {r['peak GiB']} of {r['budget GiB']} GiB, {r['retreats']} retreats"
            for r in _records(log)
        )
    if name.startswith("commands"):
        return "; ".join(
            "{back end}: losses within {gap at the first step:.2%}, "
            "fill {dB from reference's fill:.0f} dB".format_map(record)
            for record in _records(log)
        )
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    return next((line.split(" in ")[0] for line in reversed(lines) if " passed" in line), "")


def table(results: dict[str, Result], out: Path) -> str:
    """The machine, each check and each timing, in Markdown. Compiling shows only if it failed."""
    lines = ["; ".join(machine(DEVICE).values()), "", "| Check | Result | |", "|---|---|---|"]
    for name, result in sorted(results.items()):
        if not (name.startswith("compile") and result.state == "passed"):
            detail = result.detail or _detail(name, out / f"{name}.log")
            lines.append(f"| {name} | {result.state} | {detail} |")
    if records := report.read(out):
        lines += ["", report.table(report.rows(records))]
    if GPU and (compared := beside_measurements(records, availability.capability(DEVICE))):
        lines += ["", compared]
    return "\n".join(lines)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.check",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--out", type=Path, default=Path("results/check"), help="for logs and records")
    add("--seconds", type=float, default=math.inf, help="stop what is unfinished by then")
    add("--only", nargs="+", default=["*"], metavar="NAME", help="such as build 'memory-*'")
    add("--all", action="store_true", help="time every case, not only the headline ones")
    add("--photos", type=Path, help="for the commands to train on; by default scikit-image's")
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run the command on `argv`, and return its exit status."""
    args = _parser().parse_args(argv)
    if missing := [n for n in ("pytest", "timm") if importlib.util.find_spec(n) is None]:
        sys.exit(f'The check needs {" and ".join(missing)}: pip install -e ".[bench]"')
    out, deadline = args.out.resolve(), time.monotonic() + args.seconds
    out.mkdir(parents=True, exist_ok=True)
    (out / "speed.jsonl").unlink(missing_ok=True)
    photos = ["--photos", str(args.photos.resolve())] if args.photos else []
    free, total = torch.cuda.mem_get_info() if GPU else (0, 0)
    untimed, results = proofs(total / GIB, photos) if GPU else (_rehearsals(photos), {})

    def wanted(name: str) -> bool:
        return any(fnmatch.fnmatch(name, pattern) for pattern in args.only)

    results = {name: result for name, result in results.items() if wanted(name)}
    environment = {
        "UFFC_REQUIRE_CUDA": "1",
        "UFFC_ARCHITECTURES": str(availability.capability(DEVICE)),
    }
    stages = [(untimed, os.cpu_count() or 1), (_timings(out, args.all), 1)]
    for stage, cores in stages:
        # `auto`'s verdicts stay out of the user's cache, and a crowded card's out of the timings.
        with tempfile.TemporaryDirectory() as cache:
            results |= jobs.run(
                [job for job in stage if wanted(job.name)],
                Room(free / GIB, cores),
                out,
                deadline,
                environment | {"UFFC_CACHE": cache},
            )
            for verdicts in Path(cache).glob("verdicts*"):
                shutil.copy(verdicts, out / "verdicts.json")
    (out / "check.md").write_text(text := table(results, out) + "\n", encoding="utf-8")
    print(f"\n{text}\nThe logs and this table are in {args.out}.")
    return int(any(result.state not in ("passed", "skipped") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())

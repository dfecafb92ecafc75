"""The whole GPU check in one command, with no network: python -m bench.check [--out DIR]

It builds the extension, runs the equivalence tests (the extension's also under
compute-sanitizer), trains under memory caps, and runs the benchmarks, the headline ones first,
until the time is up. With no GPU it rehearses the same stages at toy sizes.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench.report import report
from uffc_fast.hardware import pick_device
from uffc_fast.ops.diagnosis import diagnose, machine

ROOT = Path(__file__).parents[1]
GPU = torch.cuda.is_available()
_PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_HEADLINE = "16-32-32 or (step and 256-uffc)"


class Stages:
    def __init__(self, out: Path, seconds: float) -> None:
        self.out, self.deadline = out, time.monotonic() + seconds
        self.results: dict[str, str] = {}

    def run(self, name: str, command: list[str], limit: float = 3600, **environment: str) -> None:
        start = time.monotonic()
        seconds = max(1, min(limit, self.deadline - start))
        with (self.out / f"{name}.log").open("w") as log:
            status = subprocess.run(
                ["timeout", "--signal=KILL", str(seconds), *command],  # it kills the children too
                cwd=ROOT,
                env=os.environ | environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                check=False,
            ).returncode
        took = time.monotonic() - start
        state = "passed" if status == 0 else "out of time" if took >= seconds else "FAILED"
        self.results[name] = f"{state} ({took:.0f} s)"
        print(f"{name}: {self.results[name]}", flush=True)


def _proofs(stages: Stages, bench: list[str]) -> None:
    """Nothing here is timed, so on a GPU it all runs at once."""
    workers = ["-n", "6"] if GPU else []
    tests = [
        "tests/kernels/test_primitives.py",
        "tests/kernels/test_composed.py",
        "tests/ops/test_auto.py",
        "tests/training/test_gpu.py",
    ]
    jobs = {"tests": [*_PYTEST, *workers, *tests]}
    memory = [sys.executable, "-m", "bench.memory"]
    if GPU:
        for tool in ("memcheck", "racecheck"):
            sanitizer = [
                "compute-sanitizer",
                "--tool",
                tool,
                "--error-exitcode",
                "1",
                "--kernel-name",
                "kns=uffc",
            ]
            jobs[tool] = [
                *sanitizer,
                *_PYTEST,
                tests[0],
                "-k",
                "test_convolution and cuda and not 384",
            ]
        old_card = ["--set", "precision=float16", "backend=torch"]
        for size, batch, gib, more in [
            (1024, 4, 8, []),
            (2048, 1, 8, old_card),
            (512, 4, 4, old_card),
        ]:
            jobs[f"memory-{size}"] = [*memory, str(size), str(batch), "--memory", str(gib), *more]
        # Fills the compiler's cache for the stock baselines.
        jobs["warm-up"] = [
            *bench,
            "-k",
            _HEADLINE,
            "--rounds=1",
            "--out",
            str(stages.out / "warm-up"),
        ]
        if not shutil.which("compute-sanitizer"):
            stages.results["compute-sanitizer"] = "FAILED (not on the PATH)"
            del jobs["memcheck"], jobs["racecheck"]
    else:
        jobs["memory"] = [*memory, "64", "2", "--memory", "2", "--set", "preset=tiny"]
    # Verdicts reached on a crowded card must not outlive this stage.
    cache = {"XDG_CACHE_HOME": str(stages.out.resolve() / "cache")}
    with ThreadPoolExecutor(len(jobs) if GPU else 1) as pool:
        list(
            pool.map(
                lambda job: stages.run(job[0], job[1], 210 if GPU else 3600, **cache), jobs.items()
            )
        )
    shutil.rmtree(cache["XDG_CACHE_HOME"], ignore_errors=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "results/check")))
    parser.add_argument("--seconds", type=float, default=460 if GPU else 3600)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    stages, device = Stages(args.out.resolve(), args.seconds), pick_device()
    architecture = "{}{}".format(*torch.cuda.get_device_capability()) if GPU else "90"
    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    stages.run("build", build, UFFC_REQUIRE_CUDA="1", UFFC_ARCHITECTURES=architecture)
    bench = [
        sys.executable,
        "-m",
        "bench",
        *(["--modes=default"] if GPU else ["--small", "--modes=", "--rounds=1"]),
    ]
    _proofs(stages, bench)
    bench += ["--out", str(stages.out)]
    stages.run("speed-headline", [*bench, "-k", _HEADLINE])
    rest = f"not ({_HEADLINE})" if GPU else "not (unit or 256-uffc)"
    stages.run("speed-rest", [*bench, "-k", rest])
    (args.out / "check.json").write_text(
        json.dumps(diagnose(device) | {"stages": stages.results}, indent=1)
    )
    print(report(args.out), json.dumps(machine(device) | stages.results, indent=1), sep="\n")
    optional = ("speed-rest", "warm-up")
    return int(
        any(
            r.startswith("FAILED") or (r.startswith("out") and n not in optional)
            for n, r in stages.results.items()
        )
    )


if __name__ == "__main__":
    sys.exit(main())

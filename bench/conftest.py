"""Connects the cases to pytest-benchmark, which times the default path. The others are timed
between its rounds, so that all see the same machine."""

import collections
import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from bench import measure
from bench.case import DEVICE, GPU, Case, Options
from uffc_fast.ops.diagnosis import machine

_ROUND_SECONDS = 0.05


def pytest_addoption(parser: pytest.Parser) -> None:
    modes = "default,max-autotune-no-cudagraphs" if GPU else "default"
    parser.addoption("--out", type=Path, default=Path("results"), help="where results go")
    parser.addoption("--modes", default=modes, help="torch.compile modes for the stock paths")
    parser.addoption("--rounds", type=int, default=7)
    parser.addoption("--small", action="store_true", help="toy sizes, to rehearse")
    parser.addoption("--photos", type=Path, help="a folder for the loader")
    parser.addoption("--torch-trace", action="store_true", help="write torch.profiler traces")
    parser.addoption("--nvtx", action="store_true", help="name every range for Nsight")


@pytest.fixture
def options(pytestconfig: pytest.Config) -> Iterator[Options]:
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.backends.cudnn.benchmark = True  # for every path
    modes = tuple(filter(None, pytestconfig.getoption("modes").split(",")))
    with torch._dynamo.config.patch(recompile_limit=64):
        yield Options(modes, pytestconfig.getoption("small"))
    torch.cuda.empty_cache()


@pytest.fixture
def run(benchmark: Any, request: pytest.FixtureRequest) -> Callable[[Case], None]:
    option, name = request.config.getoption, request.node.name.removeprefix("test_")

    def time_case(case: Case) -> None:
        errors, repeats = measure.verify(case), {}
        for label, path in case.paths.items():
            once = min(measure.seconds(path) for _ in range(case.warmup))
            repeats[label] = max(1, int(_ROUND_SECONDS / once))
        samples = collections.defaultdict(list)

        def one_round(*labels: str) -> None:
            for label in labels:
                samples[label].append(measure.seconds(case.paths[label], repeats[label]))

        *others, default = case.paths
        with torch.autograd.profiler.emit_nvtx() if option("nvtx") else contextlib.nullcontext():
            benchmark.pedantic(
                lambda: one_round(default),
                setup=lambda: one_round(*others),
                rounds=option("rounds"),
            )
        flops, peak = measure.profile(case.counted) if case.counted else (case.flops, None)
        paths = {
            label: measure.summary(times) | {"error": errors[label]}
            for label, times in samples.items()
        }
        rate, ceilings = 1 / paths[default]["median"], measure.ceilings()
        record = {
            "case": name + " at toy size" * option("small"),
            **machine(DEVICE),
            "paths": paths,
            "calls_per_round": repeats[default],
            "flops_per_second": flops * rate,
            "flops_ceiling": ceilings[case.precision],
            "bytes_per_second": case.bytes * rate,
            "bytes_ceiling": ceilings["bytes"],
            "peak_bytes": peak,
            "watts": measure.watts(case.paths[default]),
        }
        benchmark.extra_info.update(record)
        option("out").mkdir(parents=True, exist_ok=True)
        with (option("out") / "speed.jsonl").open("a") as file:  # now, in case time runs out
            file.write(json.dumps(record) + "\n")
        if option("torch_trace"):
            measure.trace(case, option("out") / (re.sub(r"\W+", "_", name) + "trace.json"))

    return time_case

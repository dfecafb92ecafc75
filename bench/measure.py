"""Timing a case's paths in turn, after checking that they agree; and the machine's ceilings."""

import functools
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import flop_registry

from bench.case import DEVICE, GPU, HALF, Case
from uffc_fast.ops.tally import Tally


class DisagreementError(AssertionError):
    pass


def synchronize() -> None:
    if GPU:
        torch.cuda.synchronize()


def seconds(call: Callable[[], Any], repeats: int = 1) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


@functools.cache
def ceilings() -> dict[str, float]:
    """FLOP/s of a large convolution in each precision, and bytes a second of a large copy."""
    found, batch = {}, 256 if GPU else 4
    for precision in dict.fromkeys(("float32", HALF)):
        x, w = (
            torch.randn(shape, device=DEVICE).to(
                getattr(torch, precision), memory_format=torch.channels_last
            )
            for shape in ((batch, 512, 34, 34), (512, 512, 3, 3))
        )
        best = min(seconds(functools.partial(F.conv2d, x, w)) for _ in range(6))
        found[precision] = 2 * batch * 32 * 32 * w.numel() / best
    source, target = torch.rand(2, 1 << 26, device=DEVICE)
    return found | {
        "bytes": 2 * source.nbytes / min(seconds(lambda: target.copy_(source)) for _ in range(4))
    }


def verify(case: Case) -> dict[str, float]:
    """Each path's distance from the first, on its first call. Too far is an error."""
    results = {name: path().detach().double().cpu() for name, path in case.paths.items()}
    first = next(iter(results.values()))
    errors = {name: float((r - first).norm() / first.norm()) for name, r in results.items()}
    if wrong := {name: error for name, error in errors.items() if not error <= case.tolerance}:
        raise DisagreementError(f"not timed: these paths disagree with the first: {wrong}")
    return errors


class _Counter(Tally):
    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


def profile(path: Callable[[], Any]) -> tuple[float, float]:
    """The FLOPs of one call's library products, and its peak bytes beyond what was allocated."""
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with _Counter() as tally:
        path()
    return (
        tally.flops,
        torch.cuda.max_memory_allocated() - before if GPU else tally.peak,
    )


def watts(call: Callable[[], Any]) -> float | None:
    """The card's power over the second half of 0.6 s of calls; NVML updates slowly."""
    if not GPU:
        return None
    samples, done = [], threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            samples.append(torch.cuda.power_draw(DEVICE) / 1000)  # through NVML

    thread = threading.Thread(target=sample)
    thread.start()
    end = time.perf_counter() + 0.6
    while time.perf_counter() < end:
        seconds(call, 4)
    done.set()
    thread.join()
    return statistics.mean(samples[len(samples) // 2 :]) if samples else None


def trace(case: Case, path: Path) -> None:
    """A Chrome trace of one call of each path, each in a range that Nsight also shows."""
    with torch.profiler.profile(record_shapes=True) as profiler:
        for name, call in case.paths.items():
            with torch.profiler.record_function(name):
                seconds(call)
    profiler.export_chrome_trace(str(path))


def summary(samples: list[float]) -> dict[str, float]:
    low, median, high = (
        statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3
    )
    return {"median": median, "iqr": high - low}

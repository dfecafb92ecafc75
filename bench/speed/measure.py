"""Instruments: time, FLOPs, memory, power, traces, and the machine's ceilings."""

import functools
import importlib.util
import math
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import flop_registry

from bench.speed.case import DEVICE, GPU, HALF
from uffc_fast.ops import backends
from uffc_fast.ops.backends.torch import TORCH
from uffc_fast.training.memory import allocator
from uffc_fast.training.memory.tally import Tally


def synchronize() -> None:
    """Wait for the card, if there is one."""
    if GPU:
        torch.cuda.synchronize()


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    """The mean time of `call` over `repeats`, waiting for the card at both ends."""
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


@functools.cache
def ceilings() -> dict[str, float]:
    """FLOP/s of a large convolution in each precision, and bytes a second of a large copy."""
    found, batch = {}, 128 if GPU else 4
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


class _Counter(Tally):
    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


class Peak:
    """The most that the card has held since this was made, beyond what it held then."""

    def __init__(self) -> None:
        if GPU:
            torch.cuda.reset_peak_memory_stats()
            self._before = torch.cuda.memory_allocated()

    def bytes(self) -> int:
        return torch.cuda.max_memory_allocated() - self._before if GPU else 0


def release() -> None:
    """Give back the memory of the paths and graphs that are no longer referred to."""
    if GPU:
        allocator.release(DEVICE)


def room() -> float:
    """The bytes that the card has free."""
    release()
    return torch.cuda.mem_get_info()[0] if GPU else math.inf


def profile(call: Callable[[], object]) -> tuple[float, float]:
    """The FLOPs of one call's library products, and its peak bytes beyond what was allocated."""
    peak = Peak()
    with _Counter() as tally:
        call()
    if GPU:
        return tally.flops, peak.bytes()
    with _Counter() as by_the_library, backends.substituted(TORCH):  # our own would not be seen
        call()
    return by_the_library.flops, tally.peak


def replays_a_graph(call: Callable[[], object]) -> bool:
    """Makes the call, and says whether it replayed a CUDA graph.

    A caller may keep the `replay` that it found at capture, so watch every call from the first.
    """
    replay, replayed = torch.cuda.CUDAGraph.replay, False

    def watched(graph: torch.cuda.CUDAGraph) -> None:
        nonlocal replayed
        replayed = True
        replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", watched):
        call()
    return replayed


def watts(call: Callable[[], object]) -> float | None:
    """The card's power over the second half of 0.6 s of calls; NVML updates slowly."""
    if not GPU or importlib.util.find_spec("pynvml") is None:
        return None
    samples, done = [], threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            samples.append(torch.cuda.power_draw(DEVICE) / 1000)  # through NVML

    thread = threading.Thread(target=sample)
    thread.start()
    end = time.perf_counter() + 0.6
    try:
        while time.perf_counter() < end:
            seconds(call, 4)
    finally:
        done.set()
        thread.join()
    return statistics.mean(samples[len(samples) // 2 :]) if samples else None


def trace(calls: Mapping[str, Callable[[], object]], path: Path) -> None:
    """A Chrome trace of one call of each path, each in a range that Nsight also shows."""
    with torch.profiler.profile(record_shapes=True) as profiler:
        for name, call in calls.items():
            with torch.profiler.record_function(name):
                seconds(call)
    profiler.export_chrome_trace(str(path))


def summary(samples: list[float]) -> dict[str, float]:
    """The median of `samples`, and their interquartile range."""
    low, median, high = (
        statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3
    )
    return {"median": median, "iqr": high - low}

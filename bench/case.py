"""A thing to time: several paths that compute the same, the first of them the baseline."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

import uffc_fast as uf
from uffc_fast.graphs import Graphed
from uffc_fast.hardware import fastest_precision, pick_device
from uffc_fast.ops import backends

Path = Callable[[], Tensor]

DEVICE = pick_device()
GPU = DEVICE.type == "cuda"
HALF = fastest_precision(DEVICE)
# Kernels are timed only where they run natively.
KERNELS = [n for n in backends.KERNEL_BACKENDS if GPU and backends.obstacle(n, DEVICE) is None]
OURS = ["torch", *KERNELS, *["auto"] * GPU]


@dataclass
class Case:
    paths: dict[str, Path]  # the last is what a user gets by default
    tolerance: float  # relative RMS distance of any path's result from the first's
    counted: Path | None = None  # an eager `torch` path, for counting FLOPs and memory
    flops: float = 0  # if there is none
    bytes: float = 0  # the least that must cross the memory bus
    warmup: int = 5 if GPU else 1
    precision: str = HALF


@dataclass(frozen=True)
class Options:
    modes: tuple[str, ...]  # of torch.compile, for the stock paths
    small: bool  # toy sizes, to rehearse the suites


def graphed(path: Path) -> Path:
    """On a GPU every path but the published one is replayed as a CUDA graph."""
    return Graphed(lambda _: path()) if GPU else path


def on(backend: str, path: Path) -> Path:
    def run() -> Tensor:
        with uf.use_backend(backend):
            return path()

    return run

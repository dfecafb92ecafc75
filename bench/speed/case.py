"""A thing to time: several paths that compute the same, and the means to check that they do."""

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

import uffc_fast as uf
from bench.speed import stock
from uffc_fast.graphs import Recorder
from uffc_fast.hardware import fastest_precision, pick_device
from uffc_fast.ops import backends
from uffc_fast.ops.backends import availability

Result = TypeVar("Result")
Tensors = dict[str, Tensor]

DEVICE = pick_device()
GPU = DEVICE.type == "cuda"
HALF = fastest_precision(DEVICE)
# Kernels are timed only where they run natively.
KERNELS = [
    n for n in backends.KERNEL_BACKENDS if GPU and availability.why_unavailable(n, DEVICE) is None
]
OURS = ["torch", *KERNELS, *["auto"] * GPU]  # the last is what a user gets by default

PUBLISHED = "published"
STOCK = "stock-"  # and `eager`, or a mode of torch.compile

_CALLS_BEFORE_CAPTURE = 3  # in which kernels are compiled, chosen and planned


class Shape(NamedTuple):
    """The size of a case: of its images, or of its planes."""

    batch: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.height}x{self.width}"


@dataclass(frozen=True)
class Options:
    """What a case is built from, beside its shape."""

    precision: str = HALF
    modes: tuple[str, ...] = ()  # of torch.compile, for the stock paths
    small: bool = False  # toy networks, to rehearse the suites
    channels: int = 192  # of the unit and the primitives

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    def compilers(self) -> dict[str, stock.Compiler]:
        """One for each compiled stock path."""
        return {STOCK + mode: stock.compiled(mode) for mode in self.modes}


@dataclass(frozen=True)
class Path:
    """One way to compute a case."""

    call: Callable[[], object]  # what is timed
    results: Callable[[], Tensors]  # makes the same calls, and returns all that they computed
    r1_call: Callable[[], object] | None = None  # replaces one `call` in `r1_every`
    r1_every: int = 1
    graphs: bool = GPU  # whether it should end up as a CUDA graph


@dataclass
class Case:
    """Paths are made on demand, so that a small card can hold them one at a time."""

    paths: dict[str, Callable[[], Path]]
    exact: Callable[[], Tensors]  # the results in float32
    rounded: Callable[[], Iterable[Tensors]]  # stock PyTorch's, in the case's precision
    counted: Callable[[], Path] | None = None  # an eager path, for counting FLOPs and memory
    flops: float = 0  # if there is none
    bytes: float = 0  # the least that must cross the memory bus
    # Compiles some parts of the stock paths, if they can be compiled apart.
    compile_parts: Callable[[Collection[str]], None] | None = None


def stateless(compute: Callable[[], Tensors], graphs: bool = GPU) -> Path:
    """A path that is replayed as a CUDA graph, and checked on what the replay itself writes."""
    if not graphs:
        return Path(compute, compute, graphs=False)

    @functools.cache
    def recording() -> tuple[Callable[[], None], Tensors]:
        for _ in range(_CALLS_BEFORE_CAPTURE):
            compute()
        return Recorder(DEVICE).record(compute)

    def call() -> None:
        replay, _ = recording()
        replay()

    def results() -> Tensors:
        _, outputs = recording()
        for tensor in outputs.values():  # or what an earlier call left there would pass
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
        call()
        return {name: tensor.clone() for name, tensor in outputs.items()}

    return Path(call, results, graphs=True)


def on(backend: str, function: Callable[[], Result]) -> Callable[[], Result]:
    """`auto` chooses its kernels at once, as it has in a process that has run for a while."""

    def run() -> Result:
        with uf.use_backend(backend), backends.tuning():
            return function()

    return run

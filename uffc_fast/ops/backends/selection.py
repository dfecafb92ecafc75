"""Which back end is in force. That is process-wide, since autograd runs on threads of its own."""

import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator
from typing import cast

import torch
from torch import Tensor, nn

from uffc_fast.errors import BackendError
from uffc_fast.hardware import pick_device
from uffc_fast.ops.backends import availability
from uffc_fast.ops.backends.auto import Auto, Stage, Workload
from uffc_fast.ops.backends.cpu import CPU, passes
from uffc_fast.ops.backends.protocol import Primitives
from uffc_fast.ops.backends.torch import TORCH
from uffc_fast.ops.backends.verdicts import Verdicts

BACKENDS = ("auto", "reference", "torch", "triton", "cuda")
KERNEL_BACKENDS = ("triton", "cuda")

_current = "auto"
_requests: dict[object, str] = {}  # of the `use_backend` blocks that are open, oldest first
_lock = threading.Lock()
_substitutes: dict[type[Tensor], Primitives] = {}
_workload = Workload()


def _request(ticket: object, name: str | None) -> None:
    """Add a request or withdraw it. The latest holds, in whatever order threads leave theirs."""
    global _current  # noqa: PLW0603
    with _lock:
        if name is None:
            del _requests[ticket]
        else:
            _requests[ticket] = name
        _current = next(reversed(_requests.values()), "auto")


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the enclosed forward passes, and later their backward passes, on one back end.

    Args:
        name: `auto`, `reference`, `torch`, `triton` or `cuda`.

    Raises:
        BackendError: there is no such back end, or it cannot run on this machine.
    """
    if name not in BACKENDS:
        raise BackendError(f"unknown back end {name!r}; choose from {', '.join(BACKENDS)}")
    if name in KERNEL_BACKENDS:
        availability.load(name, pick_device())
    ticket = object()
    _request(ticket, name)
    try:
        yield
    finally:
        _request(ticket, None)


@contextlib.contextmanager
def substituted(substitute: Primitives, tensor_type: type[Tensor] = Tensor) -> Iterator[None]:
    """Inside, the fast path gives tensors of exactly `tensor_type` to `substitute`."""
    _substitutes[tensor_type] = substitute
    try:
        with use_backend("torch"):
            yield
    finally:
        del _substitutes[tensor_type]


@contextlib.contextmanager
def tuning() -> Iterator[None]:
    """Inside, `auto` compiles and tries its kernels at once, however short the job."""
    previous = _workload.tuning
    _workload.tuning = True
    try:
        yield
    finally:
        _workload.tuning = previous


def current() -> str:
    """The name of the back end in force."""
    return _current


def graph_key() -> Hashable:
    """What decides which kernels run. A CUDA graph that was captured under another is out of date.

    Asking counts as work towards `auto`'s next stage, since a replayed graph calls no primitive.
    """
    stage = _workload.tick() if _current == "auto" else Stage.LIBRARY
    return _current, stage


def kernel_key() -> Hashable:
    """It changes whenever some call may go to a kernel that it did not go to before."""
    return _current, _workload.choices


@functools.cache
def _auto(device: torch.device) -> Primitives:
    candidates = functools.partial(availability.candidates, device)
    return cast(Primitives, Auto(candidates, Verdicts.of(device), _workload))


def primitives(x: Tensor, name: str | None = None) -> Primitives:
    """The primitives for tensors like `x`, of the back end `name` or else of the one in force.

    Raises:
        BackendError: a kernel back end was asked for, and cannot take `x`.
    """
    name = name or _current
    if name in KERNEL_BACKENDS:
        if x.dtype == torch.float64:
            raise BackendError(f"the {name} back end has no float64; use torch or reference")
        return availability.load(name, x.device)
    if type(x) in _substitutes:
        return _substitutes[type(x)]
    if name == "auto" and x.is_cuda and x.dtype != torch.float64:
        return _auto(x.device)
    has_memory = type(x) in (Tensor, nn.Parameter)  # a compiler's stand-in has no address
    return CPU if x.is_cpu and has_memory else TORCH


def multiplies_on_cpu(x: Tensor) -> bool:
    """Whether `x` would get the CPU's own products, which even a plain layer gains by."""
    is_on_cpu = x.is_cpu and _current not in KERNEL_BACKENDS and primitives(x) is CPU
    return is_on_cpu and passes.multiplies(x.dtype)

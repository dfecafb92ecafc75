"""Which back end is in force, and whether it can run."""

import contextlib
import functools
import importlib
import os
import shutil
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import cast

import torch
from torch import Tensor

from uffc_fast.errors import BackendError
from uffc_fast.hardware import pick_device
from uffc_fast.ops.auto import Auto, Candidate, Stage, Workload
from uffc_fast.ops.primitives import Primitives
from uffc_fast.ops.torch_primitives import TORCH
from uffc_fast.ops.verdicts import Verdicts

BACKENDS = ("auto", "reference", "torch", "triton", "cuda")
KERNEL_BACKENDS = ("triton", "cuda")
_OLDEST_CARD = 75  # T4 and RTX 20

# Process-wide, since autograd recomputes blocks on threads of its own.
_current = "auto"
_requests: dict[object, str] = {}
_lock = threading.Lock()
_library: Primitives = TORCH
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
    """Run the enclosed forward passes, and later their backward passes, on one back end."""
    if name not in BACKENDS:
        raise BackendError(f"unknown back end {name!r}; choose from {', '.join(BACKENDS)}")
    if name in KERNEL_BACKENDS:
        _load(name, pick_device())
    ticket = object()
    _request(ticket, name)
    try:
        yield
    finally:
        _request(ticket, None)


@contextlib.contextmanager
def standing_in(substitute: Primitives) -> Iterator[None]:
    """Run the fast path on other primitives than `torch`'s."""
    global _library  # noqa: PLW0603
    _library = substitute
    try:
        with use_backend("torch"):
            yield
    finally:
        _library = TORCH


@contextlib.contextmanager
def tuning() -> Iterator[None]:
    """Inside, `auto` compiles and tries its kernels at once, however short the job."""
    previous, _workload.tuning = _workload.tuning, True
    try:
        yield
    finally:
        _workload.tuning = previous


def current() -> str:
    return _current


def selection() -> tuple[str, Stage]:
    """What decides which kernels run. A graph that was captured under another is out of date.

    Asking counts as work towards `auto`'s next stage, since a replayed graph calls no primitive.
    """
    return _current, _workload.tick() if _current == "auto" else Stage.LIBRARY


def capability(device: torch.device) -> int:
    """A card's architecture, such as 86. The interpreter and the host build stand for that one."""
    if device.type != "cuda":
        return 86
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def extension() -> ModuleType:
    return importlib.import_module("uffc_fast._cuda")


def _triton_obstacle(device: torch.device) -> str | None:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA GPU, or TRITON_INTERPRET=1"
    if capability(device) < _OLDEST_CARD:
        return (
            f"this card is sm_{capability(device)}, and the kernels need sm_{_OLDEST_CARD} or later"
        )
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        return "Triton needs a C compiler, and none is on the PATH"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python.h: install Python's development headers"
    return None


def obstacle(name: str, device: torch.device) -> str | None:
    """Why a back end cannot run on a device, or None if it can."""
    if name == "cuda":
        try:
            module = extension()
        except ImportError as error:
            return f"the extension is not built ({error}); reinstall with nvcc on the PATH"
        if device.type != module.device_type:
            return "it needs an NVIDIA GPU"
        return _triton_obstacle(device) or module.obstacle(device.index or 0) or None
    return _triton_obstacle(device) if name == "triton" else None


@functools.cache
def _load(name: str, device: torch.device) -> Primitives:
    if reason := obstacle(name, device):
        raise BackendError(f"the {name} back end cannot run on {device}: {reason}")
    from uffc_fast.ops.kernel_primitives import KernelPrimitives

    return KernelPrimitives(extension() if name == "cuda" else None, capability(device))


def candidates(device: torch.device) -> dict[str, Candidate]:
    """What `auto` chooses among on a device, besides `torch`."""
    if obstacle("triton", device):
        return {}
    from uffc_fast.ops.kernel_primitives import variants

    return dict(variants(None if obstacle("cuda", device) else extension(), capability(device)))


@functools.cache
def _auto(device: torch.device) -> Primitives:
    auto = Auto(functools.partial(candidates, device), Verdicts.of(device), _workload)
    return cast(Primitives, auto)


def primitives(name: str, x: Tensor) -> Primitives:
    """The primitives that back end `name` uses for tensors like `x`."""
    if name in KERNEL_BACKENDS:
        if x.dtype == torch.float64:
            raise BackendError(f"the {name} back end has no float64; use torch or reference")
        return _load(name, x.device)
    if name == "auto" and x.is_cuda and x.dtype != torch.float64:
        return _auto(x.device)
    return _library

"""How much memory a run may take, and holding a card's allocator to that."""

import contextlib
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

GIB = 2**30
# What no tensor shows. On a GPU: the context and kernels; on the CPU: Python and the libraries.
RUNTIME = 0.7 * GIB
# What a step needs however small it is: cuBLAS's workspaces, and `_OVERSHOOT`.
WORKSPACE = 0.1 * GIB
# Workspaces of cuDNN, cuFFT or oneDNN and the allocator's gaps, as a share of a step's tensors.
MARGIN = 0.12
# The same where a card's memory comes in segments of fixed size, whose gaps cannot be joined.
FRAGMENTED_MARGIN = 0.35

_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_PROBE_BYTES = 1 << 25
# Expandable segments grow by pages of 20 MiB, and so can pass the cap by one at either end.
_OVERSHOOT = 40 * 2**20

# glibc's `mallopt` parameters; the largest block that it keeps by itself, and under a budget.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_GLIBC_KEEPS, _HEAP_KEEPS = 32 * 2**20, 4 * 2**20


class Budget(NamedTuple):
    """What a run may take, and the share that a plan adds to its tensors."""

    bytes: float  # for the whole run, `RUNTIME` included
    margin: float = MARGIN


def _host_bytes() -> float:
    """All of it, not what is free, so that a resumed run makes the same choice."""
    if not hasattr(os, "sysconf"):
        return float("inf")
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / sharing


@contextlib.contextmanager
def _lean_heap() -> Iterator[None]:
    """Inside, a large tensor's memory goes back to the system when it is freed.

    glibc would keep it for reuse, in a heap whose gaps pass 0.8 GiB in a run at 2048 px.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _HEAP_KEEPS)
    try:
        yield
    finally:
        mallopt(_MMAP_THRESHOLD, _GLIBC_KEEPS)
        mallopt(_TRIM_THRESHOLD, 2 * _GLIBC_KEEPS)


def _allocator_settings() -> dict[str, object]:
    """Empty for `cudaMallocAsync`, which has none to show."""
    if torch.cuda.get_allocator_backend() != "native":
        return {}
    return dict(torch.cuda.memory._snapshot()["allocator_settings"])


def _configure(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


def _expands(device: torch.device) -> bool:
    """Some drivers accept the setting and then fail to map memory."""
    try:
        torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=device)
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def _expandable_segments(device: torch.device) -> Iterator[bool]:
    """Switch them on, unless the user has configured the allocator. Yields whether they are on."""
    settings = _allocator_settings()
    configured = any(os.environ.get(name) or settings.get(name) for name in _SETTINGS)
    if configured or sys.platform != "linux":
        yield bool(settings.get("expandable_segments")) and sys.platform == "linux"
        return
    _configure("expandable_segments:True")
    try:
        works = _expands(device)
        if not works:
            _configure("expandable_segments:False")
        yield works
    finally:
        _configure("expandable_segments:False")
        _configure("")  # or the next run would take that for the user's own


@contextlib.contextmanager
def limited(device: torch.device, gib: float | None) -> Iterator[Budget]:
    """The budget of a run that asks for `gib`, or for all there is. Enter it before the networks.

    A card's allocator is capped until the exit, even with no `gib`: past the card's own memory,
    Windows and WSL would spill to the host's and crawl, and no leaner setting would be tried.
    """
    asked = float("inf") if gib is None else gib * GIB
    if device.type != "cuda":
        with contextlib.nullcontext() if gib is None else _lean_heap():
            yield Budget(_host_bytes() if gib is None else asked)
        return
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    others = torch.cuda.memory_allocated(device)  # the caller's own tensors
    cached = torch.cuda.memory_reserved(device) - others
    fraction = torch.cuda.get_per_process_memory_fraction(device)
    # The context exists by now, and is about half of RUNTIME.
    budget = min(asked, free + cached + RUNTIME / 2, total, fraction * total - others + RUNTIME)
    with _expandable_segments(device) as expandable:
        cap = max(0.0, budget - RUNTIME - _OVERSHOOT) + others
        torch.cuda.set_per_process_memory_fraction(min(fraction, cap / total), device)
        try:
            yield Budget(budget, MARGIN if expandable else FRAGMENTED_MARGIN)
        finally:
            torch.cuda.set_per_process_memory_fraction(fraction, device)


def release(device: torch.device) -> None:
    """Give back what the allocator keeps, for the libraries that allocate on their own."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()

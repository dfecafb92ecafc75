"""The device, and the precisions that it runs well."""

import logging
import sys
from typing import Literal

import torch

from uffc_fast import cards
from uffc_fast.errors import InputError, UffcError

_log = logging.getLogger("uffc_fast")

Precision = Literal["float32", "bfloat16", "float16"]

# A full card also fails inside the libraries, which then have no room for a workspace or a plan.
_OUT_OF_MEMORY = (
    "out of memory",
    "allocate memory",
    "unable to find an engine",
    "CUFFT_INTERNAL_ERROR",
    "ALLOC_FAILED",
    "ALLOCATION_FAILED",
)


def pick_device(name: str | None = None) -> torch.device:
    """The device called `name`; by default a GPU, if PyTorch can use one.

    Raises:
        InputError: there is no such device, or it cannot compute.
    """
    if name in (None, "auto"):
        name = "cuda" if cards.usable() else "cpu"
    elif str(name).startswith("meta"):
        raise InputError(f"cannot use device {name!r}: it computes nothing")
    elif str(name).startswith("cuda") and (fault := cards.fault()):
        raise InputError(f"cannot use device {name!r}: {fault}")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from error


def describe(device: torch.device) -> str:
    """`device` in words: a card's name and memory, or the CPU's instructions and threads."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.1f} GiB)"
    if device.type == "cpu":
        return f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    return str(device)


def announce(device: torch.device, more: str = "") -> None:
    """Name the device of a job, with `more` on that line, and say why an NVIDIA card is idle."""
    _log.info("Device: %s%s", describe(device), more)
    if device.type == "cpu" and (fault := cards.fault()):
        _log.warning("Running on the CPU: %s.", fault)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that memory is full, in PyTorch's words or in a library's."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    library_error = isinstance(error, RuntimeError) and not isinstance(error, UffcError)
    return library_error and any(sign in str(error) for sign in _OUT_OF_MEMORY)


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device is going into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def fastest_precision(device: torch.device) -> Precision:
    """The half precision that `device` has instructions for, or else float32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major >= 8:
            return "bfloat16"
        return "float16" if major == 7 else "float32"
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bfloat16"
    return "float32"


def resolve_precision(
    setting: Literal["auto", Precision], device: torch.device | None
) -> Precision:
    """`setting`, or for `auto` the fastest on `device`. None stands for any card from sm_80 on."""
    if setting != "auto":
        return setting
    return "bfloat16" if device is None else fastest_precision(device)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """A context in which `device` computes in `precision`. For float32 it turns autocast off."""
    half = torch.float16 if precision == "float16" else torch.bfloat16
    # A cached cast would outlive a CUDA graph's capture, and hold memory for a whole step.
    return torch.autocast(device.type, half, enabled=precision != "float32", cache_enabled=False)


def peak_memory(device: torch.device) -> int:
    """Bytes: the allocator's peak on a GPU, the process's on the CPU (0 on Windows)."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024

"""The device, and the precisions that it runs well."""

import sys
from typing import Literal

import torch

from uffc_fast.errors import InputError

Precision = Literal["float32", "bfloat16", "float16"]


def pick_device(name: str | None = None) -> torch.device:
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from error


def fastest_precision(device: torch.device) -> Precision:
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return "bfloat16" if major >= 8 else "float16" if major == 7 else "float32"
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bfloat16"
    return "float32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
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

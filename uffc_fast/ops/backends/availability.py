"""Whether the kernel back ends can run on a device, and loading them if they can."""

import functools
import importlib
import os
import shutil
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

from uffc_fast.errors import BackendError
from uffc_fast.ops.backends.auto import Candidate
from uffc_fast.ops.backends.protocol import Primitives

_OLDEST_CARD = 75  # T4 and RTX 20
_EMULATED_CARD = 86  # what the interpreter and the host build stand for


def capability(device: torch.device) -> int:
    """The architecture of a card, such as 86 for sm_86."""
    if device.type != "cuda":
        return _EMULATED_CARD
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def extension() -> ModuleType:
    """The module built from csrc/. Raises `ImportError` if it was not built."""
    return importlib.import_module("uffc_fast._cuda")


def _why_no_triton(device: torch.device) -> str | None:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA GPU, or TRITON_INTERPRET=1"
    if (card := capability(device)) < _OLDEST_CARD:
        return f"this card is sm_{card}, and the kernels need sm_{_OLDEST_CARD} or later"
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        return "Triton needs a C compiler, and none is on the PATH"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python.h: install Python's development headers"
    return None


def _why_no_extension(device: torch.device) -> str | None:
    try:
        module = extension()
    except ImportError as error:
        return f"the extension is not built ({error}); reinstall with nvcc on the PATH"
    if device.type != module.device_type:
        return "it needs an NVIDIA GPU"
    return _why_no_triton(device) or module.why_unavailable(device.index or 0) or None


def why_unavailable(name: str, device: torch.device) -> str | None:
    """Why the back end `name` cannot run on `device`, or None if it can."""
    if name == "triton":
        return _why_no_triton(device)
    if name == "cuda":
        return _why_no_extension(device)
    return None


@functools.cache
def load(name: str, device: torch.device) -> Primitives:
    """The primitives of `triton` or `cuda` on `device`. Raises `BackendError` if it cannot run."""
    if reason := why_unavailable(name, device):
        raise BackendError(f"the {name} back end cannot run on {device}: {reason}")
    from uffc_fast.ops.backends.kernels import KernelPrimitives

    return KernelPrimitives(extension() if name == "cuda" else None, capability(device))


def candidates(device: torch.device) -> dict[str, Candidate]:
    """What `auto` chooses among on `device`, besides `torch`, by name."""
    if why_unavailable("triton", device):
        return {}
    from uffc_fast.ops.backends.kernels import variants

    built = None if why_unavailable("cuda", device) else extension()
    return dict(variants(built, capability(device)))

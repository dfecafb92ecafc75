"""What runs on this machine, in words."""

import importlib.metadata
import platform

import torch

from uffc_fast import __version__, cards
from uffc_fast.hardware import describe, fastest_precision
from uffc_fast.ops.backends.auto import FAVOURITES_AFTER
from uffc_fast.ops.backends.availability import why_unavailable
from uffc_fast.ops.backends.cpu import passes
from uffc_fast.ops.backends.selection import KERNEL_BACKENDS
from uffc_fast.ops.backends.verdicts import Verdicts


def machine(device: torch.device) -> dict[str, str]:
    """The versions of the libraries and the name of `device`, which go with any measurement."""
    triton = next((d.version for d in importlib.metadata.distributions(name="triton")), "none")
    return {
        "versions": f"uffc-fast {__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Triton {triton}",
        "device": describe(device),
    }


def diagnose(device: torch.device) -> dict[str, str]:
    """The rows of `uffc doctor`: which back ends run on `device`, and what `auto` has chosen."""
    found = machine(device) | {"training precision": fastest_precision(device)}
    if fault := cards.fault():
        found["NVIDIA card"] = fault
    found |= dict.fromkeys(("reference", "torch"), "can run")
    if device.type == "cpu":
        found["CPU passes"] = (
            "in use" if passes.module() else "not in use: they need AVX2, Linux, and g++ at install"
        )
    reasons = {name: why_unavailable(name, device) for name in KERNEL_BACKENDS}
    found |= {name: f"cannot run: {why}" if why else "can run" for name, why in reasons.items()}
    if device.type != "cuda" or all(reasons.values()):
        return found | {"auto": "uses torch, since no kernel runs natively on this device"}
    verdicts = Verdicts.of(device)
    found["auto"] = (
        f"uses torch until a kernel has agreed with it and won, which is tried after "
        f"{FAVOURITES_AFTER:.0f} s of work; {len(verdicts.known)} verdicts are in {verdicts.path}"
    )
    return found | {
        kind: f"{winner} ({why})" for kind, (winner, why) in sorted(verdicts.known.items())
    }

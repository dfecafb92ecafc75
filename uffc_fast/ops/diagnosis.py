"""What runs on this machine, in words."""

import importlib.metadata
import platform

import torch

from uffc_fast import __version__, cards
from uffc_fast.hardware import describe, fastest_precision
from uffc_fast.ops import backends
from uffc_fast.ops.auto import TRY_AFTER
from uffc_fast.ops.verdicts import Verdicts


def machine(device: torch.device) -> dict[str, str]:
    triton = next((d.version for d in importlib.metadata.distributions(name="triton")), "none")
    return {
        "versions": f"uffc-fast {__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Triton {triton}",
        "device": describe(device),
    }


def diagnose(device: torch.device) -> dict[str, str]:
    found = machine(device) | {"training precision": fastest_precision(device)}
    if fault := cards.fault():
        found["NVIDIA card"] = fault
    found |= dict.fromkeys(("reference", "torch"), "can run")
    obstacles = {name: backends.obstacle(name, device) for name in backends.KERNEL_BACKENDS}
    found |= {name: f"cannot run: {why}" if why else "can run" for name, why in obstacles.items()}
    if device.type != "cuda" or all(obstacles.values()):
        return found | {"auto": "uses torch, since no kernel runs natively on this device"}
    verdicts = Verdicts.of(device)
    found["auto"] = (
        f"uses torch until a kernel has agreed with it and won, which is tried after "
        f"{TRY_AFTER:.0f} s of work; {len(verdicts.known)} verdicts are in {verdicts.path}"
    )
    return found | {
        kind: f"{winner} ({why})" for kind, (winner, why) in sorted(verdicts.known.items())
    }

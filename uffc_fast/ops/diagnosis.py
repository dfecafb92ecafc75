"""What runs on this machine, in words."""

import importlib.metadata
import platform

import torch

from uffc_fast import __version__
from uffc_fast.hardware import fastest_precision
from uffc_fast.ops import backends
from uffc_fast.ops.auto import Verdicts


def machine(device: torch.device) -> dict[str, str]:
    triton = next((d.version for d in importlib.metadata.distributions(name="triton")), "none")
    name = f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        name = f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)"
    return {
        "versions": f"uffc-fast {__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Triton {triton}",
        "device": name if device.type in ("cpu", "cuda") else str(device),
    }


def diagnose(device: torch.device) -> dict[str, str]:
    found = machine(device) | {"training precision": fastest_precision(device)}
    found |= dict.fromkeys(("reference", "torch"), "can run")
    obstacles = {name: backends.obstacle(name, device) for name in backends.KERNEL_BACKENDS}
    found |= {name: f"cannot run: {why}" if why else "can run" for name, why in obstacles.items()}
    if device.type != "cuda" or all(obstacles.values()):
        return found | {"auto": "uses torch, since no kernel runs natively on this device"}
    verdicts = Verdicts.of(device)
    found["auto"] = (
        "uses torch until a kernel has agreed with it and won, which training tries at once; "
        f"{len(verdicts.known)} verdicts are in {verdicts.path}"
    )
    return found | {
        kind: f"{winner} ({why})" for kind, (winner, why) in sorted(verdicts.known.items())
    }

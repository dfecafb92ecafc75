"""Whether PyTorch can use this machine's NVIDIA card and, if not, why."""

import functools
import os
import re
import subprocess
import warnings
from pathlib import Path

import torch

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
_BUILDS = "https://pytorch.org/get-started/locally"


def _too_old() -> str | None:
    """PyTorch counts a card that it has no code for, and fails at the first operation on it."""
    major, minor = torch.cuda.get_device_capability()
    architectures = " ".join(torch.cuda.get_arch_list())
    built = [int(number) for number in re.findall(r"sm_(\d+)", architectures)]
    if not built or 10 * major + minor >= min(built):
        return None
    return (
        f"the {torch.cuda.get_device_name()} is sm_{major}{minor}, and this PyTorch needs "
        f"sm_{min(built)} or later. Install a build for an older CUDA from {_BUILDS}"
    )


def usable() -> bool:
    """Whether there is a card that this PyTorch can run on."""
    with warnings.catch_warnings(action="ignore"):  # `fault` says it better
        return torch.cuda.is_available() and _too_old() is None


def _from_the_driver() -> tuple[str, str] | None:
    """The first card's name and the driver's version."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.match(r"(?P<name>.+), (?P<driver>\d[\d.]*)", answer.stdout)
    return (found["name"], found["driver"]) if found else None


def _major(version: str) -> int:
    major, *_ = version.split(".")
    return int(major)


def _on_the_bus() -> bool:
    """Whether the PCI bus has an NVIDIA card, with or without a driver."""
    return any(
        vendor.read_text().strip() == _NVIDIA
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


@functools.cache
def fault() -> str | None:
    """Why a card that is present cannot be used, and the remedy. None if all is as intended."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or usable():
        return None
    if torch.cuda.is_available():
        return _too_old()
    card = _from_the_driver()
    if card is None:
        if not _on_the_bus():
            return None
        return (
            "there is an NVIDIA card, but no driver answers. Install NVIDIA's driver and restart, "
            "or start the container with --gpus all"
        )
    name, driver = card
    if torch.version.cuda is None:
        return (
            f"PyTorch {torch.__version__} was built without CUDA, so it cannot use the {name}. "
            f"Run `pip uninstall torch`, and install a CUDA build from {_BUILDS}"
        )
    needed = _OLDEST_DRIVER.get(_major(torch.version.cuda), 0)
    if _major(driver) < needed:
        return (
            f"the {name} has driver {driver}, and PyTorch for CUDA {torch.version.cuda} needs "
            f"{needed} or later. Update the driver, or install a build for an older CUDA from "
            f"{_BUILDS}"
        )
    return (
        f"PyTorch cannot start CUDA {torch.version.cuda} on the {name} with driver {driver}. "
        "Check CUDA_VISIBLE_DEVICES, and restart the machine if the driver was just updated"
    )

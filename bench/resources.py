"""Compile the kernels for real cards, with no card, and report what they use.

    python -m bench.resources 80 86 89 90 120 [--all-types]

Triton runs under a stand-in driver and compiles each launch of a real forward and backward pass
instead of running it. The exit status is 1 if a kernel spills, needs more shared memory than the
card has, or has a product without tensor-core instructions or asynchronous copies.
"""

import argparse
import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import uffc_fast as uf
from uffc_fast.models.units import FourierUnit
from uffc_fast.ops import backends, kernel_primitives
from uffc_fast.ops.primitives import Window

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most that one block may have
_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
_CSRC = Path(__file__).parents[1] / "csrc"


class Usage(NamedTuple):
    name: str
    registers: int
    stack: int
    shared: int
    ptx: str

    def faults(self, architecture: int) -> list[str]:
        product = "product" in self.name
        checks = {
            "spills": self.stack > 0,
            "too much shared memory": self.shared > SHARED_KIB[architecture] * 1024,
            "no tensor cores": product and not re.search(r"mma\.sync|wgmma", self.ptx),
            "no pipelining": product and "cp.async" not in self.ptx,
        }
        return [fault for fault, found in checks.items() if found]


def _registers_and_stack(cubin: bytes) -> list[tuple[str, int, int]]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        text = subprocess.check_output([_TOOLS / "cuobjdump", "-res-usage", file.name], text=True)
    found = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", text)
    return [(name, int(registers), int(stack)) for name, registers, stack in found]


@contextlib.contextmanager
def compiling(architecture: int) -> Iterator[dict[str, Any]]:
    """Inside, the `triton` back end takes CPU tensors, and collects kernels by their hash."""
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    driver.get_current_device.return_value = architecture  # Triton caches kernels by device
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def only_compile(self: Any, *args: Any, **kwargs: Any) -> None:
        kernel = run(self, *args, **kwargs | {"warmup": True})
        compiled[kernel.hash] = kernel

    with (
        mock.patch.object(triton.JITFunction, "run", only_compile),
        mock.patch.object(backends, "obstacle", return_value=None),
        uf.use_backend("triton"),
    ):
        yield compiled


def _both_ways(module: torch.nn.Module, dtype: torch.dtype, batch: int, *size: int) -> None:
    x = torch.zeros(batch, 192, *size, dtype=dtype, requires_grad=True)
    module(x).sum().backward()


def _everything(dtype: torch.dtype, batch: int, *size: int) -> None:
    for unit in (
        uf.UnbiasedFourierUnit(192),
        uf.UnbiasedFourierUnit(192, range_kernel=1),
        FourierUnit(192),
    ):
        _both_ways(unit, dtype, batch, *size)
    x = torch.zeros(batch, *size, 8, dtype=dtype)
    kernels = backends.primitives("triton", x, True)
    kernels.gate(x, kernels.relu_signs(x, x)[1])


def _dilated_convolution(dtype: torch.dtype) -> None:
    x, window = torch.zeros(1, 32, 17, 384, dtype=dtype), Window(dilation=2, rolled=True)
    kernels, weight = backends.primitives("triton", x, True), torch.zeros(384, 385, 3, 3)
    kernels.convolve(x, weight, torch.zeros(32, 17), window, False)
    kernels.convolve_backward(x, x, weight, torch.zeros(32, 17), window, True, True)


def triton_usage(architecture: int, all_types: bool) -> Iterator[Usage]:
    with compiling(architecture) as compiled:
        _everything(torch.bfloat16, 1, 32, 32)
        first = len(compiled)
        _everything(torch.bfloat16, 3, 37, 49)
        if len(compiled) != first:
            raise SystemExit("a new image size compiled a kernel")
        for dtype, tf32 in [(torch.float16, False), (torch.float32, False), (torch.float32, True)]:
            with mock.patch.object(kernel_primitives, "allows_tf32", return_value=tf32):
                if all_types:
                    _everything(dtype, 1, 32, 32)
                elif architecture in (86, 90):  # the least shared memory; other instructions
                    _dilated_convolution(dtype)
    for kernel in compiled.values():
        ((_, registers, stack),) = _registers_and_stack(kernel.asm["cubin"])
        kind = next(iter(kernel.src.signature.values())).strip("*")
        yield Usage(
            f"{kernel.name} {kind}", registers, stack, kernel.metadata.shared, kernel.asm["ptx"]
        )


def cuda_usage(architecture: int) -> Iterator[Usage]:
    for source in sorted(_CSRC.glob("*.cu")):
        with tempfile.TemporaryDirectory() as folder:
            command = ["nvcc", "-std=c++17", f"-arch=sm_{architecture}", "-cubin", "--keep"]
            subprocess.run([*command, str(source)], cwd=folder, check=True)
            entries = Path(folder, f"{source.stem}.ptx").read_text().split(".entry ")
            for name, registers, stack in _registers_and_stack(
                Path(folder, f"{source.stem}.cubin").read_bytes()
            ):
                ptx = next(entry for entry in entries if entry.startswith(name))
                # Launches ask for 48 KiB at most; the host build refuses more.
                yield Usage(source.name, registers, stack, 48 * 1024, ptx)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("architectures", type=int, nargs="+", choices=SHARED_KIB)
    parser.add_argument("--all-types", action="store_true", help="every kernel in every type")
    args = parser.parse_args()
    failed = False
    for architecture in args.architectures:
        usages = list(triton_usage(architecture, args.all_types))
        usages += cuda_usage(architecture) if shutil.which("nvcc") else []
        for usage in usages:
            faults = usage.faults(architecture)
            failed |= bool(faults)
            print(
                f"sm_{architecture} {usage.name:24} {usage.registers:3} registers "
                f"{usage.shared / 1024:3.0f} KiB shared  {', '.join(faults) or 'ok'}"
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Compile the kernels for real cards, with no card, and report what they use.

    python -m bench.resources 75 80 86 89 90 120 [--all-types] [--only triton|cuda]

Triton runs under a stand-in driver and compiles each launch of a real forward and backward pass
instead of running it. The exit status is 1 if a kernel spills, needs more shared memory than the
card has, or has a product without tensor-core instructions or loads that overlap them. It is 3 if
nothing was wrong but the .cu files could not be checked, for want of nvcc.
"""

import argparse
import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import uffc_fast as uf
from uffc_fast.kernels import tables, winograd
from uffc_fast.kernels.problem import TILINGS
from uffc_fast.models.units import FourierUnit
from uffc_fast.ops import backends
from uffc_fast.ops.backends import availability, counts, variant
from uffc_fast.ops.backends import kernels as kernel_primitives
from uffc_fast.ops.backends.protocol import Epilogue, Geometry
from uffc_fast.ops.constants import constant

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most that a block may have
FAULTY, INCOMPLETE = 1, 3
_CUDA_TYPES = {  # by the template argument in a kernel's mangled name
    "ArithmeticI13__nv_bfloat16": "bf16",
    "ArithmeticI6__half": "fp16",
    "ArithmeticIfLb0": "tf32",
    "ArithmeticIfLb1": "fp32",
}
_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
_CSRC = Path(__file__).parents[1] / "csrc"


class Usage(NamedTuple):
    """What one compiled kernel uses."""

    name: str
    registers: int  # of a thread
    stack: int  # bytes; any means that it spills
    shared: int  # bytes
    ptx: str

    def overlaps_loads(self, architecture: int) -> bool:
        """Whether its loads run beside its products, on `architecture` (80 for sm_80)."""
        if architecture >= 80:
            return "cp.async" in self.ptx
        # Through registers: in the main loop, the next step's loads come before all the products.
        *_, loop = self.ptx.rpartition("bar.sync")
        return 0 <= loop.rfind("ld.global.nc.v4") < loop.find("mma.sync")

    def faults(self, architecture: int) -> list[str]:
        """What would make it slow, or unable to launch, on `architecture`."""
        product = "product" in self.name
        checks = {
            "spills": self.stack > 0,
            "too much shared memory": self.shared > SHARED_KIB[architecture] * 1024,
            "no tensor cores": product and not re.search(r"mma\.sync|wgmma", self.ptx),
            "no pipelining": product and not self.overlaps_loads(architecture),
        }
        return [fault for fault, found in checks.items() if found]


def _listing(cubin: bytes) -> list[tuple[str, int, int, int]]:
    """Each kernel's name, registers, and bytes of stack and of static shared memory."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        text = subprocess.check_output([_TOOLS / "cuobjdump", "-res-usage", file.name], text=True)
    found = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", text)
    if not found:
        raise SystemExit(f"cuobjdump listed no kernel:\n{text}")
    return [(name, int(regs), int(stack), int(shared)) for name, regs, stack, shared in found]


def _shapes_only(primitive: Callable[..., object]) -> Callable[..., object]:
    """What the kernels leave to the library has nothing to compile, and is slow on a CPU."""

    def call(*args: object, **kwargs: object) -> object:
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        result = primitive(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda t: torch.zeros_like(t, device="cpu"), result)

    return call


@contextlib.contextmanager
def compiling(architecture: int) -> Iterator[dict[str, CompiledKernel]]:
    """Inside, the `triton` back end takes CPU tensors, and compiles for `architecture`.

    Yields the kernels compiled so far, by their hash.
    """
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, warp_size=32)
    driver.get_current_device.return_value = architecture  # Triton caches kernels by device
    triton.runtime.driver.set_active(driver)
    compiled = {}
    run = triton.JITFunction.run

    def only_compile(self: triton.JITFunction, *args: object, **kwargs: object) -> None:
        kernel = run(self, *args, **kwargs | {"warmup": True})
        compiled[kernel.hash] = kernel

    library = kernel_primitives._CUDNN
    availability.load.cache_clear()  # its primitives are made for one architecture
    with (
        mock.patch.object(triton.JITFunction, "run", only_compile),
        mock.patch.object(availability, "why_unavailable", return_value=None),
        mock.patch.object(availability, "capability", return_value=architecture),
        mock.patch.object(torch, "bmm", _shapes_only(torch.bmm)),
        mock.patch.object(F, "linear", _shapes_only(F.linear)),
        mock.patch.object(library, "product", _shapes_only(library.product)),
        mock.patch.object(library, "product_backward", _shapes_only(library.product_backward)),
        uf.use_backend("triton"),
    ):
        yield compiled


def _fullest_epilogues(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> None:
    kernels = backends.primitives(x, "triton")
    zero_padded = Geometry(dilation=2, zero_padded=True)
    _, signs = kernels.convolve_with_signs(x, weight, zero_padded, Epilogue(bias, x, relu=True))
    kernels.convolve(x, weight, None, zero_padded, Epilogue(addend=x, gate=signs))
    kernels.convolve(x, weight, None, Geometry(), Epilogue(bias, x, relu=True, residual=x))
    kernels.gate(x, signs, factor=torch.ones(()), addend=x)


def _by_winograd(wanted: bool) -> contextlib.AbstractContextManager[object]:
    """Whatever the counts would choose."""
    return mock.patch.object(counts, "favour_winograd", return_value=wanted)


def _everything(dtype: torch.dtype, batch: int = 1, height: int = 32, width: int = 32) -> None:
    """Launch every kernel: each unit forward and backward, and the fullest epilogues."""
    for unit in (
        uf.UnbiasedFourierUnit(192),
        uf.UnbiasedFourierUnit(192, range_kernel=1),
        FourierUnit(192),
    ):
        x = torch.zeros(batch, 192, height, width, dtype=dtype, requires_grad=True)
        for longest in (0, tables.LONGEST_SIDE):
            with _by_winograd(False), mock.patch.object(tables, "LONGEST_SIDE", longest):
                unit.plus_input(x).sum().backward()
    x = torch.zeros(batch, height, width, 128, dtype=dtype)
    weight, bias = torch.zeros(128, 128, 3, 3, dtype=dtype), torch.zeros(128, dtype=dtype)
    kernels, capability = backends.primitives(x, "triton"), availability.capability(x.device)
    with _by_winograd(False):
        _fullest_epilogues(x, weight, bias)
    with _by_winograd(True):
        _fullest_epilogues(x, weight, bias)
        _dilated_convolution(dtype)
        widest = torch.zeros(batch, height, width, winograd.MOST_CHANNELS, dtype=dtype)
        kept = constant(torch.zeros(128, winograd.MOST_CHANNELS, 3, 3, dtype=dtype))
        kernels.convolve(widest, kept, None, Geometry(), Epilogue(bias, x, relu=True, residual=x))
        local, global_ = x, widest[..., 128:].contiguous()
        weights = [
            constant(torch.zeros(n, k, 3, 3, dtype=dtype)) for n, k in ((512, 128), (128, 384))
        ]
        folded = Epilogue(bias, relu=True, residual=x)
        kernels.convolve_pair(local, weights[0], global_, weights[1], Geometry(), folded)
        kernels.convolve_backward(
            x, x, weights[0], None, Geometry(), Epilogue(addend=x), more=global_
        )
        four_taps, padded = torch.zeros(512, 512, 4, 4), Geometry(zero_padded=True)
        judged = kernels.convolve(widest, four_taps, None, padded)
        kernels.convolve_backward(judged, widest, four_taps, None, padded)
    tokens, dense = (
        torch.zeros(batch * height * width, 768, dtype=dtype),
        torch.zeros(768, 768, dtype=dtype),
    )
    for tiling in TILINGS:
        tiled = kernel_primitives.KernelPrimitives(None, capability, tiling)
        tiled.linear(tokens, dense, dense[0], residual=tokens)
        tiled.linear_gelu(tokens, dense, dense[0], keep_input=True)
        tiled.linear_backward(tokens, dense, gelu_input=tokens)
        tiled.linear_backward(tokens, dense.repeat(3, 1), None, more=[tokens, tokens])
    picture, stem = x[..., :4].contiguous(), torch.zeros(64, 4, 7, 7, dtype=dtype)
    kernels.convolve_with_signs(picture, stem, Geometry(), Epilogue(bias[:64], relu=True))
    half_sums = kernel_primitives.KernelPrimitives(None, capability, variant.HALF_SUMS)
    half_sums.convolve(x.half(), weight.half(), None, Geometry())
    _with_norms(x, picture, stem)
    kernels.convolve(x, weight[:, :, :1, :1].contiguous().transpose(0, 1), None, Geometry())
    kernels.difference(x, x)
    strided = Geometry(stride=2)
    halved = kernels.convolve(x, weight, None, strided, Epilogue(bias, relu=True))
    kernels.convolve(halved, weight, None, Geometry(transposed=True), Epilogue(bias, relu=True))
    kernel_primitives._CUDNN.convolve(x, weight, None, strided, Epilogue(bias, relu=True))
    kernels.convolve_backward(halved, x, weight, None, strided, Epilogue(addend=x))


def _with_norms(x: torch.Tensor, picture: torch.Tensor, stem: torch.Tensor) -> None:
    kernels, channels = backends.primitives(x, "triton"), x.shape[-1]
    pointwise, wide = (torch.zeros(channels, channels, side, side) for side in (1, 3))
    for image, weight, geometry, epilogue in (
        (x, pointwise, Geometry(), Epilogue(addend=x)),
        (x, wide, Geometry(transposed=True), Epilogue()),
        (picture, stem, Geometry(), Epilogue()),
    ):
        gain = torch.zeros(len(weight))
        kernels.convolve_with_norm(image, weight, geometry, epilogue, gain, gain, 1e-5, None)


def _dilated_convolution(dtype: torch.dtype) -> None:
    x = torch.zeros(1, 32, 17, 384, dtype=dtype)
    weight = torch.zeros(384, 385, 3, 3)
    position = torch.zeros(32, 17)
    geometry = Geometry(dilation=2, rolled=True)
    kernels = backends.primitives(x, "triton")
    kernels.convolve(x, weight, position, geometry)
    kernels.convolve_backward(x, x, weight, position, geometry, Epilogue(gate=x))


def triton_usage(architecture: int, all_types: bool) -> Iterator[Usage]:
    """Compile the Triton kernels for `architecture`, in its 16-bit type or in `all_types`.

    Raises:
        SystemExit: a second image size compiled a kernel again.
    """
    half = torch.bfloat16 if architecture >= 80 else torch.float16
    with compiling(architecture) as compiled:
        _everything(half)
        first = len(compiled)
        _everything(half, batch=3, height=37, width=49)
        if len(compiled) != first:
            raise SystemExit("a new image size compiled a kernel")
        for dtype, tf32 in [(torch.float16, False), (torch.float32, False), (torch.float32, True)]:
            with mock.patch.object(variant, "allows_tf32", return_value=tf32):
                if all_types:
                    _everything(dtype)
                elif architecture in (86, 90):  # the least shared memory; other instructions
                    with _by_winograd(False):
                        _dilated_convolution(dtype)
    for kernel in compiled.values():
        ((_, registers, stack, _),) = _listing(kernel.asm["cubin"])
        kind = tree_leaves(list(kernel.src.signature.values()))[0].strip("*")
        yield Usage(
            name=f"{kernel.name} {kind}",
            registers=registers,
            stack=stack,
            shared=kernel.metadata.shared,
            ptx=kernel.asm["ptx"],
        )


def cuda_usage(architecture: int) -> Iterator[Usage]:
    """Compile the .cu files for `architecture`. Raises `CalledProcessError` if nvcc fails."""
    for source in sorted(_CSRC.glob("*.cu")):
        with tempfile.TemporaryDirectory() as folder:
            command = ["nvcc", "-std=c++17", f"-arch=sm_{architecture}", "-cubin", "--keep"]
            subprocess.run([*command, str(source)], cwd=folder, check=True)
            entries = Path(folder, f"{source.stem}.ptx").read_text().split(".entry ")
            cubin = Path(folder, f"{source.stem}.cubin").read_bytes()
        for name, registers, stack, shared in _listing(cubin):
            kind = next(kind for mark, kind in _CUDA_TYPES.items() if mark in name)
            if architecture >= 80 or kind == "fp16":  # sm_75 refuses to launch the others
                ptx = next(entry for entry in entries if entry.startswith(name))
                yield Usage(f"{source.name} {kind}", registers, stack, shared, ptx)


def main() -> int:
    """Report on the cards in the process's arguments. Returns 0, `FAULTY` or `INCOMPLETE`."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("architectures", type=int, nargs="+", choices=SHARED_KIB)
    parser.add_argument("--all-types", action="store_true", help="every kernel in every type")
    parser.add_argument("--only", choices=["triton", "cuda"], help="one of the two kinds of kernel")
    args = parser.parse_args()
    wants_cuda = args.only != "triton"
    has_nvcc = shutil.which("nvcc") is not None
    failed = False
    for architecture in args.architectures:
        usages: list[Usage] = []
        if args.only != "cuda":
            usages += triton_usage(architecture, args.all_types)
        if wants_cuda and has_nvcc:
            usages += cuda_usage(architecture)
        for usage in usages:
            faults = usage.faults(architecture)
            failed |= bool(faults)
            print(
                f"sm_{architecture} {usage.name:24} {usage.registers:3} registers "
                f"{usage.shared / 1024:3.0f} KiB shared  {', '.join(faults) or 'ok'}"
            )
    if wants_cuda and not has_nvcc:
        print("The .cu files were NOT checked: nvcc is not on the PATH.", file=sys.stderr)
        return FAULTY if failed else INCOMPLETE
    return FAULTY if failed else 0


if __name__ == "__main__":
    sys.exit(main())

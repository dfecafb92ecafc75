"""The module that is built from csrc/cpu, and tensors as it takes them."""

import functools
import importlib
import importlib.util
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from uffc_fast.ops.backends.protocol import Epilogue

CHANNELS = 16  # that the passes take at once
TYPES = (torch.float32, torch.bfloat16)


@functools.cache
def _built(instructions: str) -> ModuleType | None:
    name = f"uffc_fast._cpu_{instructions.lower().replace(' ', '_')}"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


@functools.cache
def module() -> Any:
    """The build for this CPU's vectors; None if there is none."""
    return _built(torch.backends.cpu.get_cpu_capability())


@functools.cache
def _no_image(built: ModuleType) -> object:
    return built.Image(0, False, 0)


def takes(x: Tensor, channels: int | None = None, dtype: torch.dtype | None = None) -> bool:
    """Whether the passes are built, and can take the image `x` to any `channels` and `dtype`."""
    counts_fit = x.shape[-1] % CHANNELS == 0 and (channels or 0) % CHANNELS == 0
    return counts_fit and x.dtype in TYPES and dtype in (None, *TYPES) and module() is not None


def multiplies(dtype: torch.dtype) -> bool:
    """Whether the passes have the CPU's fastest product in `dtype`. Only the library has AMX's."""
    if module() is None or dtype not in TYPES:
        return False
    if dtype == torch.float32:
        return True
    usable = module() is _built("AVX512") and torch.cpu._is_avx512_bf16_supported()
    return usable and not torch.cpu._is_amx_tile_supported()


class Addresses:
    """Turns tensors into the arguments of a pass. Any copies live as long as it does."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def of(self, x: Tensor) -> int:
        """The address of `x`. Raises `RuntimeError` if that is not in the host's memory."""
        if not x.is_cpu:
            raise RuntimeError(f"expected all tensors on the CPU, but found one on {x.device}")
        self._held.append(x)
        return x.data_ptr()

    def image(self, x: Tensor | None, shape: tuple[int, ...] | None = None) -> object:
        """`x`, broadcast to any `shape`. It is copied unless its pixels are evenly spaced."""
        if x is None:
            return _no_image(module())
        if shape is not None and x.shape != shape:
            x = x.expand(shape)
        if x.dtype not in TYPES:
            x = x.float()
        pitch = x.shape[-1]
        if not x.is_contiguous():
            x = x.reshape(-1, pitch)
            x = x if x.stride(1) == 1 else x.contiguous()
            pitch = x.stride(0) if len(x) > 1 else pitch
        return module().Image(self.of(x), x.dtype == torch.bfloat16, pitch)

    def weights(self, weight: Tensor, adjoint: bool) -> object:
        """`weight`, for sums over its second axis, or for the `adjoint` over its first."""
        first, second, height, width = weight.shape
        if weight.dtype not in TYPES:
            weight = weight.float()
        turned = weight.stride(0) == 1 != weight.stride(1)  # and so is better not copied
        if turned:
            weight, second = weight.transpose(0, 1), first
        weight = weight.contiguous(memory_format=torch.channels_last)
        taps = module().Image(self.of(weight), weight.dtype == torch.bfloat16, second)
        return module().Weights(taps, height * width, adjoint == turned)

    def destination(self, out: Tensor, epilogue: Epilogue, signs: Tensor | None = None) -> object:
        """The contiguous image `out`, behind `epilogue`, and any room for its `signs`."""
        gate = epilogue.gate
        bits = None if gate is None or gate.is_floating_point() else gate.view(out.numel() // 8)
        return module().Destination(
            self.image(out),
            self.image(epilogue.bias, out.shape[-1:]),
            self.image(epilogue.addend, out.shape),
            epilogue.relu,
            self.image(epilogue.residual, out.shape),
            self.image(gate if bits is None else None, out.shape),
            0 if bits is None else self.of(bits),
            0 if signs is None else self.of(signs),
        )


def finish(x: Tensor, epilogue: Epilogue, out: Tensor, signs: Tensor | None = None) -> Tensor:
    """Write `epilogue` of the image `x` to `out`, which may be `x`, and any `signs` of it."""
    addresses, channels = Addresses(), x.shape[-1]
    to = addresses.destination(out, epilogue, signs)
    threads = torch.get_num_threads()
    module().finish(addresses.image(x), x.numel() // channels, channels, to, threads)
    return out

"""The module that is built from csrc/cpu, and tensors as it takes them."""

import functools
import importlib
import importlib.util
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from uffc_fast.ops.backends.protocol import Epilogue

_CHANNELS = 16  # that the passes take at once
_TYPES = (torch.float32, torch.bfloat16)


@functools.cache
def _built(instructions: str) -> ModuleType | None:
    name = f"uffc_fast._cpu_{instructions.lower().replace(' ', '_')}"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def module() -> Any:
    """The build for this CPU's vectors; None if there is none."""
    return _built(torch.backends.cpu.get_cpu_capability())


def takes(x: Tensor, channels: int | None = None, dtype: torch.dtype | None = None) -> bool:
    """Whether the passes are built, and can take the image `x` to any `channels` and `dtype`."""
    counts_fit = x.shape[-1] % _CHANNELS == 0 and (channels or 0) % _CHANNELS == 0
    return counts_fit and x.dtype in _TYPES and dtype in (None, *_TYPES) and module() is not None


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
            return module().Image(0, False, 0)
        x = x if shape is None else x.expand(shape)
        pixels = x.to(x.dtype if x.dtype in _TYPES else torch.float32).reshape(-1, x.shape[-1])
        pixels = pixels if pixels.stride(1) == 1 else pixels.contiguous()
        pitch = pixels.stride(0) if len(pixels) > 1 else pixels.shape[1]
        return module().Image(self.of(pixels), pixels.dtype == torch.bfloat16, pitch)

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

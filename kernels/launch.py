"""What the kernels share. Sizes are never compiled in, so a new image size compiles nothing."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Protocol, TypeVar, cast

import triton
import triton.language as tl

from uffc_fast.kernels import interpreter

Function = TypeVar("Function", bound=Callable[..., object])

if triton.knobs.runtime.interpret:
    interpreter.mend()


@functools.cache
def _say_compiling() -> None:
    logging.getLogger("uffc_fast").warning(
        "Compiling GPU kernels, which can take a minute. They are kept for later runs."
    )


def _on_compiled(*, src: object, cache_hit: bool, **details: object) -> None:
    """Triton calls this for every kernel in the process, other libraries' too."""
    home = getattr(getattr(src, "fn", None), "__module__", "")
    if home.startswith("uffc_fast.") and not cache_hit:
        _say_compiling()
    if _earlier_listener is not None:
        _earlier_listener(src=src, cache_hit=cache_hit, **details)


_earlier_listener = triton.knobs.compilation.listener
triton.knobs.compilation.listener = _on_compiled


class Kernel(Protocol):
    """A kernel, launched as `kernel[grid](**arguments)`."""

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]: ...


def kernel(function: Callable[..., None]) -> Kernel:
    """`triton.jit`, without specialising on any argument that is annotated `int`."""
    parameters = inspect.signature(function).parameters.values()
    sizes = [p.name for p in parameters if p.annotation == "int"]
    return triton.jit(function, do_not_specialize=sizes)


def device_function(function: Function) -> Function:
    """`triton.jit` for a function that only kernels call, keeping its signature for mypy."""
    return cast(Function, triton.jit(function))


def tile(size: int, largest: int) -> int:
    """A power of two for a tile along `size` elements."""
    return max(16, min(largest, triton.next_power_of_2(size)))


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    """It keeps a NaN, which `tl.maximum` would swallow."""
    return tl.where(x < 0, 0.0, x)


@device_function
def to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to nearest, as cuDNN does. The tensor cores alone would truncate."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@device_function
def load_float32(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The values at the addresses `x` in float32, and 0 where they are not `inside`."""
    return tl.load(x, inside, other=0.0).to(tl.float32)

"""What the kernels share. Sizes are never compiled in, so a new image size compiles nothing."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import triton
import triton.language as tl

from uffc_fast.kernels import interpreter

Function = TypeVar("Function", bound=Callable[..., Any])

if triton.knobs.runtime.interpret:
    interpreter.mend()


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, without specialising on any argument that is annotated `int`."""
    parameters = inspect.signature(function).parameters.values()
    sizes = [p.name for p in parameters if p.annotation == "int"]
    return triton.jit(function, do_not_specialize=sizes)


def device_function(function: Function) -> Function:
    return cast(Function, triton.jit(function))


def tile(size: int, largest: int) -> int:
    """A power of two for a tile along `size` elements."""
    return max(16, min(largest, triton.next_power_of_2(size)))


@triton.jit
def relu(x: tl.tensor) -> Any:
    return tl.where(x < 0, 0.0, x)  # `maximum` would swallow a NaN

"""What every fast operation does on the way in: precision and tracing."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from uffc_fast.errors import BackendError
from uffc_fast.ops import backends

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("uffc", "DEF")


def literal() -> bool:
    """Whether a layer should use the stock operations. A compiler fuses those by itself."""
    return backends.current() == "reference" or torch.compiler.is_compiling()


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would run `kind`'s own forward and nothing else.

    Only then may the fast path read its weights instead of calling it.
    """
    replaced = type(module).forward is not kind.forward or "forward" in vars(module)
    hooked = (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or nn.modules.module._has_any_global_hook()
    )
    return not (replaced or hooked)


def first_order(backward: Function) -> Function:
    """Make a backward pass refuse `create_graph=True`.

    `once_differentiable` is not enough: where the incoming gradient is a constant, as in a gradient
    penalty, it lets the second derivative come out as zero.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise BackendError(
                "the fast path has no second derivative; run the forward pass inside "
                "`uffc_fast.use_backend('reference')`"
            )
        return backward(ctx, *grads)

    return cast(Function, checked)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type that a stock convolution would run in."""
    if x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def spectrum_unit(dtype: torch.dtype, height: int, width: int) -> float:
    """What a stored spectrum is divided by.

    The DC bin is the mean times sqrt(HW), which overflows float16 on a large bright image. In
    these units it is at most 32 times the mean.
    """
    return max(1.0, math.sqrt(height * width) / 32) if dtype == torch.float16 else 1.0


def opaque(function: Function) -> Function:
    """Make `function(backend, x, ...)` one node for `torch.compile`, and shield it from autocast.

    Eager calls skip the dispatcher. Shapes are traced through the `torch` back end.
    """

    def shielded(backend: str, x: Tensor, *args: Any) -> Any:
        with torch.autocast(x.device.type, enabled=False):
            return function(backend, x, *args)

    name = function.__name__.lstrip("_")
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    _LIBRARY.impl(name, shielded, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"uffc::{name}", lambda _, *args: shielded("torch", *args), lib=_LIBRARY
    )
    operator = getattr(torch.ops.uffc, name).default

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return operator(*args) if torch.compiler.is_compiling() else shielded(*args)

    return cast(Function, call)

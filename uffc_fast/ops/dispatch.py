"""How an operation chooses between the reference and the fast path, and enters the fast one."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils.parametrize import is_parametrized

from uffc_fast.errors import BackendError
from uffc_fast.ops import backends

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# What autograd passes to a Function's methods. They keep attributes of their own on it.
Context = Any

_LIBRARY = torch.library.Library("uffc", "DEF")


def uses_reference(compiler_fuses: bool = True) -> bool:
    """Whether an operation should run as stock PyTorch. Every operation asks this.

    Args:
        compiler_fuses: whether `torch.compile` does as well with the stock operations as our
            kernels do. If so, it is given them on any back end.
    """
    if backends.current() == "reference":
        return True
    if torch.compiler.is_compiling():
        return compiler_fuses
    # None of these can see what a kernel writes, or follow a backward pass of our own.
    return (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None  # make_fx
        or forward_ad._current_level >= 0
    )


def is_unmodified(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would run `kind`'s own forward, and no hook or parametrisation.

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
    return not (replaced or hooked or is_parametrized(module))


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an operation on `tensors`."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def first_order(backward: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make a Function's `backward` raise `BackendError` under `create_graph=True`.

    `once_differentiable` is not enough: where the incoming gradient is a constant, as in a gradient
    penalty, it lets the second derivative come out as zero.
    """

    @functools.wraps(backward)
    def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if torch.is_grad_enabled():
            raise BackendError(
                "the fast path has no second derivative; run the forward pass inside "
                "`uffc_fast.use_backend('reference')`"
            )
        return backward(*args, **kwargs)

    return checked


def custom_op(function: Callable[..., Result]) -> Callable[..., Result]:
    """Make `function(backend, x, ...)` one node for `torch.compile`, and shield it from autocast.

    Eager calls skip the dispatcher. Shapes are traced through the `torch` back end.
    """

    def shielded(backend: str, x: Tensor, *args: object, **kwargs: object) -> Result:
        with torch.autocast(x.device.type, enabled=False):
            return function(backend, x, *args, **kwargs)

    def shapes_only(backend: str, x: Tensor, *args: object) -> Result:
        return shielded("torch", x, *args)

    name = function.__name__.lstrip("_")
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    _LIBRARY.impl(name, shielded, "CompositeExplicitAutograd")
    torch.library.register_fake(f"uffc::{name}", shapes_only, lib=_LIBRARY)
    operator = getattr(torch.ops.uffc, name).default

    @functools.wraps(function)
    def call(backend: str, x: Tensor, *args: object, **kwargs: object) -> Result:
        target = operator if torch.compiler.is_compiling() else shielded
        return target(backend, x, *args, **kwargs)

    return call

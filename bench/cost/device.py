"""A stand-in for a CUDA card: meta tensors, made to take the branches that a card's would.

Fake CUDA tensors would need none of this, but autograd cannot run their backward pass without a
driver. Nothing is computed and no memory is taken, and every patch is undone on the way out.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.library import _scoped_library
from torch.utils._pytree import tree_map_only

from bench.cost.aten import cudnn_layout
from bench.cost.cards import Card

aten = torch.ops.aten
DEVICE = torch.device("meta")

# Of CUDA's autocast, the rule that casts down. The package widens by itself wherever the other
# rules would; a test compares a forward pass with the real autocast's.
_CAST_DOWN = (
    aten.conv2d.default,
    aten.conv_transpose2d.input,
    aten.convolution.default,
    aten.linear.default,
    aten.matmul.default,
    aten.mm.default,
    aten.bmm.default,
    aten.addmm.default,
    aten.baddbmm.default,
    aten.einsum.default,
)


def _as_cpu(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    """Autocast has no state for the meta device, which therefore borrows the CPU's."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> Any:
        if args[position : position + 1] == ("meta",):
            args = (*args[:position], "cpu", *args[position + 1 :])
        if kwargs.get("device_type") == "meta":
            kwargs["device_type"] = "cpu"
        return function(*args, **kwargs)

    return call


def _autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    def cast(x: Tensor) -> Tensor:
        eligible = x.is_floating_point() and x.dtype != torch.float64
        return x.to(torch.get_autocast_dtype("cpu")) if eligible else x

    def call(*args: object, **kwargs: object) -> Any:
        if torch.is_autocast_enabled("cpu"):
            args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
        return function(*args, **kwargs)

    return call


def _usual_kernel(operation: OpOverload) -> Callable[..., Any]:
    """The kernel that every device shares at autograd's level, from a key that is not patched."""
    composite = operation.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
    key = DispatchKey.CompositeImplicitAutograd if composite else DispatchKey.Autograd
    return functools.partial(operation._op_dk, key)


def _fused_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *_: object, **__: object
) -> Tensor:
    if mask is not None:
        bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
        mask = bias.to(q.dtype).expand(*q.shape[:3], k.shape[2])
    for_backward = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    return aten._scaled_dot_product_efficient_attention(q, k, v, mask, for_backward)[0]


def laid_out(operation: OpOverload, args: tuple[Any, ...], result: Any) -> Any:
    """`result`, with the strides that cuDNN would give it if it is a convolution's."""
    if operation is aten.convolution.default:
        return torch.empty_like(result, memory_format=cudnn_layout(args[0], args[1]))
    if operation is aten.convolution_backward.default:
        layout = cudnn_layout(args[1], args[2])
        grads = [g if g is None else torch.empty_like(g, memory_format=layout) for g in result[:2]]
        return *grads, result[2]
    return result


def _properties(card: Card) -> SimpleNamespace:
    return SimpleNamespace(
        name=card.name,
        major=card.capability // 10,
        minor=card.capability % 10,
        multi_processor_count=card.processors,
        max_threads_per_multi_processor=1536 if card.capability in (86, 89) else 2048,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        warp_size=32,
        total_memory=2**40,
    )


@contextlib.contextmanager
def standing_in(card: Card) -> Iterator[None]:
    """Inside, tensors on `DEVICE` pass for `card`'s: `is_cuda` is true, `device.type` is not."""
    properties = _properties(card)
    patches = {
        "torch.Tensor.is_cuda": property(lambda t: t.device.type in ("meta", "cuda")),
        "torch.autocast.__init__": _as_cpu(torch.autocast.__init__, position=1),
        "torch.is_autocast_enabled": _as_cpu(torch.is_autocast_enabled, position=0),
        "torch.get_autocast_dtype": _as_cpu(torch.get_autocast_dtype, position=0),
        "torch.cuda.device": lambda _: contextlib.nullcontext(),
        "torch.cuda.current_stream": lambda _=None: SimpleNamespace(cuda_stream=0),
        "torch.cuda.get_device_properties": lambda _=None: properties,
        "torch.cuda.get_device_capability": lambda _=None: (properties.major, properties.minor),
        "uffc_fast.ops.backends.availability.capability": lambda _: card.capability,
        # The strides of FFTs and of traced convolutions, and one launch for a list of tensors.
        "torch._meta_registrations.device_hint": lambda _: "cuda",
        "torch._C._conv_determine_backend_memory_format": cudnn_layout,
        "torch.utils._foreach_utils._get_foreach_kernels_supported_devices": lambda: ["meta"],
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in patches.items():
            stack.enter_context(mock.patch(name, replacement))
        library = stack.enter_context(_scoped_library("aten", "IMPL"))
        for operation in _CAST_DOWN:
            library.impl(operation, _autocast(_usual_kernel(operation)), "AutogradMeta")
        library.impl("scaled_dot_product_attention", _autocast(_fused_attention), "AutogradMeta")
        yield

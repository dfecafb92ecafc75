"""Frozen linear layers, with the GELU between them and the residual after them folded in."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast.ops import backends
from uffc_fast.ops.dispatch import Context, first_order, is_unmodified, needs_grad, uses_reference
from uffc_fast.ops.tensors import compute_dtype


def _as_matrix(tokens: Tensor) -> Tensor:
    return tokens.contiguous().view(-1, tokens.shape[-1])


class _FrozenLinear(torch.autograd.Function):
    """The result comes in equal `parts`, so that their gradients need not be joined."""

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        residual: Tensor | None,
        layers: Sequence[nn.Linear],
        parts: int,
        for_backward: bool,
    ) -> tuple[Tensor, ...]:
        ctx.primitives = primitives = backends.primitives(x)
        *early, last = layers
        hidden, gelu_inputs = _as_matrix(x), []
        for layer in early:
            hidden, kept = primitives.linear_gelu(hidden, layer.weight, layer.bias, for_backward)
            gelu_inputs.append(kept)
        residual = None if residual is None else _as_matrix(residual)
        out = primitives.linear(hidden, last.weight, last.bias, residual)
        ctx.save_for_backward(*(layer.weight for layer in layers), None, *gelu_inputs)
        return tuple(part.detach() for part in out.view(*x.shape[:-1], -1).chunk(parts, -1))

    @staticmethod
    @first_order
    def backward(ctx: Context, *of_parts: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        weights, gelu_inputs = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        grad, *more = map(_as_matrix, of_parts)
        for weight, gelu_input in zip(weights[::-1], gelu_inputs[::-1], strict=True):
            grad, more = ctx.primitives.linear_backward(grad, weight, gelu_input, more), []
        grad_residual = of_parts[0] if ctx.needs_input_grad[1] else None
        return grad.view(*of_parts[0].shape[:-1], -1), grad_residual, None, None, None


def _suits(x: Tensor, layers: Sequence[nn.Linear], residual: Tensor | None) -> bool:
    """It is false for whatever the layers themselves would refuse."""
    if uses_reference() or not all(is_unmodified(layer, nn.Linear) for layer in layers):
        return False
    width, dtype = x.shape[-1], compute_dtype(x)
    for layer in layers:
        weights = [t for t in (layer.weight, layer.bias) if t is not None]
        alike = all((t.dtype, t.device) == (dtype, x.device) for t in weights)
        if not alike or layer.weight.shape[1] != width or needs_grad(*weights):
            return False
        width = len(layer.weight)
    if residual is not None and (residual.shape, residual.dtype) != ((*x.shape[:-1], width), dtype):
        return False
    return x.dtype == dtype and x.numel() > 0


def frozen_linear(x: Tensor, *layers: nn.Linear, residual: Tensor | None = None) -> Tensor:
    """`x` through `layers`, with a GELU between each two, plus any `residual`.

    Frozen weights take the fast path, and others the library.
    """
    if _suits(x, layers, residual):
        (out,) = _FrozenLinear.apply(x, residual, layers, 1, needs_grad(x, residual))
        return out
    first, *others = layers
    x = first(x)
    for layer in others:
        x = layer(F.gelu(x))
    return x if residual is None else residual + x


def frozen_linear_parts(x: Tensor, layer: nn.Linear, parts: int) -> tuple[Tensor, ...]:
    """`frozen_linear` of one `layer`, whose outputs make that many equal `parts`."""
    if _suits(x, [layer], None):
        return _FrozenLinear.apply(x, None, [layer], parts, needs_grad(x))
    return layer(x).unflatten(-1, (parts, -1)).unbind(-2)

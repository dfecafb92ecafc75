"""The mean squared distance between two networks' features."""

import torch
from torch import Tensor

from uffc_fast.ops import backends
from uffc_fast.ops.dispatch import Context, first_order, uses_reference
from uffc_fast.ops.tensors import nhwc, scaled, upcast


def slope(difference: Tensor, grad: Tensor) -> Tensor:
    """What turns `difference` into its gradient, if `grad` is that of its mean square."""
    return grad * (2 / difference.numel())


class _Distance(torch.autograd.Function):
    """Sums in float32 but keeps one tensor as it is; `mse_loss` would keep two float32 copies."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, target: Tensor) -> Tensor:
        difference, distance = backends.primitives(x).difference(x, target)
        ctx.save_for_backward(difference)
        return distance

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        (difference,) = ctx.saved_tensors
        return scaled(difference, slope(difference, grad)), None


class _MeanSquare(torch.autograd.Function):
    """The same saving in stock operations."""

    @staticmethod
    def forward(ctx: Context, difference: Tensor) -> Tensor:
        ctx.save_for_backward(difference)
        return upcast(difference).square().mean()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        (difference,) = ctx.saved_tensors
        return difference * slope(difference, grad)


def squared_distance(x: Tensor, target: Tensor) -> Tensor:
    """The mean squared difference, in float32 or wider. The `target` gets no gradient."""
    target = target.detach()
    if uses_reference() or (x.shape, x.dtype) != (target.shape, target.dtype):
        return _MeanSquare.apply(x - target)
    return _Distance.apply(*(nhwc(t) if t.dim() == 4 else t.contiguous() for t in (x, target)))

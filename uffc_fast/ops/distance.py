"""The mean squared distance between two networks' features."""

import torch
from torch import Tensor

from uffc_fast.ops.dispatch import Context, first_order, uses_reference
from uffc_fast.ops.tensors import accumulation_dtype

_PIECES = 4  # of rows or tokens, so that on a CPU no whole copy is widened


def mean_square(x: Tensor) -> Tensor:
    """In float32 or wider. It is for use inside a Function, whose backward pass has `slope`."""
    dtype = accumulation_dtype(x.dtype)
    if uses_reference():
        return x.to(dtype).square().mean()
    if x.is_cuda:  # there a norm widens as it reads, with no copy
        return torch.linalg.vector_norm(x, dtype=dtype).square() / x.numel()
    pieces = x.chunk(_PIECES, dim=-2)
    return torch.stack([p.to(dtype, copy=True).square_().sum() for p in pieces]).sum() / x.numel()


def slope(x: Tensor, grad: Tensor) -> Tensor:
    """The number that turns `x` into its gradient, if `grad` is that of its `mean_square`."""
    return grad * (2 / x.numel())


class _MeanSquare(torch.autograd.Function):
    """Sums in float32 but keeps its input as it is; `mse_loss` would keep two float32 copies."""

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return mean_square(x)

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return x * slope(x, grad)


def squared_distance(a: Tensor, b: Tensor) -> Tensor:
    """The mean squared difference, in float32 or wider."""
    return _MeanSquare.apply(a - b)

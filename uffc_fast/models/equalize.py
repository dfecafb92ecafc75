"""Statistical equalization (Chu et al., ICCV 2023)."""

import torch
from torch import Tensor

from uffc_fast.ops.dispatch import Context, first_order, needs_grad, uses_reference
from uffc_fast.ops.tensors import accumulation_dtype

_EPS = 1e-6


def _total(x: Tensor) -> Tensor:
    return x.sum((2, 3), keepdim=True)


def _centred(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` without its mean; that mean; and its variance."""
    mean = _total(x * weights)
    centred = x - mean
    return centred, mean, _total(centred.square() * weights) + _EPS


def _matched(x: Tensor, weights: Tensor, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`x` with the moments of `image`; and its own mean, its variance, and what multiplied it."""
    wanted_mean, wanted_variance = _centred(image, weights)[1:]
    centred, mean, variance = _centred(x, weights)
    gain = torch.sqrt(wanted_variance / variance)
    return torch.addcmul(wanted_mean, centred, gain), mean, variance, gain


class _Matched(torch.autograd.Function):
    """It keeps no image but `x`, and its gradient takes fewer passes than autograd's."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, weights: Tensor, image: Tensor) -> Tensor:
        out, *statistics = _matched(x, weights, image)
        ctx.save_for_backward(x, weights, *statistics)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weights, mean, variance, gain = ctx.saved_tensors
        centred = x - mean
        through_moments = torch.addcmul(_total(grad), centred, _total(grad * centred) / variance)
        return torch.addcmul(grad, through_moments, weights, value=-1).mul_(gain), None, None


def equalize(output: Tensor, image: Tensor, mask: Tensor) -> Tensor:
    """Give each channel of `output` the mean and deviation that `image` has on known pixels."""
    dtype = accumulation_dtype(output.dtype)
    known = 1 - mask.to(dtype)
    # With no pixel known both means are 0 and both variances _EPS, so nothing changes.
    operands = (output.to(dtype), known / _total(known).clamp_min(_EPS), image.to(dtype))
    if uses_reference() or needs_grad(image, mask):
        out, *_ = _matched(*operands)
        return out
    return _Matched.apply(*operands)

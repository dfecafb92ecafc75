"""Convolution and BatchNorm + ReLU + residual, keeping one tensor between them.

Stock PyTorch keeps a convolution's output, its ReLU and the padded copy of that. Here only the
first is kept: the next convolution rebuilds its input from it during the backward pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from uffc_fast.errors import InputError
from uffc_fast.ops import backends, reference
from uffc_fast.ops.calling import compute_dtype, literal, needs_grad
from uffc_fast.ops.primitives import Norm, Window, nchw, nhwc, wide


class Activation(NamedTuple):
    """A [B, C, H, W] value and, where that is cheap, the means to compute it again."""

    value: Tensor
    origin: tuple[Tensor, Norm] | None = None


def value(x: Tensor | Activation) -> Tensor:
    return x if isinstance(x, Tensor) else x.value


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, window: Window, origin: tuple[Tensor, Norm] | None
    ) -> Tensor:
        ctx.primitives = backends.primitives(backends.current(), x, True)
        ctx.window, ctx.eps = window, origin and origin[1].eps
        ctx.save_for_backward(weight, *((x,) if origin is None else (origin[0], *origin[1][:4])))
        # Detached, since autograd forbids changing in place a view that a Function returned.
        return ctx.primitives.convolve(x, weight, None, window, False).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, x, *norm = ctx.saved_tensors
        if norm:
            x = ctx.primitives.norm_relu(x, Norm._make((*norm, ctx.eps)), None)
        input_grad, weight_grad, *_ = ctx.needs_input_grad
        grad_x, grad_weight, _ = ctx.primitives.convolve_backward(
            grad.contiguous(), x, weight, None, ctx.window, False, input_grad, weight_grad
        )
        return grad_x, grad_weight, None, None


def convolve(
    x: Tensor | Activation, weight: Tensor, stride: int = 1, transposed: bool = False
) -> Tensor:
    """A reflect-padded convolution with no bias, or the generator's transposed one."""
    window, image = Window(stride=stride, transposed=transposed), value(x)
    if literal():
        return reference.convolve(image, weight, window)
    dtype = compute_dtype(image)
    origin = x.origin if isinstance(x, Activation) and image.dtype == dtype else None
    image = nhwc(image.to(dtype))
    if needs_grad(image, weight):
        return nchw(_Convolve.apply(image, weight, window, origin))
    p = backends.primitives(backends.current(), image, False)
    return nchw(p.convolve(image, weight, None, window, False))


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        stored: tuple[Tensor, Tensor] | None,
        eps: float,
        training: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        p = ctx.primitives = backends.primitives(backends.current(), x, training)
        if stored is None:
            out, mean, var = p.batch_norm_relu(x, weight, bias, eps, residual)
        else:
            mean, var = stored
            out = p.norm_relu(x, Norm(weight, bias, mean, var, eps), residual)
        ctx.save_for_backward(x, weight, bias, mean, var)
        ctx.mark_non_differentiable(mean, var)
        ctx.set_materialize_grads(False)
        ctx.eps, ctx.batch = eps, stored is None
        return out.detach(), mean, var

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        x, *norm = ctx.saved_tensors
        grads = ctx.primitives.norm_relu_backward(
            grad.contiguous(), x, Norm._make((*norm, ctx.eps)), ctx.batch
        )
        return *grads, grad if ctx.needs_input_grad[3] else None, None, None, None


@torch.no_grad()
def _track(norm: nn.BatchNorm2d, mean: Tensor, var: Tensor) -> None:
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum
    norm.running_mean.lerp_(mean.to(norm.running_mean.dtype), norm.momentum)
    norm.running_var.lerp_(var.to(norm.running_var.dtype), norm.momentum)


class Shift(nn.Module):
    """What is left of a BatchNorm whose scale has been folded into the convolutions before it."""

    def __init__(self, bias: Tensor) -> None:
        super().__init__()
        self.bias = nn.Buffer(bias[:, None, None])


def norm_relu(
    x: Tensor,
    norm: nn.BatchNorm2d | Shift,
    residual: Tensor | Activation | None = None,
    offset: Tensor | None = None,
    unit: float = 1.0,
) -> Activation:
    """residual + ReLU(norm(x + offset)), where `offset` is the convolution's bias.

    `x` and the result are both measured in `unit`s (see `spectrum_unit`).
    """
    skip = None if residual is None else value(residual)
    if isinstance(norm, Shift):  # inference only, and `x` is the convolution's own output
        out = x.add_(norm.bias, alpha=1 / unit).relu_()
        return Activation(out if skip is None else out.add_(skip))
    if literal():
        x = x if offset is None else x + offset.to(x.dtype)[:, None, None]
        x = x if unit == 1 else x.float() * unit
        out = reference.norm_relu(x, norm)
        out = out if unit == 1 else out / unit
        return Activation(out if skip is None else skip + out)

    dtype, eps, count = wide(x.dtype), norm.eps / unit**2, x.numel() // x.shape[1]
    weight, bias, stored = norm.weight.to(dtype), norm.bias.to(dtype), None
    if norm.training:
        if count < 2:
            raise InputError("BatchNorm needs more than one value a channel in training")
        if offset is not None:
            bias = bias + 0 * offset  # the batch mean cancels it: its gradient is zero
    else:
        assert norm.running_mean is not None and norm.running_var is not None
        # New tensors, since a later pass in training mode changes the buffers in place.
        stored = (norm.running_mean.to(dtype) / unit, norm.running_var.to(dtype) / unit**2)
        if offset is not None:
            bias = bias + offset * weight * (stored[1] + eps).rsqrt()
    if unit != 1:
        weight, bias = weight / unit, bias / unit
    raw = nhwc(x)
    out, mean, var = _NormRelu.apply(
        *(raw, weight, bias, None if skip is None else nhwc(skip.to(x.dtype))),
        *(stored, eps, needs_grad(x, weight)),
    )
    if norm.training and norm.momentum:
        true_mean = mean if unit == 1 else mean * unit
        unbiased = var * (unit**2 * count / (count - 1))
        _track(norm, true_mean if offset is None else true_mean + offset.detach(), unbiased)
    if skip is not None or not out.requires_grad:
        return Activation(nchw(out))
    return Activation(
        nchw(out), (raw.detach(), Norm(weight.detach(), bias.detach(), mean, var, eps))
    )

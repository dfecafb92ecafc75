"""Convolution and BatchNorm + ReLU + residual, keeping one tensor between them.

Stock PyTorch keeps a convolution's output, its ReLU and the padded copy of that. Here only the
first is kept: the next convolution rebuilds its input from it during the backward pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uffc_fast.errors import InputError
from uffc_fast.ops import backends, reference
from uffc_fast.ops.calling import compute_dtype, first_order, is_plain, literal, needs_grad
from uffc_fast.ops.primitives import Norm, Window, nchw, nhwc, wide

Convolution = nn.Conv2d | nn.ConvTranspose2d

# Kernel, stride, padding and output padding of the transposed convolutions that double the size.
_DOUBLING = (((3, 3), (2, 2), (1, 1), (1, 1)), ((4, 4), (2, 2), (1, 1), (0, 0)))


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
        ctx.primitives = backends.primitives(backends.current(), x)
        ctx.window, ctx.eps = window, origin and origin[1].eps
        ctx.save_for_backward(weight, *((x,) if origin is None else (origin[0], *origin[1][:4])))
        # Detached, since autograd forbids changing in place a view that a Function returned.
        return ctx.primitives.convolve(x, weight, None, window, False).detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, x, *norm = ctx.saved_tensors
        if norm:
            x = ctx.primitives.norm_relu(x, Norm._make((*norm, ctx.eps)), None)
        input_grad, weight_grad, *_ = ctx.needs_input_grad
        grad_x, grad_weight, _ = ctx.primitives.convolve_backward(
            grad.contiguous(), x, weight, None, ctx.window, False, input_grad, weight_grad
        )
        return grad_x, grad_weight, None, None


def window_of(conv: nn.Module) -> Window | None:
    """The geometry of a convolution that the fast path can stand in for; otherwise None."""
    if isinstance(conv, nn.ConvTranspose2d) and is_plain(conv, nn.ConvTranspose2d):
        geometry = (conv.kernel_size, conv.stride, conv.padding, conv.output_padding)
        window, known = Window(transposed=True), geometry in _DOUBLING
    elif isinstance(conv, nn.Conv2d) and is_plain(conv, nn.Conv2d):
        side, stride = conv.kernel_size[0], conv.stride[0]
        geometry = (conv.kernel_size, conv.stride, conv.padding, conv.output_padding)
        centred = ((side, side), (stride, stride), (side // 2, side // 2), (0, 0))
        reflected = side == 1 or conv.padding_mode == "reflect"
        window, known = Window(stride=stride), geometry == centred and side % 2 == 1 and reflected
    else:
        return None
    return window if known and conv.groups == 1 and conv.dilation == (1, 1) else None


def _product(x: Tensor | Activation, weight: Tensor, window: Window) -> Tensor:
    image = value(x)
    dtype = compute_dtype(image)
    origin = x.origin if isinstance(x, Activation) and image.dtype == dtype else None
    image = nhwc(image.to(dtype))
    if needs_grad(image, weight):
        return nchw(_Convolve.apply(image, weight, window, origin))
    p = backends.primitives(backends.current(), image)
    return nchw(p.convolve(image, weight, None, window, False))


def convolve(
    x: Tensor | Activation, conv: Convolution, plus: Tensor | None = None, widen: bool = False
) -> Tensor:
    """conv(x) + plus. With `widen` the result is at least float32, and takes its bias in that."""
    window = None if literal() else window_of(conv)
    if window is None:
        out = conv(value(x))
        out = out.to(wide(out.dtype)) if widen else out
        return out if plus is None else out + plus
    out = _product(x, conv.weight, window)
    if widen:
        out = out.contiguous().to(wide(out.dtype))
    if conv.bias is not None:
        out = out.add_(conv.bias.to(out.dtype)[:, None, None])
    return out if plus is None else out.add_(plus)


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
    ) -> tuple[Tensor, Tensor, Tensor]:
        p = ctx.primitives = backends.primitives(backends.current(), x)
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
    @first_order
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        x, *norm = ctx.saved_tensors
        grads = ctx.primitives.norm_relu_backward(
            grad.contiguous(), x, Norm._make((*norm, ctx.eps)), ctx.batch
        )
        return *grads, grad if ctx.needs_input_grad[3] else None, None, None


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


def is_plain_norm(norm: nn.Module) -> bool:
    """Whether the fast path can stand in for this normalisation."""
    if isinstance(norm, Shift):
        return True
    if not (isinstance(norm, nn.BatchNorm2d) and is_plain(norm, nn.BatchNorm2d)):
        return False
    tracked = norm.track_running_stats and norm.running_mean is not None
    return norm.affine and tracked and norm.momentum is not None


def conv_norm_relu(
    x: Tensor | Activation,
    conv: Convolution,
    norm: nn.BatchNorm2d | Shift,
    residual: Tensor | Activation | None = None,
) -> Activation:
    """residual + ReLU(norm(conv(x))). The convolution's bias takes no pass of its own."""
    window = None if literal() else window_of(conv)
    if window is None or not is_plain_norm(norm):
        return norm_relu(convolve(x, conv), norm, residual)
    return norm_relu(_product(x, conv.weight, window), norm, residual, offset=conv.bias)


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
    if literal() or not is_plain_norm(norm):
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
        raw, weight, bias, None if skip is None else nhwc(skip.to(x.dtype)), stored, eps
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

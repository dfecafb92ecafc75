"""A convolution that keeps nothing of its own for the backward pass, where it can.

Stock PyTorch keeps a convolution's output, its ReLU and the padded copy of that. Here only the
first is kept: the next convolution rebuilds its input from it during the backward pass.
"""

import torch
from torch import Tensor, nn

from uffc_fast.ops import backends
from uffc_fast.ops.backends.protocol import Geometry, NormParams
from uffc_fast.ops.batchnorm import (
    Activation,
    FoldedNorm,
    Origin,
    is_fusible_norm,
    norm_relu,
    value,
)
from uffc_fast.ops.dispatch import Context, first_order, is_unmodified, needs_grad, uses_reference
from uffc_fast.ops.tensors import compute_dtype, nchw, nhwc, upcast

Convolution = nn.Conv2d | nn.ConvTranspose2d


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, x: Tensor, weight: Tensor, geometry: Geometry, origin: Origin | None
    ) -> Tensor:
        ctx.primitives = backends.primitives(x)
        ctx.geometry = geometry
        if origin is None:
            ctx.save_for_backward(weight, x)
        else:
            norm = origin.norm
            ctx.save_for_backward(weight, origin.raw, norm.weight, norm.bias, norm.mean, norm.var)
            ctx.eps = norm.eps
        # Detached, since autograd forbids changing in place a view that a Function returned.
        return ctx.primitives.convolve(x, weight, None, geometry).detach()

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, x, *norm = ctx.saved_tensors
        if norm:
            x = ctx.primitives.norm_relu(x, NormParams._make((*norm, ctx.eps)), residual=None)
        input_grad, weight_grad, *_ = ctx.needs_input_grad
        grads = ctx.primitives.convolve_backward(
            grad.contiguous(),
            x,
            weight,
            position=None,
            geometry=ctx.geometry,
            input_grad=input_grad,
            weight_grad=weight_grad,
        )
        return grads.x, grads.weight, None, None


def _doubles_the_size(conv: nn.ConvTranspose2d) -> bool:
    kernel_fits = (conv.kernel_size, conv.output_padding) in (((3, 3), (1, 1)), ((4, 4), (0, 0)))
    return kernel_fits and conv.stride == (2, 2) and conv.padding == (1, 1)


def _is_centred_and_reflected(conv: nn.Conv2d) -> bool:
    side, stride = conv.kernel_size[0], conv.stride[0]
    square = conv.kernel_size == (side, side) and conv.stride == (stride, stride)
    centred = side % 2 == 1 and conv.padding == (side // 2, side // 2)
    return square and centred and (side == 1 or conv.padding_mode == "reflect")


def geometry_of(conv: nn.Module) -> Geometry | None:
    """The geometry of a convolution that the fast path can stand in for; otherwise None."""
    if not isinstance(conv, Convolution) or conv.groups != 1 or conv.dilation != (1, 1):
        return None
    if isinstance(conv, nn.ConvTranspose2d):
        known = is_unmodified(conv, nn.ConvTranspose2d) and _doubles_the_size(conv)
        return Geometry(transposed=True) if known else None
    known = is_unmodified(conv, nn.Conv2d) and _is_centred_and_reflected(conv)
    return Geometry(stride=conv.stride[0]) if known else None


def _without_bias(x: Tensor | Activation, weight: Tensor, geometry: Geometry) -> Tensor:
    image = value(x)
    dtype = compute_dtype(image)
    origin = x.origin if isinstance(x, Activation) and image.dtype == dtype else None
    image = nhwc(image.to(dtype))
    if needs_grad(image, weight):
        return nchw(_Convolve.apply(image, weight, geometry, origin))
    return nchw(backends.primitives(image).convolve(image, weight, None, geometry))


def convolve(
    x: Tensor | Activation, conv: Convolution, plus: Tensor | None = None, widen: bool = False
) -> Tensor:
    """conv(x) + plus, on [B, C, H, W]. A `conv` that the fast path does not know is called.

    With `widen` the result is at least float32, and takes its bias in that type.
    """
    geometry = None if uses_reference() else geometry_of(conv)
    if geometry is None:
        out = conv(value(x))
        out = upcast(out) if widen else out
        return out if plus is None else out + plus
    out = _without_bias(x, conv.weight, geometry)
    if widen:
        out = upcast(out.contiguous())
    if conv.bias is not None:
        out = out.add_(conv.bias.to(out.dtype)[:, None, None])
    return out if plus is None else out.add_(plus)


def conv_norm_relu(
    x: Tensor | Activation,
    conv: Convolution,
    norm: nn.BatchNorm2d | FoldedNorm,
    residual: Tensor | Activation | None = None,
) -> Activation:
    """residual + ReLU(norm(conv(x))). The convolution's bias takes no pass of its own."""
    geometry = None if uses_reference() else geometry_of(conv)
    if geometry is None or not is_fusible_norm(norm):
        return norm_relu(convolve(x, conv), norm, residual)
    return norm_relu(_without_bias(x, conv.weight, geometry), norm, residual, offset=conv.bias)

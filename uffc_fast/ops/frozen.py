"""A frozen convolution, whose input gradient needs one bit for each output and nothing else."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast.ops import backends
from uffc_fast.ops.dispatch import Context, first_order, needs_grad, uses_reference
from uffc_fast.ops.tensors import nchw, nhwc


def input_gradient(grad: Tensor, weight: Tensor, conv: nn.Conv2d, size: Sequence[int]) -> Tensor:
    """The gradient of a convolution's input, in operations that are themselves differentiable.

    Args:
        grad: the gradient of its output.
        weight: its weight, in the type of `grad`.
        conv: gives the geometry, which is square and zero-padded.
        size: the height and width of the input.
    """
    side, stride, pad = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
    if side == stride == 1 and not pad and grad.is_cpu:
        # On one thread PyTorch's transposed convolution would build its result twice.
        return nchw(nhwc(grad) @ weight.flatten(1))
    reach = conv.dilation[0] * (side - 1) + 1
    unread = [(length + 2 * pad - reach) % stride for length in size]
    return F.conv_transpose2d(
        grad, weight, stride=stride, padding=pad, output_padding=unread, dilation=conv.dilation
    )


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, x: Tensor, residual: Tensor | None, conv: nn.Conv2d, relu: bool
    ) -> Tensor:
        ctx.primitives = backends.primitives(x)
        ctx.conv = conv
        ctx.size = x.shape[2:]
        ctx.has_residual = residual is not None
        out, signs = conv(x), None
        if relu:
            skip = None if residual is None else nhwc(residual)
            out, signs = ctx.primitives.relu_signs(nhwc(out), skip)
            out = nchw(out)
        elif residual is not None:
            out += residual
        ctx.save_for_backward(signs)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (signs,) = ctx.saved_tensors
        if signs is not None:
            grad = nchw(ctx.primitives.gate(nhwc(grad), signs))
        grad_x = input_gradient(grad, ctx.conv.weight, ctx.conv, ctx.size)
        return grad_x, grad if ctx.has_residual else None, None, None


def frozen_convolve(
    x: Tensor, conv: nn.Conv2d, relu: bool = True, residual: Tensor | None = None
) -> Tensor:
    """conv(x) + residual, through a ReLU or not, in the type of `conv`, which is not trained."""
    x = x.to(conv.weight.dtype)
    if needs_grad(x) and not uses_reference() and conv.out_channels % 8 == 0:
        return _Frozen.apply(x, residual, conv, relu)
    out = conv(x) if residual is None else conv(x).add_(residual)
    return out.relu_() if relu else out

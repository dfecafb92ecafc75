"""A convolution for a penalty on the input's gradient, such as R1.

Autograd's own second derivative finds the weights' gradient by convolving with an image as the
filter: 513x513 at 1024 px, which takes cuDNN tens of seconds (pytorch/pytorch 54840). Here the
input's gradient is a transposed convolution that autograd records like any other, so its backward
pass is an ordinary convolution and an ordinary weight gradient.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast.ops.dispatch import Context
from uffc_fast.ops.tensors import compute_dtype


def input_gradient(grad: Tensor, weight: Tensor, conv: nn.Conv2d, size: Sequence[int]) -> Tensor:
    """The gradient of a convolution's input, in operations that are themselves differentiable.

    Args:
        grad: the gradient of its output.
        weight: its weight, in the type of `grad`.
        conv: gives the geometry, which is square and zero-padded.
        size: the height and width of the input.
    """
    side, stride, pad = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
    reach = conv.dilation[0] * (side - 1) + 1
    unread = [(length + 2 * pad - reach) % stride for length in size]
    return F.conv_transpose2d(
        grad, weight, stride=stride, padding=pad, output_padding=unread, dilation=conv.dilation
    )


class _PathToInput(torch.autograd.Function):
    """Zeros that have the convolution's gradient with respect to `x`."""

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, weight: Tensor, conv: nn.Conv2d, shape: torch.Size
    ) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.conv, ctx.size = conv, x.shape[2:]
        return x.new_zeros(()).expand(shape)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return input_gradient(grad, weight, ctx.conv, ctx.size), None, None, None


def penalised_convolve(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """`conv(x)`, whose input gradient is cheap to differentiate. Its weights' must not be.

    The input and the weights are reached by separate nodes. A pass that asks only for the input's
    gradient therefore never computes the weights', which a single Function could not know to skip.
    """
    dtype = compute_dtype(x)
    x, weight = x.to(dtype), conv.weight.to(dtype)
    out = F.conv2d(x.detach(), weight, conv.bias, conv.stride, conv.padding, conv.dilation)
    return out.add_(_PathToInput.apply(x, weight, conv, out.shape))

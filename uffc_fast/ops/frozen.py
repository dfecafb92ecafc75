"""A frozen convolution, whose input gradient needs one bit for each output and nothing else."""

from typing import Any

import torch
from torch import Tensor, nn

from uffc_fast.ops import backends
from uffc_fast.ops.calling import first_order, literal, needs_grad
from uffc_fast.ops.primitives import nchw, nhwc
from uffc_fast.ops.torch_convolution import input_gradient


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, conv: nn.Conv2d, relu: bool
    ) -> Tensor:
        ctx.primitives = backends.primitives(backends.current(), x)
        ctx.conv, ctx.size = conv, x.shape[2:]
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
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (signs,), conv = ctx.saved_tensors, ctx.conv
        if signs is not None:
            grad = nchw(ctx.primitives.gate(nhwc(grad), signs))
        grad_x = input_gradient(grad, conv.weight, conv, ctx.size)
        return grad_x, grad if ctx.needs_input_grad[1] else None, None, None


def frozen_convolve(
    x: Tensor, conv: nn.Conv2d, relu: bool = True, residual: Tensor | None = None
) -> Tensor:
    """conv(x) + residual, through a ReLU or not, in the weights' type."""
    x = x.to(conv.weight.dtype)
    if needs_grad(x) and not literal() and conv.out_channels % 8 == 0:
        return _Frozen.apply(x, residual, conv, relu)
    out = conv(x) if residual is None else conv(x).add_(residual)
    return out.relu_() if relu else out

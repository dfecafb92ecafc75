"""Frozen convolutions, whose input gradient needs one bit for each output and nothing else."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast.ops import backends
from uffc_fast.ops.backends.protocol import Epilogue, Geometry, Primitives
from uffc_fast.ops.dispatch import Context, first_order, is_unmodified, needs_grad, uses_reference
from uffc_fast.ops.tensors import nchw, nhwc


class FrozenBlock(NamedTuple):
    """Convolutions in a row, each with a ReLU. The block's input is added before the last ReLU."""

    convs: Sequence[nn.Conv2d]
    shortcut: nn.Conv2d | None = None  # what that input goes through first
    is_residual: bool = True  # or else nothing is added


class _Layer(NamedTuple):
    """What the backward pass knows of one convolution's input."""

    size: Sequence[int]  # its height and width
    signs: Tensor | None  # if it came from one of these ReLUs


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


def _geometry(conv: nn.Conv2d) -> Geometry:
    return Geometry(dilation=conv.dilation[0], stride=conv.stride[0], zero_padded=True)


def _is_fusible(conv: nn.Conv2d) -> bool:
    pad = _geometry(conv).padding(conv.weight)
    centred = conv.padding == (pad, pad) and conv.padding_mode == "zeros" and conv.groups == 1
    return centred and conv.out_channels % 8 == 0 and is_unmodified(conv, nn.Conv2d)


def _forward(
    primitives: Primitives, x: Tensor, blocks: Sequence[FrozenBlock], keep_signs: bool
) -> tuple[Tensor, list[_Layer]]:
    """The output and, with `keep_signs`, a `_Layer` for each convolution and for the output."""
    layers = [_Layer(x.shape[1:3], signs=None)]
    for block in blocks:
        skip = x if block.is_residual else None
        if (conv := block.shortcut) is not None:
            skip = primitives.convolve(x, conv.weight, None, _geometry(conv), Epilogue(conv.bias))
        for conv in block.convs:
            addend = skip if conv is block.convs[-1] else None
            epilogue = Epilogue(bias=conv.bias, addend=addend, relu=True)
            if keep_signs:
                x, signs = primitives.convolve_with_signs(x, conv.weight, _geometry(conv), epilogue)
                layers.append(_Layer(x.shape[1:3], signs))
            else:
                x = primitives.convolve(x, conv.weight, None, _geometry(conv), epilogue)
    return x, layers


def _backward(
    primitives: Primitives, grad: Tensor, conv: nn.Conv2d, layer: _Layer, addend: Tensor | None
) -> Tensor:
    """The gradient of `conv`'s input plus `addend`, behind the ReLU that `layer` has signs of."""
    if conv.stride == (1, 1):  # it is a convolution too, by the weights turned round
        weight = conv.weight.transpose(0, 1)
        weight = weight if conv.kernel_size == (1, 1) else weight.flip(2, 3)
        epilogue = Epilogue(addend=addend, gate=layer.signs)
        return primitives.convolve(grad, weight, None, _geometry(conv), epilogue)
    grad = nhwc(input_gradient(nchw(grad), conv.weight, conv, layer.size))
    if addend is not None:
        grad += addend
    return grad if layer.signs is None else primitives.gate(grad, layer.signs)


class _FrozenBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, blocks: Sequence[FrozenBlock]) -> Tensor:
        ctx.primitives = backends.primitives(x)
        ctx.blocks = blocks
        out, layers = _forward(ctx.primitives, x, blocks, keep_signs=True)
        ctx.sizes = [layer.size for layer in layers]
        ctx.save_for_backward(*(layer.signs for layer in layers))
        return out.detach()

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        primitives = ctx.primitives
        layers = list(map(_Layer, ctx.sizes, ctx.saved_tensors))
        grad = primitives.gate(grad.contiguous(), layers.pop().signs)
        for block in reversed(ctx.blocks):
            grad_skip = grad if block.is_residual else None
            first, *others = block.convs
            for conv in reversed(others):
                grad = _backward(primitives, grad, conv, layers.pop(), addend=None)
            layer = layers.pop()
            if block.shortcut is not None and grad_skip is not None:
                ungated = layer._replace(signs=None)
                grad_skip = _backward(primitives, grad_skip, block.shortcut, ungated, addend=None)
            grad = _backward(primitives, grad, first, layer, addend=grad_skip)
        return grad, None


def frozen_convolve(
    x: Tensor, conv: nn.Conv2d, relu: bool = True, residual: Tensor | None = None
) -> Tensor:
    """conv(x) + residual, through a ReLU or not, in stock operations and the type of `conv`."""
    out = conv(x.to(conv.weight.dtype))
    if residual is not None:
        out += residual
    return out.relu_() if relu else out


def frozen_blocks(x: Tensor, blocks: Sequence[FrozenBlock]) -> Tensor:
    """[B, C, H, W] through `blocks`, in the type of their weights, which get no gradient."""
    convs = [
        conv for block in blocks for conv in (*block.convs, block.shortcut) if conv is not None
    ]
    if uses_reference() or not all(map(_is_fusible, convs)):
        for block in blocks:
            skip = x if block.is_residual else None
            if block.shortcut is not None:
                skip = frozen_convolve(x, block.shortcut, relu=False)
            for conv in block.convs:
                x = frozen_convolve(x, conv, residual=skip if conv is block.convs[-1] else None)
        return x
    image = nhwc(x.to(convs[0].weight.dtype))
    if needs_grad(image):
        return nchw(_FrozenBlocks.apply(image, blocks))
    out, _ = _forward(backends.primitives(image), image, blocks, keep_signs=False)
    return nchw(out)

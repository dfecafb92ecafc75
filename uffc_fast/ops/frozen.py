"""Frozen convolutions, whose input gradient needs one bit for each output and nothing else."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uffc_fast.ops import backends
from uffc_fast.ops.backends.protocol import Epilogue, Geometry, Primitives
from uffc_fast.ops.batchnorm import folded, is_fusible_norm
from uffc_fast.ops.convolution import geometry_of, zero_padded_geometry_of
from uffc_fast.ops.dispatch import Context, first_order, needs_grad, uses_reference
from uffc_fast.ops.distance import slope, squared_distance
from uffc_fast.ops.tensors import nchw, nhwc

_LONG_SIDE = 64  # pixels, from which mending two edges costs less than a pass


class FrozenBlock(NamedTuple):
    """Convolutions in a row, each with a ReLU. The block's input is added before the last ReLU."""

    convs: Sequence[nn.Conv2d]
    shortcut: nn.Conv2d | None = None  # what that input goes through first
    is_residual: bool = True  # or else nothing is added


class Compared(NamedTuple):
    """An image and its target after the same frozen layers."""

    out: Tensor
    target: Tensor  # with no gradient
    distance: Tensor  # their mean squared difference


Comparison = Callable[[Tensor, Tensor], Compared]  # from an image and its target


class _Conv(NamedTuple):
    """A convolution as the primitives take it."""

    weight: Tensor
    bias: Tensor | None
    geometry: Geometry


class _Block(NamedTuple):
    """A `FrozenBlock` of `_Conv`s."""

    convs: Sequence[_Conv]
    shortcut: _Conv | None = None
    is_residual: bool = False


class _Layer(NamedTuple):
    """What the backward pass knows of one convolution's input."""

    shape: torch.Size
    signs: Tensor | None  # if it came from one of these ReLUs


def _zero_padded(conv: nn.Conv2d) -> _Conv:
    geometry = zero_padded_geometry_of(conv)
    assert geometry is not None
    return _Conv(conv.weight, conv.bias, geometry)


def _is_fusible(conv: nn.Conv2d) -> bool:
    return zero_padded_geometry_of(conv) is not None and conv.out_channels % 8 == 0


def _forward(
    primitives: Primitives, x: Tensor, blocks: Sequence[_Block], keep_signs: bool
) -> tuple[Tensor, list[_Layer]]:
    """The output and, with `keep_signs`, a `_Layer` for each convolution and for the output."""
    layers = [_Layer(x.shape, signs=None)]
    for block in blocks:
        skip = x if block.is_residual else None
        if (conv := block.shortcut) is not None:
            skip = primitives.convolve(x, conv.weight, None, conv.geometry, Epilogue(conv.bias))
        for conv in block.convs:
            addend = skip if conv is block.convs[-1] else None
            epilogue = Epilogue(bias=conv.bias, addend=addend, relu=True)
            if keep_signs:
                x, signs = primitives.convolve_with_signs(x, conv.weight, conv.geometry, epilogue)
                layers.append(_Layer(x.shape, signs))
            else:
                x = primitives.convolve(x, conv.weight, None, conv.geometry, epilogue)
    return x, layers


def _halving_backward(primitives: Primitives, grad: Tensor, conv: _Conv, layer: _Layer) -> Tensor:
    """`_backward` of a reflected 3x3 convolution at stride 2, with the gate in its product.

    It is a transposed convolution, but for the second row and column, which the padding repeats.
    """
    doubling, gate = Geometry(transposed=True), Epilogue(gate=layer.signs)
    out = primitives.convolve(grad, conv.weight, None, doubling, gate)
    for dim in (1, 2):
        signs = layer.signs
        if signs is not None:
            signs = signs.view(*layer.shape[:-1], -1).narrow(dim, 0, 4).contiguous().view(-1)
        strip = _Layer(out.narrow(dim, 0, 4).shape, signs)
        mended = _backward(primitives, grad.narrow(dim, 0, 2).contiguous(), conv, strip, None)
        out.narrow(dim, 1, 1).copy_(mended.narrow(dim, 1, 1))
    return out


def _backward(
    primitives: Primitives, grad: Tensor, conv: _Conv, layer: _Layer, addend: Tensor | None
) -> Tensor:
    """The gradient of `conv`'s input plus `addend`, behind the ReLU that `layer` has signs of."""
    weight, _, geometry = conv
    epilogue = Epilogue(addend=addend, gate=layer.signs)
    if geometry.zero_padded and geometry.stride == 1:  # a convolution, by the weights turned round
        turned = weight.transpose(0, 1)
        turned = turned if weight.shape[-1] == 1 else turned.flip(2, 3)
        return primitives.convolve(grad, turned, None, geometry, epilogue)
    is_large = all(side >= _LONG_SIDE and side % 2 == 0 for side in layer.shape[1:3])
    if geometry == Geometry(stride=2) and weight.shape[-1] == 3 and is_large and addend is None:
        return _halving_backward(primitives, grad, conv, layer)
    # Only its shape is read. The library would copy a broadcast one, unless it is padded first.
    x = grad.new_empty(() if geometry.reflection(weight) else layer.shape).expand(layer.shape)
    found = primitives.convolve_backward(
        grad, x, weight, None, geometry, epilogue, weight_grad=False
    )
    assert found.x is not None
    return found.x


class _FrozenBlocks(torch.autograd.Function):
    """It also returns the output's distance from any `target`.

    One pass then makes that distance's gradient, adds the output's own, and gates them.
    """

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, blocks: Sequence[_Block], target: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        ctx.set_materialize_grads(False)
        ctx.primitives = backends.primitives(x)
        ctx.blocks = blocks
        out, layers = _forward(ctx.primitives, x, blocks, keep_signs=True)
        difference = distance = None
        if target is not None:
            difference, distance = ctx.primitives.difference(out, target)
        ctx.shapes = [layer.shape for layer in layers]
        ctx.save_for_backward(difference, *(layer.signs for layer in layers))
        return out.detach(), distance

    @staticmethod
    @first_order
    def backward(
        ctx: Context, of_out: Tensor | None, of_distance: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if of_out is None and of_distance is None:
            return None, None, None
        primitives, (difference, *signs) = ctx.primitives, ctx.saved_tensors
        layers = list(map(_Layer, ctx.shapes, signs))
        of_out, last = None if of_out is None else of_out.contiguous(), layers.pop()
        if of_distance is None:
            grad = primitives.gate(of_out, last.signs)
        else:
            grad = primitives.gate(difference, last.signs, slope(difference, of_distance), of_out)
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
        return grad, None, None


def _image(x: Tensor, blocks: Sequence[_Block]) -> Tensor:
    return nhwc(x.to(blocks[0].convs[0].weight.dtype))


def _run(x: Tensor, blocks: Sequence[_Block]) -> Tensor:
    image = _image(x, blocks)
    if needs_grad(image):
        out, _ = _FrozenBlocks.apply(image, blocks, None)
    else:
        out, _ = _forward(backends.primitives(image), image, blocks, keep_signs=False)
    return nchw(out)


def _compare(x: Tensor, target: Tensor, blocks: Sequence[_Block]) -> Compared:
    target = _run(target.detach(), blocks)
    if not needs_grad(x):
        out = _run(x, blocks)
        return Compared(out, target, squared_distance(out, target))
    out, distance = _FrozenBlocks.apply(_image(x, blocks), blocks, nhwc(target))
    return Compared(nchw(out), target, distance)


def frozen_convolve(
    x: Tensor, conv: nn.Conv2d, relu: bool = True, residual: Tensor | None = None
) -> Tensor:
    """conv(x) + residual, through a ReLU or not, in stock operations and the type of `conv`."""
    out = conv(x.to(conv.weight.dtype))
    if residual is not None:
        out += residual
    return out.relu_() if relu else out


def _fusible(x: Tensor, blocks: Sequence[FrozenBlock]) -> list[_Block] | None:
    """`blocks` as the primitives take them; None if those cannot stand in."""
    convs = [
        conv for block in blocks for conv in (*block.convs, block.shortcut) if conv is not None
    ]
    if uses_reference() or not all(map(_is_fusible, convs)) or x.shape[1] != convs[0].in_channels:
        return None
    return [
        _Block(
            [*map(_zero_padded, convs)], _zero_padded(shortcut) if shortcut else None, is_residual
        )
        for convs, shortcut, is_residual in blocks
    ]


def frozen_blocks(x: Tensor, blocks: Sequence[FrozenBlock]) -> Tensor:
    """[B, C, H, W] through `blocks`, in the type of their weights, which get no gradient."""
    if plain := _fusible(x, blocks):
        return _run(x, plain)
    for block in blocks:
        skip = x if block.is_residual else None
        if block.shortcut is not None:
            skip = frozen_convolve(x, block.shortcut, relu=False)
        for conv in block.convs:
            x = frozen_convolve(x, conv, residual=skip if conv is block.convs[-1] else None)
    return x


def frozen_comparison(x: Tensor, target: Tensor, blocks: Sequence[FrozenBlock]) -> Compared:
    """`frozen_blocks` of `x` and of a `target` of its shape, and the distance between them."""
    if plain := _fusible(x, blocks):
        return _compare(x, target, plain)
    with torch.no_grad():
        target = frozen_blocks(target, blocks)
    out = frozen_blocks(x, blocks)
    return Compared(out, target, squared_distance(out, target))


@torch.no_grad()
def frozen_chain(
    layers: Sequence[tuple[nn.Conv2d, nn.BatchNorm2d]], dtype: torch.dtype
) -> Comparison | None:
    """A comparison after each convolution, its BatchNorm's stored statistics and a ReLU.

    They are taken as they are now, in `dtype`, and get no gradient.
    It is None if the fast path cannot stand in for the `layers`.
    """
    convs = []
    for conv, norm in layers:
        geometry = None if uses_reference() else geometry_of(conv)
        if geometry is None or geometry.transposed or not is_fusible_norm(norm):
            return None
        if conv.out_channels % 8 or not isinstance(norm, nn.BatchNorm2d):
            return None
        scale, bias = folded(norm, conv.bias)
        convs.append(_Conv((conv.weight * scale[:, None, None, None]).to(dtype), bias, geometry))
    return functools.partial(_compare, blocks=[_Block(convs)])

"""An `Epilogue` and sign bits in stock operations."""

import torch
from torch import Tensor

from uffc_fast.ops.backends.protocol import Epilogue

_EVERY_BYTE = 0x0101010101010101
_GATHER_BITS = 0x0102040810204080  # times eight bytes of 0 or 1, collects them in the top byte
_BIT_OF_BYTE = 0x8040201008040201 - 2**64


def relu_backward(grad: Tensor, activation: Tensor, out: Tensor) -> Tensor:
    """`grad` where `activation` is positive and 0 elsewhere, written to `out`."""
    return torch.ops.aten.threshold_backward.grad_input(grad, activation, 0, grad_input=out)


def pack_signs(activation: Tensor) -> Tensor:
    """The sign bits of a ReLU's output."""
    eight_flags = activation.view(-1).bool().view(torch.int64)
    return eight_flags.mul_(_GATHER_BITS).bitwise_right_shift_(56).to(torch.uint8)


def _unpack_signs(signs: Tensor, like: Tensor) -> Tensor:
    """Positive where a bit is set, and 0 elsewhere."""
    eight_flags = signs.long().mul_(_EVERY_BYTE).bitwise_and_(_BIT_OF_BYTE)
    return eight_flags.view(torch.uint8).to(like.dtype).view(like.shape)


def gated(grad: Tensor, signs: Tensor) -> Tensor:
    """`grad` where its sign bit is set, and 0 elsewhere."""
    positive = _unpack_signs(signs, like=grad)
    return relu_backward(grad, positive, out=positive)


def apply_(x: Tensor, epilogue: Epilogue) -> Tensor:
    """`epilogue` of the image `x`, in place."""
    for term in (epilogue.bias, epilogue.addend):
        if term is not None:
            x += term
    if epilogue.relu:
        x.relu_()
    if epilogue.residual is not None:
        x += epilogue.residual
    if (gate := epilogue.gate) is not None:
        activation = gate if gate.is_floating_point() else _unpack_signs(gate, like=x)
        relu_backward(x, activation, out=x)
    return x

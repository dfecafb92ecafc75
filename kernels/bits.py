"""A ReLU that keeps one bit an element for its backward pass."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.launch import device_function, kernel, relu

_BYTES = 256


@device_function
def _bytes(count: int, B: tl.constexpr) -> tuple:
    """This program's bytes, their bits, the elements that those stand for, and the bytes' mask."""
    byte = tl.program_id(0).to(tl.int64) * B + tl.arange(0, B)
    bit = tl.arange(0, 8)[None, :]
    return byte, bit, byte[:, None] * 8 + bit, byte < count


@kernel
def _relu_signs(
    x: tl.tensor, residual: tl.tensor, out: tl.tensor, signs: tl.tensor, count: int, B: tl.constexpr
) -> None:
    byte, bit, at, inside = _bytes(count, B)
    v = tl.load(x + at, inside[:, None], other=0.0).to(tl.float32)
    if residual is not None:
        v += tl.load(residual + at, inside[:, None], other=0.0).to(tl.float32)
    tl.store(out + at, relu(v).to(out.dtype.element_ty), inside[:, None])
    tl.store(signs + byte, tl.sum(tl.where(v <= 0, 0, 1 << bit), 1).to(tl.uint8), inside)


@kernel
def _gate(grad: tl.tensor, signs: tl.tensor, out: tl.tensor, count: int, B: tl.constexpr) -> None:
    byte, bit, at, inside = _bytes(count, B)
    positive = (tl.load(signs + byte, inside, other=0).to(tl.int32)[:, None] >> bit) & 1
    g = tl.load(grad + at, inside[:, None], other=0.0).to(tl.float32)
    tl.store(out + at, tl.where(positive == 1, g, 0.0).to(out.dtype.element_ty), inside[:, None])


def relu_signs(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """ReLU(x + residual), and its signs as bytes of eight."""
    count = x.numel() // 8
    out = torch.empty_like(x)
    signs = x.new_empty(count, dtype=torch.uint8)
    grid = (triton.cdiv(count, _BYTES),)
    _relu_signs[grid](x=x, residual=residual, out=out, signs=signs, count=count, B=_BYTES)
    return out, signs


def gate(grad: Tensor, signs: Tensor) -> Tensor:
    """`grad` where its bit of `signs` is set, and 0 elsewhere."""
    out = torch.empty_like(grad)
    grid = (triton.cdiv(len(signs), _BYTES),)
    _gate[grid](grad=grad, signs=signs, out=out, count=len(signs), B=_BYTES)
    return out

"""A ReLU that keeps one bit an element for its backward pass."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.launch import device_function, kernel, relu

_BYTES = 256


@device_function
def _bytes(count: int, B: tl.constexpr) -> Any:
    byte, bit = tl.program_id(0).to(tl.int64) * B + tl.arange(0, B), tl.arange(0, 8)[None, :]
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
    out, signs = torch.empty_like(x), x.new_empty(x.numel() // 8, dtype=torch.uint8)
    _relu_signs[(triton.cdiv(len(signs), _BYTES),)](x, residual, out, signs, len(signs), _BYTES)
    return out, signs


def gate(grad: Tensor, signs: Tensor) -> Tensor:
    out = torch.empty_like(grad)
    _gate[(triton.cdiv(len(signs), _BYTES),)](grad, signs, out, len(signs), _BYTES)
    return out

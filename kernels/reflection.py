"""Reflect padding and its adjoint, in one pass each, for products that cannot fold them in."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.epilogue import apply_, arguments, store_with_epilogue
from uffc_fast.kernels.indexing import reflected, rolled, unrolled
from uffc_fast.kernels.launch import Kernel, device_function, kernel
from uffc_fast.kernels.problem import Epilogue

_TILE = 2048  # elements


@device_function
def _tile(height: int, width: int, C: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr) -> tuple:
    """This program's image, rows and columns [BP, 1], channels [1, BC], and its mask."""
    blocks = tl.cdiv(height * width, BP)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    p = tl.program_id(0) % blocks * BP + tl.arange(0, BP)[:, None]
    c = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    return image, p // width, p % width, c, (p < height * width) & (c < C)


@device_function
def _copy_of(j: tl.tensor, size: int, PAD: tl.constexpr, WHICH: tl.constexpr) -> tl.tensor:
    """Where a padded axis holds `j`: in the middle (0), before it (1) or after (2); -1 if not."""
    if WHICH == 0:
        return j + PAD
    elif WHICH == 1:
        return tl.where((j >= 1) & (j <= PAD), PAD - j, -1)
    else:
        return tl.where((j <= size - 2) & (j >= size - 1 - PAD), 2 * size - 2 - j + PAD, -1)


@kernel
def _reflect(
    x: tl.tensor,
    out: tl.tensor,
    height: int,
    width: int,
    roll: int,
    PAD: tl.constexpr,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    tall, wide = height + 2 * PAD, width + 2 * PAD
    image, row, column, c, inside = _tile(tall, wide, C, BP, BC)
    from_row = unrolled(reflected(row - PAD, height), height, roll)
    from_column = reflected(column - PAD, width)
    v = tl.load(x + ((image * height + from_row) * width + from_column) * C + c, inside)
    tl.store(out + ((image * tall + row) * wide + column) * C + c, v, inside)


@kernel
def _reflect_backward(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    height: int,
    width: int,
    roll: int,
    ADDEND_PITCH: tl.constexpr,
    RELU: tl.constexpr,
    PAD: tl.constexpr,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    tall, wide = height + 2 * PAD, width + 2 * PAD
    image, row, column, c, inside = _tile(height, width, C, BP, BC)
    total = tl.zeros((BP, BC), tl.float32)
    for down in tl.static_range(3):
        from_row = _copy_of(rolled(row, height, roll), height, PAD, down)
        for across in tl.static_range(3):
            from_column = _copy_of(column, width, PAD, across)
            at = ((image * tall + from_row) * wide + from_column) * C + c
            exists = inside & ((from_row | from_column) >= 0)
            total += tl.load(x + at, exists, other=0.0).to(tl.float32)
    store_with_epilogue(
        total,
        m=tl.reshape((image * height + row) * width + column, (BP,)),
        first_n=tl.program_id(1) * BC,
        positions=(image + 1) * height * width,
        out=out,
        signs=None,
        bias=bias,
        addend=addend,
        residual=residual,
        gate=gate,
        N=C,
        ADDEND_PITCH=ADDEND_PITCH,
        RELU=RELU,
        BM=BP,
        BN=BC,
    )


def _launch(which: Kernel, x: Tensor, growth: int, pad: int, roll: int, **more: object) -> Tensor:
    """The result has `growth` more rows and columns than `x`."""
    batch, height, width, channels = x.shape
    out = x.new_empty(batch, height + growth, width + growth, channels)
    across = min(64, max(8, triton.next_power_of_2(channels)))
    down = _TILE // across
    blocks = triton.cdiv((height + growth) * (width + growth), down)
    which[batch * blocks, triton.cdiv(channels, across)](
        x=x,
        out=out,
        height=min(height, height + growth),
        width=min(width, width + growth),
        roll=roll,
        PAD=pad,
        C=channels,
        BP=down,
        BC=across,
        num_warps=8,
        **more,
    )
    return out


def reflect(x: Tensor, pad: int, roll: int) -> Tensor:
    """The image `x` rolled down by `roll` rows, with `pad` pixels reflected on each side."""
    return _launch(_reflect, x, 2 * pad, pad, roll) if pad else x


def reflect_backward(grad: Tensor, pad: int, roll: int, epilogue: Epilogue) -> Tensor:
    """The adjoint of `reflect`, and then `epilogue`. It may overwrite `grad`."""
    if not pad:
        return apply_(grad, epilogue)
    return _launch(_reflect_backward, grad, -2 * pad, pad, roll, **arguments(epilogue))

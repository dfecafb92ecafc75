"""The roll and the reflect padding as index arithmetic, along one axis at a time.

The adjoint of a reflection adds two rows of the gradient. To keep the input gradient a product
with one source for each tap, the gradient is first *extended*: in rolled order, its own `size`
rows, then PAD sums for the tap that reads backwards, then PAD for the tap that reads forwards.
"""

from __future__ import annotations

import triton.language as tl

from uffc_fast.kernels.launch import device_function


@device_function
def rolled(i: tl.tensor, size: int, roll: int) -> tl.tensor:
    """Where a roll takes row `i`."""
    return tl.where(i + roll >= size, i + roll - size, i + roll)


@device_function
def unrolled(j: tl.tensor, size: int, roll: int) -> tl.tensor:
    """The row that a roll takes to `j`."""
    return tl.where(j < roll, j - roll + size, j - roll)


@device_function
def reflected(i: tl.tensor, size: int) -> tl.tensor:
    """The entry that reflect padding puts at `i`, which may lie before 0 or from `size` on."""
    j = tl.abs(i)
    return tl.where(j >= size, 2 * size - 2 - j, j)


@device_function
def source(i: tl.tensor, side: tl.tensor, size: int, roll: int, PAD: tl.constexpr) -> tl.tensor:
    """The input that output `i` reads with the tap on `side` (-1, 0 or 1)."""
    return unrolled(reflected(rolled(i, size, roll) + side * PAD, size), size, roll)


@device_function
def reader(i: tl.tensor, side: tl.tensor, size: int, roll: int, PAD: tl.constexpr) -> tl.tensor:
    """The entry of the extended gradient that reaches input `i` through a tap; -1 if none."""
    j = rolled(i, size, roll)
    direct = j - side * PAD
    direct = tl.where((direct >= 0) & (direct < size), direct, -1)
    depth = tl.where(side < 0, j, size - 1 - j)
    summed = size + depth - 1 + tl.where(side > 0, PAD, 0)
    return tl.where((side != 0) & (depth >= 1) & (depth <= PAD), summed, direct)


@device_function
def terms(e: tl.tensor, size: int, roll: int, PAD: tl.constexpr) -> tuple:
    """The rows that extended entry `e` adds up; the second is -1 if there is only one."""
    far = e >= size + PAD
    depth = e - size + 1 - tl.where(far, PAD, 0)
    first = tl.where(e < size, e, tl.where(far, size - 1 - PAD + depth, PAD - depth))
    second = tl.where(far, size - 1 - PAD - depth, PAD + depth)
    has_second = (e >= size) & (PAD + depth < size)
    return unrolled(first, size, roll), tl.where(has_second, unrolled(second, size, roll), -1)

"""What is counted: launches, each with its arithmetic and its traffic."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves


class Launches(NamedTuple):
    """One launch, or the sum of several that have the same FLOPs for each byte."""

    bytes: float
    flops: float = 0  # of matrix products, convolutions and attention; a pass has none
    float32: bool = False  # the type of a product's operands
    number: float = 1
    part: str = ""

    def times(self, factor: float) -> "Launches":
        return self._replace(
            bytes=self.bytes * factor, flops=self.flops * factor, number=self.number * factor
        )


def tensors(*things: object) -> list[Tensor]:
    """Every tensor in `things`, however they are nested."""
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, Tensor)]


def traffic(*things: object) -> int:
    """Bytes to go once through every tensor in `things`. A broadcast axis is read once."""
    return sum(
        math.prod(size for size, stride in zip(t.shape, t.stride(), strict=True) if stride)
        * t.element_size()
        for t in tensors(things)
    )


def merged(rows: Iterable[Launches]) -> list[Launches]:
    """Fewer rows with the same time on any card: those of one intensity share their bound."""
    sums: dict[tuple[str, bool, Fraction], Launches] = {}
    for row in rows:
        key = (row.part, row.float32, Fraction(row.flops) / Fraction(row.bytes or 1))
        so_far = sums.get(key, row.times(0))
        sums[key] = so_far._replace(
            bytes=so_far.bytes + row.bytes,
            flops=so_far.flops + row.flops,
            number=so_far.number + row.number,
        )
    return list(sums.values())

"""Starting a backward pass from gradients that are freed as soon as they have been used.

Those that are given to `backward` or `grad` are held until the whole pass ends.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from uffc_fast.ops.dispatch import Context


class _Seeded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, seeds: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.seeds = seeds
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Context, _: Tensor) -> tuple[Tensor | None, ...]:
        seeds, ctx.seeds = ctx.seeds, None
        return None, *seeds


def seeded(outputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> Tensor:
    """A scalar whose gradient at each of `outputs` is its seed, for one backward pass."""
    return _Seeded.apply(list(seeds), *outputs)

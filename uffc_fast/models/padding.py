"""Extending a picture to sides that the generator takes."""

import torch
from torch import Tensor
from torch.types import IntLikeType

from uffc_fast.models.config import MIN_SIDE, STRIDE


def known_equal(a: IntLikeType, b: IntLikeType) -> bool:
    """a == b; but False for a size that an export leaves open, which comparing would fix."""
    return isinstance(a, int) and isinstance(b, int) and a == b


def padded_side(side: int) -> IntLikeType:
    """The least side from `side` up that the generator takes."""
    cells, least = (side + STRIDE - 1) // STRIDE, MIN_SIDE // STRIDE
    if isinstance(cells, Tensor):  # as sizes are for `torch.jit.trace`
        return STRIDE * cells.clamp_min(least)
    return STRIDE * torch.sym_max(cells, least)


def mirrored(x: Tensor) -> Tensor:
    """[B, C, H, W] extended to `padded_side`s, by reflections that repeat the edge."""
    for dim in (2, 3):
        side = x.shape[dim]
        if not known_equal(padded_side(side), side):
            place = torch.arange(padded_side(side), device=x.device)
            place = place - place // (2 * side) * (2 * side)
            x = x.index_select(dim, torch.minimum(place, 2 * side - 1 - place))
    return x

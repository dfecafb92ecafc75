"""The difference of two tensors and its mean square, in one pass."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.launch import kernel, load_float32

_TILE = 4096  # elements


@kernel
def _difference(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    rows: int,
    C: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The count of elements comes as `rows` of C, which tells the compiler how they are aligned."""
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = at < tl.cast(rows, tl.int64) * C
    v = load_float32(a + at, inside) - load_float32(b + at, inside)
    tl.store(out + at, v.to(out.dtype.element_ty), inside)
    tl.store(partials + tl.program_id(0), tl.sum(v * v))


def difference(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """`Primitives.difference`."""
    out, channels = torch.empty_like(a), a.shape[-1]
    partials = a.new_empty(triton.cdiv(a.numel(), _TILE), dtype=torch.float32)
    _difference[(len(partials),)](
        a=a,
        b=b,
        out=out,
        partials=partials,
        rows=a.numel() // channels,
        C=channels,
        TILE=_TILE,
        num_warps=8,
    )
    return out, partials.sum() / a.numel()

"""Filling a gap with no model, from patches of the photo round each hole."""

import numpy as np
import torch
from torch import Tensor

from uffc_fast.data.pictures.photo import full_scale
from uffc_fast.inference import windows
from uffc_fast.inference.channels import Gap, store
from uffc_fast.patches.complete import complete

# The search has scales of its own, so a window's `shrink` only widens what it draws on.
_REACH = windows.Reach(smallest=0, context=96, thickest=160, window=448)


def as_floats(planes: np.ndarray, device: torch.device) -> Tensor:
    """A copy of `planes` on `device`, from 0 to 1."""
    floats = torch.from_numpy(planes.astype(np.float32, order="C"))
    return floats.to(device).div_(full_scale(planes.dtype))


@torch.no_grad()
def fill(gap: Gap, device: torch.device, guide: np.ndarray | None = None) -> None:
    """Fill `gap` in place, on `device`. `guide` is its planes with another fill to start from."""
    for window in windows.windows(gap.hole, _REACH):
        part, unknown = gap.planes[window.box], gap.unknown[window.box]
        target = window.target_in_box(part.shape)
        known = ~unknown & np.isfinite(part).all(2) if part.dtype.kind == "f" else ~unknown
        values = complete(
            as_floats(part, device),
            torch.from_numpy(known).to(device),
            torch.from_numpy(target).to(device),
            None if guide is None else as_floats(guide[window.box], device),
        )
        store(part[window.core], window.target, values.cpu().numpy())
        unknown[window.core] &= ~window.target

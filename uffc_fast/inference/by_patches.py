"""Filling a gap with no model, from patches of the photo round each hole."""

import numpy as np
import torch

from uffc_fast.inference import windows
from uffc_fast.inference.channels import Gap
from uffc_fast.inference.view import View, as_floats
from uffc_fast.patches.complete import complete

# The search has scales of its own, so a window's `shrink` only widens what it draws on.
_REACH = windows.Reach(smallest=0, context=96, thickest=160, window=448)


@torch.no_grad()
def fill(gap: Gap, device: torch.device, guide: np.ndarray | None = None) -> None:
    """Fill `gap` in place, on `device`. `guide` is its planes with another fill to start from."""
    for window in windows.windows(gap.hole, _REACH):
        view = View(gap, window)
        start = None if guide is None else as_floats(guide[window.box], device)
        view.finish(complete(*view.tensors(device), start))

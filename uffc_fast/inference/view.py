"""One window of a gap: its pixels as tensors, and its fill written back in the photo's own type."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uffc_fast.data.pictures.photo import full_scale
from uffc_fast.inference.channels import Gap
from uffc_fast.inference.windows import Window


def as_floats(planes: np.ndarray, device: torch.device) -> Tensor:
    """A copy of `planes` on `device`, from 0 to 1."""
    floats = torch.from_numpy(planes.astype(np.float32, order="C"))
    return floats.to(device).div_(full_scale(planes.dtype))


class View(NamedTuple):
    """What `window` shows of `gap`."""

    gap: Gap
    window: Window

    @property
    def planes(self) -> np.ndarray:
        """[H, W, C], in the photo's own memory."""
        return self.gap.planes[self.window.box]

    @property
    def unknown(self) -> np.ndarray:
        """[H, W]: what is not to be looked at, which includes holes that wait for later windows."""
        return self.gap.unknown[self.window.box]

    def tensors(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The picture, where it is known, and where it is to be filled, as `patches` takes them."""
        known, target = ~self.unknown, np.zeros(self.unknown.shape, bool)
        target[self.window.core] = self.window.target
        if self.planes.dtype.kind == "f":
            known &= np.isfinite(self.planes).all(2)
        areas = [torch.from_numpy(area).to(device).contiguous() for area in (known, target)]
        return as_floats(self.planes, device), areas[0], areas[1]

    def finish(self, values: Tensor) -> None:
        """Write [N, C] from 0 to 1 to the window's target, which later windows may then look at."""
        core, target, dtype = self.window.core, self.window.target, self.planes.dtype
        scaled = values.clamp(0, 1).mul_(full_scale(dtype))
        self.planes[core][target] = (scaled if dtype.kind == "f" else scaled.round_()).cpu().numpy()
        self.unknown[core] &= ~target

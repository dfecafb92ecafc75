"""Filling gaps with a network, a batch of windows at a time."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uffc_fast.data.pictures.photo import full_scale
from uffc_fast.inference import windows
from uffc_fast.inference.channels import Gap, store
from uffc_fast.inference.windows import Window
from uffc_fast.models.config import MIN_SIDE
from uffc_fast.patches.planes import enlarged, pooled

# [B, 3, H, W] in [0, 1] with zeros in the holes, and boolean [B, H, W] -> [B, 3, H, W]
Network = Callable[[Tensor, Tensor], Tensor]

BATCH_PIXELS = 1024 * 1024  # so that a batch takes no more memory than the largest window does
_LOOKAHEAD = 64  # windows of one gap among which a batch is sought


class _Task(NamedTuple):
    gap: Gap
    window: Window

    @property
    def planes(self) -> np.ndarray:
        return self.gap.planes[self.window.box]

    @property
    def unknown(self) -> np.ndarray:
        return self.gap.unknown[self.window.box]


def reduced(planes: np.ndarray, unknown: np.ndarray, shrink: int) -> tuple[Tensor, Tensor]:
    """[H, W, 1 or 3] of any type -> [3, h, w] in [0, 1], and its hole. Nothing unknown is read."""

    def small(plane: np.ndarray) -> Tensor:
        return pooled(torch.from_numpy(plane.astype(np.float32)), shrink)

    known = small(~unknown)
    sums = torch.stack([small(np.where(unknown, False, p)) for p in np.moveaxis(planes, 2, 0)])
    hole = known < min(0.5, float(known.max()) or 1)
    image = torch.where(hole, 0, sums / (known * full_scale(planes.dtype)))
    return image.expand(3, -1, -1), hole


def _paste(task: _Task, result: Tensor) -> None:
    """Write `result` [3, h, w] into the window's target, which later windows may then look at."""
    window, part = task.window, task.planes
    small = result if part.shape[2] == 3 else result.mean(0, keepdim=True)
    target = torch.from_numpy(window.target)
    if window.shrink > 1:
        large = (enlarged(plane, window.shrink, part.shape, "bicubic") for plane in small)
    else:
        large = (plane for plane in small)
    values = torch.stack([plane[window.core][target] for plane in large], 1)
    store(part[window.core], window.target, values.numpy())
    task.unknown[window.core] &= ~window.target


def _sees(window: Window, other: Window) -> bool:
    """Whether `window` looks at any of the rectangle that `other` fills in."""
    return all(
        box.start < theirs.start + core.stop and theirs.start + core.start < box.stop
        for box, theirs, core in zip(window.box, other.box, other.core, strict=True)
    )


def _waves(gap: Gap, every: Iterable[Window]) -> Iterator[list[_Task]]:
    """The windows in sets whose members do not see each other.

    Two that do keep their order, so the result is that of running them one by one.
    """
    source, held = iter(every), list[Window]()
    while waiting := [*held, *itertools.islice(source, _LOOKAHEAD - len(held))]:
        ready, held = [], []
        for index, window in enumerate(waiting):
            if any(_sees(window, other) or _sees(other, window) for other in waiting[:index]):
                held.append(window)
            else:
                ready.append(_Task(gap, window))
        yield ready


def _batches(tasks: Iterable[_Task]) -> Iterator[list[_Task]]:
    by_size = defaultdict(list)
    for task in tasks:
        by_size[tuple(-(-side // task.window.shrink) for side in task.unknown.shape)].append(task)
    for (height, width), alike in by_size.items():
        count = max(1, BATCH_PIXELS // (max(height, MIN_SIDE) * max(width, MIN_SIDE)))
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _up_to_three_planes(gap: Gap) -> list[Gap]:
    """A network knows only grey and RGB, so it takes the fourth ink as a grey picture."""
    if gap.planes.shape[2] < 4:
        return [gap]
    black = Gap(gap.planes[:, :, 3:], gap.hole, gap.unknown.copy())
    return [gap._replace(planes=gap.planes[:, :, :3]), black]


def fill(gaps: Iterable[Gap], network: Network, reach: windows.Reach | None) -> None:
    """Fill `gaps` in place, in windows within `reach`, or with None each as a whole frame."""
    series = [
        _waves(
            part, windows.windows(part.hole, reach) if reach else [windows.whole_frame(part.hole)]
        )
        for gap in gaps
        for part in _up_to_three_planes(gap)
    ]
    for waves in itertools.zip_longest(*series, fillvalue=()):
        for batch in _batches(itertools.chain(*waves)):
            inputs = [reduced(task.planes, task.unknown, task.window.shrink) for task in batch]
            results = network(*map(torch.stack, zip(*inputs, strict=True)))
            for task, result in zip(batch, results, strict=True):
                _paste(task, result)

"""Filling gaps with a network, a batch of windows at a time."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from uffc_fast.data.pictures.photo import full_scale
from uffc_fast.inference import windows
from uffc_fast.inference.channels import Gap
from uffc_fast.inference.view import View
from uffc_fast.inference.windows import Window
from uffc_fast.models.config import MIN_SIDE
from uffc_fast.patches.detail import add_detail
from uffc_fast.patches.planes import enlarged, pooled

# [B, 3, H, W] in [0, 1] with zeros in the holes, and boolean [B, H, W] -> [B, 3, H, W]
Network = Callable[[Tensor, Tensor], Tensor]

BATCH_PIXELS = 1024 * 1024  # so that a batch takes no more memory than the largest window does
_LOOKAHEAD = 64  # windows of one gap among which a batch is sought


def reduced(planes: np.ndarray, unknown: np.ndarray, shrink: int) -> tuple[Tensor, Tensor]:
    """[H, W, 1 or 3] of any type -> [3, h, w] in [0, 1], and its hole. Nothing unknown is read."""

    def small(plane: np.ndarray) -> Tensor:
        return pooled(torch.from_numpy(plane.astype(np.float32)), shrink)

    known = small(~unknown)
    sums = torch.stack([small(np.where(unknown, False, p)) for p in np.moveaxis(planes, 2, 0)])
    hole = known < min(0.5, float(known.max()) or 1)
    image = torch.where(hole, 0, sums / (known * full_scale(planes.dtype)))
    return image.expand(3, -1, -1), hole


def paste(view: View, result: Tensor, detail_on: torch.device | None) -> None:
    """Bring `result` [3, h, w] to the photo's size, and write it into the window's target."""
    window, part = view.window, view.planes
    small = result if part.shape[2] == 3 else result.mean(0, keepdim=True)
    target = torch.from_numpy(window.target)
    if window.shrink == 1:
        values = small.movedim(0, 2)[window.core][target]
    elif detail_on is None:
        large = (enlarged(plane, window.shrink, part.shape, "bicubic") for plane in small)
        values = torch.stack([plane[window.core][target] for plane in large], 1)
    else:
        picture = view.tensors(detail_on)
        values = add_detail(*picture, small.movedim(0, 2).to(detail_on), window.shrink)
    view.finish(values)


def _sees(window: Window, other: Window) -> bool:
    """Whether `window` looks at any of the rectangle that `other` fills in."""
    return all(
        box.start < theirs.start + core.stop and theirs.start + core.start < box.stop
        for box, theirs, core in zip(window.box, other.box, other.core, strict=True)
    )


def _waves(gap: Gap, every: Iterable[Window]) -> Iterator[list[View]]:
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
                ready.append(View(gap, window))
        yield ready


def _batches(views: Iterable[View]) -> Iterator[list[View]]:
    by_size = defaultdict(list)
    for view in views:
        by_size[tuple(-(-side // view.window.shrink) for side in view.unknown.shape)].append(view)
    for (height, width), alike in by_size.items():
        count = max(1, BATCH_PIXELS // (max(height, MIN_SIDE) * max(width, MIN_SIDE)))
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _up_to_three_planes(gap: Gap) -> list[Gap]:
    """A network knows only grey and RGB, so it takes the fourth ink as a grey picture."""
    if gap.planes.shape[2] < 4:
        return [gap]
    black = Gap(gap.planes[:, :, 3:], gap.hole, gap.unknown.copy())
    return [gap._replace(planes=gap.planes[:, :, :3]), black]


def fill(
    gaps: Iterable[Gap],
    network: Network,
    reach: windows.Reach | None,
    detail_on: torch.device | None = None,
) -> None:
    """Fill `gaps` in place, in windows within `reach`, or with None each as a whole frame.

    A reduced window gets its detail from a search on the device `detail_on`, or is only enlarged.
    """
    series = [
        _waves(
            part, windows.windows(part.hole, reach) if reach else [windows.whole_frame(part.hole)]
        )
        for gap in gaps
        for part in _up_to_three_planes(gap)
    ]
    for waves in itertools.zip_longest(*series, fillvalue=()):
        for batch in _batches(itertools.chain(*waves)):
            inputs = [reduced(view.planes, view.unknown, view.window.shrink) for view in batch]
            results = network(*map(torch.stack, zip(*inputs, strict=True)))
            for view, result in zip(batch, results, strict=True):
                paste(view, result, detail_on)

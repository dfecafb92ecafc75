"""Cutting out the surroundings of a photo's holes, for a model to learn them from."""

import math
from dataclasses import replace

import torch

from uffc_fast.hardware import pick_device
from uffc_fast.inference import windows
from uffc_fast.inference.by_model import reduced
from uffc_fast.inference.channels import Gap
from uffc_fast.models.generator import Generator
from uffc_fast.models.padding import mirrored
from uffc_fast.training.tasks import single_photo
from uffc_fast.training.tasks.single_photo import Recipe, Region

_MOST_REGIONS = 32
_RECIPE = Recipe()


def _region(gap: Gap, window: windows.Window, surround: int) -> Region:
    margin = surround * window.shrink
    box = tuple(slice(max(0, span.start - margin), span.stop + margin) for span in window.box)
    image, unknown = reduced(gap.planes[box][:, :, :3], gap.unknown[box], window.shrink)
    target = window.target[:: window.shrink, :: window.shrink]
    return Region(
        image=mirrored(image[None])[0],
        known=mirrored(~unknown[None, None])[0],
        hole=torch.from_numpy(target.copy()),
    )


@torch.inference_mode(False)
def fit(
    gap: Gap,
    start: Generator | None = None,
    steps: int | None = None,
    precision: str | None = None,
    device_name: str | None = None,
    recipe: Recipe = _RECIPE,
) -> tuple[Generator, windows.Reach]:
    """A model for this photo's holes, and the windows that it is to be run on.

    Args:
        gap: the photo. None of its unknown pixels is read.
        start: a model to adapt a copy of, in place of starting from scratch.
        steps: the most to take, in place of the recipe's.
        precision: by default the fastest on the device.
        device_name: by default a GPU, if there is one.
        recipe: how it learns.

    Raises:
        InputError: an option is out of range, or the device cannot be used.
        TrainingError: the loss is not finite, or there is no memory for a step.
    """
    if steps is not None:
        recipe = replace(recipe, steps=steps)
    device = pick_device(device_name)
    reach = windows.Reach(
        smallest=recipe.crop,
        context=(recipe.crop - recipe.thickest) // 2,
        thickest=recipe.thickest,
        window=recipe.crop,
    )
    every = list(windows.windows(gap.hole, reach))
    stride = math.ceil(len(every) / _MOST_REGIONS)
    regions = [_region(gap, window, recipe.surround) for window in every[::stride]]
    return single_photo.train(regions, recipe, start, precision, device), reach

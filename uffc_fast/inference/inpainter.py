"""Filling the holes of a photo in place, whatever its colours and depth."""

import itertools
import logging
from collections.abc import Iterable
from typing import NamedTuple, get_args

import numpy as np
import torch

from uffc_fast.data.masks import LARGE_HOLE
from uffc_fast.data.pictures.photo import Photo
from uffc_fast.data.pictures.strokes import grown
from uffc_fast.errors import InputError
from uffc_fast.hardware import Precision, pick_device
from uffc_fast.inference import by_model, by_patches, channels, windows
from uffc_fast.inference.channels import Gap
from uffc_fast.inference.runner import Runner
from uffc_fast.models.config import MIN_SIDE
from uffc_fast.models.generator import Generator

_log = logging.getLogger("uffc_fast")

MAX_FULL_PIXELS = 4096 * 4096


class Settled(NamedTuple):
    """A photo and the hole that `Inpainter.settle` returned for it."""

    photo: Photo
    hole: np.ndarray
    what: object = "the mask"  # its name, for if it is empty


def _check_effects(
    has_model: bool, learns: bool, fit: bool, device: str | None, **for_a_network: object
) -> None:
    if has_model and learns and not fit:
        raise InputError("steps is for learning from the photo: add fit, or give no model")
    if has_model and not learns and device is not None:
        raise InputError(
            f"device has no effect on a model, which runs where it is: give model.to({device!r})"
        )
    for name, given in for_a_network.items():
        if given and not (has_model or learns):
            raise InputError(f"{name} has no effect without a model or fit; leave it out")


class Inpainter:
    """A model and the choices round it. With no model, it fills from patches of each photo.

    Keep one for many pictures: it holds a packed copy of the weights, and on a GPU its graphs.
    """

    def __init__(
        self,
        model: Generator | None,
        *,
        precision: str | None = None,
        full: bool = False,
        invert: bool = False,
        dilate: int = 0,
        large_hole: bool = False,
        fit: bool = False,
        steps: int | None = None,
        device: str | None = None,
        pack: bool = True,
    ) -> None:
        """Choose how holes are read and filled.

        `model`: it runs on the device that it is on. With None, holes are filled from patches.
        `precision`: float32, bfloat16 or float16; by default the model's own, where that is fast.
        `full`: run the whole frame, not windows round the holes.
        `invert`: take the rest of the mask as the hole, which makes it the black.
        `dilate`: grow the hole by this many pixels each way.
        `large_hole`: allow a hole of over 80 % of the photo.
        `fit`: learn from each photo first, by adapting a copy of `model` or else from scratch.
        `steps`: the most that it learns for. With no model, it implies `fit`.
        `device`: where it searches with no model, and where it learns. By default a GPU, if any.
        `pack`: run a faster copy, which does not follow later changes to `model`.

        Raises `InputError` for an option that is out of range or would have no effect.
        """
        if dilate < 0:
            raise InputError(f"dilate must be 0 or more, not {dilate}")
        if precision not in (None, *get_args(Precision)):
            names = ", ".join(get_args(Precision))
            raise InputError(f"precision must be one of {names}, not {precision!r}")
        if steps is not None and steps < 1:
            raise InputError(f"steps must be 1 or more, not {steps}")
        self._learns = fit or steps is not None
        _check_effects(model is not None, self._learns, fit, device, precision=precision, full=full)
        if device is not None:
            pick_device(device)
        self.invert = invert  # for whoever reads the mask
        self._model, self._precision, self._steps, self._device = model, precision, steps, device
        self._runner = None if model is None or fit else Runner(model, precision, pack)
        self._full, self._dilate, self._large_hole = full, dilate, large_hole

    def _fillable(self, photo: Photo, drawn: np.ndarray) -> np.ndarray:
        (height, width), size = photo.seen.shape[:2], f"{drawn.shape[1]}x{drawn.shape[0]}"
        if drawn.shape != (height, width):
            raise InputError(f"the mask is {size}, but the photo is {width}x{height}")
        # A strip is padded to the model's least side, and costs what that does.
        if self._full and max(height, MIN_SIDE) * max(width, MIN_SIDE) > MAX_FULL_PIXELS:
            raise InputError(
                f"--full takes up to 4096x4096 pixels, and the photo is {width}x{height}"
            )
        hole = grown(drawn, min(self._dilate, max(height, width))) if self._dilate else drawn
        if hole.all():
            raise InputError(
                f"the mask ({size}) covers all of the photo ({width}x{height}), which leaves "
                f"nothing to fill from; {'black' if self.invert else 'white'} is the hole"
            )
        return hole

    def settle(self, photo: Photo, drawn: np.ndarray) -> np.ndarray:
        """The hole to fill, given the boolean one that a user drew on the photo as it is seen.

        Raises `InputError` if it cannot be filled, or is so large that it is probably a mistake.
        """
        hole = self._fillable(photo, drawn)
        share = np.count_nonzero(hole) / hole.size
        if share > LARGE_HOLE and not self._large_hole:
            raise InputError(
                f"the hole is {share:.0%} of the photo. If the rest of it is what you meant, "
                f"{'leave out' if self.invert else 'add'} --invert; to fill it as it is, add "
                "--large-hole (in Python, invert=True and large_hole=True)"
            )
        return hole

    def _by_model(self, gaps: list[Gap], runner: Runner, reach: windows.Reach) -> None:
        def network(images: torch.Tensor, holes: torch.Tensor) -> torch.Tensor:
            return torch.stack([runner(*pair) for pair in zip(images, holes, strict=True)])

        by_model.fill(gaps, network, None if self._full else reach)

    def _learn_and_fill(self, gap: Gap) -> None:
        from uffc_fast.inference.fit import fit

        model, reach = fit(gap, self._model, self._steps, self._precision, self._device)
        runner = Runner(model, self._precision)
        if self._model is not None:
            self._by_model([gap], runner, reach)
            return
        guide = Gap(gap.planes.copy(), gap.hole, gap.unknown.copy())
        self._by_model([guide], runner, reach)
        by_patches.fill(gap, pick_device(self._device), guide.planes)

    def _fill_gaps(self, gaps: list[Gap]) -> None:
        if self._runner is not None:
            self._by_model(gaps, self._runner, windows.Reach.of(self._runner.model.config.size))
            return
        for gap in gaps:
            if self._learns:
                self._learn_and_fill(gap)
            else:
                by_patches.fill(gap, pick_device(self._device))

    def fill_together(self, jobs: Iterable[Settled]) -> None:
        """Fill several photos in place. A model takes their windows of equal size as batches."""
        series = []
        for photo, hole, what in jobs:
            if hole.any():
                series.append(channels.gaps(photo, hole))
            else:
                _log.warning("Nothing to fill: %s is empty, so the photo is unchanged.", what)
        for gaps in itertools.zip_longest(*series):
            self._fill_gaps([gap for gap in gaps if gap is not None])

    def fill_settled(self, photo: Photo, hole: np.ndarray, what: object = "the mask") -> None:
        """Fill, in place, a hole that `settle` returned. `what` names the mask if it is empty."""
        self.fill_together([Settled(photo, hole, what)])

    def fill(self, photo: Photo, hole: np.ndarray) -> None:
        """Fill, in place, a hole that is known to be meant however large it is, as in scoring."""
        self.fill_settled(photo, self._fillable(photo, hole))

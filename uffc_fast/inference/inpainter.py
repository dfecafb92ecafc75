"""Filling the holes of a photo in place, whatever its colours and depth."""

import itertools
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
import torch

from uffc_fast.data.masks import LARGE_HOLE
from uffc_fast.data.pictures.photo import Photo
from uffc_fast.data.pictures.strokes import grown
from uffc_fast.errors import InputError
from uffc_fast.hardware import Precision, pick_device
from uffc_fast.inference import arguments, by_model, by_patches, channels, windows
from uffc_fast.inference.arguments import Masks, Picture, Place
from uffc_fast.inference.channels import Gap
from uffc_fast.inference.runner import Runner
from uffc_fast.models.config import MIN_SIDE
from uffc_fast.models.generator import Generator
from uffc_fast.weights.models import load

_log = logging.getLogger("uffc_fast")

MAX_FULL_PIXELS = 4096 * 4096


class Settled(NamedTuple):
    """A photo and the hole that `Inpainter.settle` returned for it."""

    photo: Photo
    hole: np.ndarray
    what: object = "the mask"  # its name, for if it is empty


def _check_effects(
    model: object, learns: bool, fit: bool, device: str | None, **for_a_network: object
) -> None:
    if not isinstance(model, Generator | str | os.PathLike | None):
        raise InputError(
            f"the model must be a generator, a name, a path or None, not {type(model).__name__}"
        )
    has_model = model is not None
    if has_model and learns and not fit:
        raise InputError("steps is for learning from the photo: add fit, or give no model")
    if isinstance(model, Generator) and not learns and device is not None:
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
        model: Generator | Place | None,
        *,
        precision: str | None = None,
        full: bool = False,
        detail: bool = True,
        invert: bool = False,
        dilate: int = 0,
        large_hole: bool = False,
        fit: bool = False,
        steps: int | None = None,
        device: str | None = None,
        pack: bool = True,
    ) -> None:
        """Choose how holes are read and filled.

        `model`: a generator, which runs on the device that it is on; a name or path that `load`
            takes; or None, to fill from patches of the photo.
        `precision`: float32, bfloat16 or float16; by default the model's own, where that is fast.
        `full`: run the whole frame, not windows round the holes.
        `detail`: give a hole that the model filled at a reduced size fine detail from the photo.
        `invert`: take the rest of the mask as the hole, which makes it the black.
        `dilate`: grow the hole by this many pixels each way.
        `large_hole`: allow a hole of over 80 % of the photo.
        `fit`: learn from each photo first, by adapting a copy of `model` or else from scratch.
        `steps`: the most that it learns for. With no model, it implies `fit`.
        `device`: for a model given by name, for no model, and for learning. By default any GPU.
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
        _check_effects(model, self._learns, fit, device, precision=precision, full=full)
        if not detail and (model is None or full):
            raise InputError("detail is for a model's reduced windows, so it has no effect here")
        if isinstance(model, str | os.PathLike):
            model = load(model, device=pick_device(device))
        elif device is not None:
            pick_device(device)
        self.invert = invert  # for whoever reads the mask
        self._model, self._precision, self._steps, self._device = model, precision, steps, device
        self._runner = None if model is None or fit else Runner(model, precision, pack)
        self._full, self._detail, self._dilate, self._large_hole = full, detail, dilate, large_hole
        self.takes_batches = self._runner is not None

    def __call__(self, image: Picture | Sequence[Picture], mask: Masks = None) -> Any:
        """A copy of `image` with the hole that `mask` shows filled.

        `image` is a PIL image, an array, a tensor, a batch or a list, and comes back as the same
        kind; or it is a path, and comes back as a PIL image. A batch or a list takes one mask for
        each picture, or one for all. With no mask, the hole is the part that is not opaque.

        Raises `InputError`, before any is filled, for an image or a mask that cannot be used.
        """
        given = arguments.unpack(image)
        pairs = zip(given.photos, arguments.holes(mask, given, self.invert), strict=True)
        self.fill_together([Settled(photo, self.settle(photo, drawn)) for photo, drawn in pairs])
        return given.result()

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

    def _detail_on(self, model: Generator) -> torch.device | None:
        return next(model.parameters()).device if self._detail else None

    def _learn_and_fill(self, gap: Gap) -> None:
        from uffc_fast.inference.fit import fit

        model, reach = fit(gap, self._model, self._steps, self._precision, self._device)
        runner, within = Runner(model, self._precision), None if self._full else reach
        if self._model is not None:
            by_model.fill([gap], runner, within, self._detail_on(model))
            return
        guide = Gap(gap.planes.copy(), gap.hole, gap.unknown.copy())
        by_model.fill([guide], runner, within)
        by_patches.fill(gap, pick_device(self._device), guide.planes)

    def _fill_gaps(self, gaps: list[Gap]) -> None:
        if self._runner is not None:
            assert self._model is not None
            reach = None if self._full else windows.Reach.of(self._model.config.size)
            by_model.fill(gaps, self._runner, reach, self._detail_on(self._model))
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

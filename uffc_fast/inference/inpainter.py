"""Filling the holes of a photo in place, whatever its colours and depth."""

import logging
from typing import get_args

import numpy as np

from uffc_fast.data.masks import LARGE_HOLE
from uffc_fast.data.pictures.photo import Photo
from uffc_fast.data.pictures.strokes import grown
from uffc_fast.errors import InputError
from uffc_fast.hardware import Precision, pick_device
from uffc_fast.inference import windows
from uffc_fast.inference.channels import fill_channels
from uffc_fast.inference.runner import Runner
from uffc_fast.models.config import MIN_SIDE
from uffc_fast.models.generator import Generator

_log = logging.getLogger("uffc_fast")

MAX_FULL_PIXELS = 4096 * 4096


def _check_learning(has_model: bool, fit: bool, steps: int | None, device: str | None) -> None:
    learns = fit or not has_model
    if fit and not has_model:
        raise InputError("fit adapts a model, so it has no effect without one; leave it out")
    if steps is not None and not learns:
        raise InputError("steps is for learning from the photo: add fit, or give no model")
    if steps is not None and steps < 1:
        raise InputError(f"steps must be 1 or more, not {steps}")
    if device is not None and not learns:
        raise InputError(
            f"device has no effect on a model, which runs where it is: give model.to({device!r})"
        )
    if device is not None:
        pick_device(device)


class Inpainter:
    """A model and the choices round it. With no model, or with `fit`, it learns from each photo.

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

        `model`: it runs on the device that it is on. With None, each photo is learned anew.
        `precision`: float32, bfloat16 or float16; by default the model's own, where that is fast.
        `full`: run the whole frame, not windows round the holes.
        `invert`: take the rest of the mask as the hole, which makes it the black.
        `dilate`: grow the hole by this many pixels each way.
        `large_hole`: allow a hole of over 80 % of the photo.
        `fit`: adapt a copy of `model` to each photo first.
        `steps`, `device`: how long at most, and where, it learns from the photo.
        `pack`: run a faster copy, which does not follow later changes to `model`.

        Raises `InputError` for an option that is out of range or would have no effect.
        """
        if dilate < 0:
            raise InputError(f"dilate must be 0 or more, not {dilate}")
        if precision not in (None, *get_args(Precision)):
            names = ", ".join(get_args(Precision))
            raise InputError(f"precision must be one of {names}, not {precision!r}")
        _check_learning(model is not None, fit, steps, device)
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

    def _learn(
        self, planes: np.ndarray, hole: np.ndarray, hidden: np.ndarray | None
    ) -> tuple[Runner, windows.Reach]:
        from uffc_fast.inference.fit import fit

        if hidden is not None and hidden.any():
            visible = planes[~(hidden | hole)]
            planes = planes.copy()
            planes[hidden] = visible.mean(0, dtype=np.float64) if visible.size else 0
        model, reach = fit(planes, hole, self._model, self._steps, self._precision, self._device)
        return Runner(model, self._precision), reach

    def _fill_planes(self, planes: np.ndarray, hole: np.ndarray, hidden: np.ndarray | None) -> None:
        if self._runner is None:
            runner, reach = self._learn(planes, hole, hidden)
        else:
            runner, reach = self._runner, windows.Reach.of(self._runner.model.config.size)
        unknown = hole.copy() if hidden is None else hole | hidden
        for window in [windows.whole_frame(hole)] if self._full else windows.windows(hole, reach):
            windows.apply(planes, unknown, window, runner)

    def fill_settled(self, photo: Photo, hole: np.ndarray, what: object = "the mask") -> None:
        """Fill, in place, a hole that `settle` returned. `what` names the mask if it is empty."""
        if hole.any():
            fill_channels(photo, hole, self._fill_planes)
        else:
            _log.warning("Nothing to fill: %s is empty, so the photo is unchanged.", what)

    def fill(self, photo: Photo, hole: np.ndarray) -> None:
        """Fill, in place, a hole that is known to be meant however large it is, as in scoring."""
        self.fill_settled(photo, self._fillable(photo, hole))

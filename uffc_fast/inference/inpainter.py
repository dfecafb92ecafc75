"""Filling the holes of a photo in place, whatever its colours and depth."""

import logging
from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from uffc_fast.data.pictures.photo import CHANNELS, Photo
from uffc_fast.errors import InputError
from uffc_fast.inference import windows
from uffc_fast.inference.runner import Runner
from uffc_fast.models.generator import Generator

_log = logging.getLogger("uffc_fast")

MAX_FULL_PIXELS = 4096 * 4096


def _planes(photo: Photo) -> Iterator[np.ndarray]:
    """Views of 1 or 3 channels for the model to fill. When they have been, so has the photo."""
    pixels = photo.seen
    if photo.palette is not None:
        from scipy.spatial import KDTree

        colours = photo.palette[pixels[:, :, 0]]
        yield colours[:, :, :3]
        changed = (colours != photo.palette[pixels[:, :, 0]]).any(2)
        weights = np.array([1, 1, 1, 1000])  # the nearest colour of the same opacity
        pixels[changed, 0] = KDTree(photo.palette * weights).query(colours[changed] * weights)[1]
    elif photo.colour == "cmyk":
        # The inks as they are, not through RGB, so that the fill has the photo's own separation.
        np.invert(pixels, out=pixels)
        yield from (pixels[:, :, :3], pixels[:, :, 3:])
        np.invert(pixels, out=pixels)
    else:
        yield pixels[:, :, : CHANNELS[photo.colour]]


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
        if dilate < 0:
            raise InputError(f"dilate must be 0 or more, not {dilate}")
        if steps is not None and model is not None and not fit:
            raise InputError("steps is for learning from the photo: add fit, or give no model")
        self._model, self._precision, self._steps, self._device = model, precision, steps, device
        self._runner = None if model is None or fit else Runner(model, precision, pack)
        self._full, self._invert, self._dilate = full, invert, dilate
        self._large_hole = large_hole

    def _settle(self, photo: Photo, mask: np.ndarray) -> np.ndarray:
        (height, width), size = photo.seen.shape[:2], f"{mask.shape[1]}x{mask.shape[0]}"
        if mask.shape != (height, width):
            turned = " as it is seen, after its EXIF rotation" if photo.turn > 4 else ""
            raise InputError(f"the mask is {size}, but the photo is {width}x{height}{turned}")
        if self._full and height * width > MAX_FULL_PIXELS:
            raise InputError(
                f"--full takes up to 4096x4096 pixels, and the photo is {width}x{height}"
            )
        hole = ~mask if self._invert else mask
        if self._dilate:
            hole = ndimage.maximum_filter(hole, 2 * min(self._dilate, max(hole.shape)) + 1)
        if hole.all():
            raise InputError(
                f"the mask ({size}) covers all of the photo ({width}x{height}), which leaves "
                "nothing to fill from; white is the hole"
            )
        return hole

    def _learn(self, planes: np.ndarray, hole: np.ndarray) -> tuple[Runner, windows.Reach]:
        from uffc_fast.inference.fit import fit

        model, reach = fit(planes, hole, self._model, self._steps, self._precision, self._device)
        return Runner(model), reach

    def fill(self, photo: Photo, mask: np.ndarray, what: object = "the mask") -> None:
        """`mask` is boolean, and matches the photo as it is seen."""
        hole = self._settle(photo, mask)
        if not hole.any():
            _log.warning("Nothing to fill: %s is empty, so the photo is unchanged.", what)
            return
        for planes in _planes(photo):
            if self._runner is None:
                runner, reach = self._learn(planes, hole)
            else:
                runner, reach = self._runner, windows.Reach.of(self._runner.model.config.size)
            remaining = hole.copy()
            for window in (
                [windows.whole_frame(hole)] if self._full else windows.windows(hole, reach)
            ):
                windows.apply(planes, remaining, window, runner)

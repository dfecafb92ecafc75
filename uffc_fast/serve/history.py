"""Undo and redo, keeping only the pixels that each fill replaced."""

import copy
from collections.abc import Sequence
from http import HTTPStatus

import numpy as np

from uffc_fast.data.pictures.strokes import bounds
from uffc_fast.serve.limits import Limits, Refusal

Box = tuple[slice, slice]
Layers = Sequence[np.ndarray]  # each [H, W] or [H, W, C]


class _Edit:
    """The values that the layers do not have in one hole: the old ones, or once undone the new."""

    def __init__(self, hole: np.ndarray, filled: Layers) -> None:
        self.box = bounds(hole)
        inside = hole[self.box]
        self._shape, self._bits = inside.shape, np.packbits(inside)
        self._values = [layer[self.box][inside] for layer in filled]
        self.nbytes = self._bits.nbytes + sum(values.nbytes for values in self._values)

    def swap(self, layers: Layers) -> None:
        rows, columns = self._shape
        inside = np.unpackbits(self._bits, count=rows * columns).view(bool).reshape(self._shape)
        replaced = [layer[self.box][inside] for layer in layers]
        for layer, values in zip(layers, self._values, strict=True):
            layer[self.box][inside] = values
        self._values = replaced


class History:
    """Changes `layers` in place. Each change returns the box that it lies in."""

    def __init__(self, layers: Layers, limits: Limits) -> None:
        self._layers, self._limits = layers, limits
        self.done: list[_Edit] = []
        self.undone: list[_Edit] = []

    def copy_for(self, layers: Layers) -> "History":
        """The same fills, to be undone and redone in `layers`, which are copies of its own."""
        twin = History(layers, self._limits)
        # An edit replaces its arrays and never writes into them, so they can be shared.
        twin.done = [copy.copy(edit) for edit in self.done]
        twin.undone = [copy.copy(edit) for edit in self.undone]
        return twin

    def apply(self, hole: np.ndarray, filled: Layers) -> Box:
        """Take `hole` from `filled`. Past the limits the oldest edits can no longer be undone."""
        self.undone = [_Edit(hole, filled)]
        box = self.redo()
        del self.done[: -self._limits.history]
        while len(self.done) > 1 and sum(e.nbytes for e in self.done) > self._limits.history_bytes:
            del self.done[0]
        return box

    def _move(self, source: list[_Edit], target: list[_Edit], verb: str) -> Box:
        if not source:
            raise Refusal(HTTPStatus.CONFLICT, f"there is no fill to {verb}")
        source[-1].swap(self._layers)
        target.append(source.pop())
        return target[-1].box

    def undo(self) -> Box:
        """Raises `Refusal` if nothing is left to undo."""
        return self._move(self.done, self.undone, "undo")

    def redo(self) -> Box:
        """Raises `Refusal` if nothing was undone."""
        return self._move(self.undone, self.done, "redo")

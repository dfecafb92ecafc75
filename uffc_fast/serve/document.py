"""A photo that a page has open: its own pixels at their full depth, its fills, and its previews."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uffc_fast.data.pictures import pillow, png, writing
from uffc_fast.data.pictures.metadata import Metadata
from uffc_fast.data.pictures.photo import Photo
from uffc_fast.data.pictures.reading import read_photo
from uffc_fast.data.pictures.sources import Upload
from uffc_fast.errors import InputError
from uffc_fast.inference.inpainter import Inpainter
from uffc_fast.serve import formats, paint
from uffc_fast.serve.history import Box, History
from uffc_fast.serve.limits import Limits
from uffc_fast.serve.preview import TILE, Preview


class Download(NamedTuple):
    """A file for the user to keep."""

    name: Path
    content: bytes
    remarks: list[str]


def _copy(photo: Photo) -> Photo:
    spare = None if photo.spare is None else photo.spare.copy()
    return replace(photo, pixels=photo.pixels.copy(), spare=spare)


def _layers(photo: Photo, filled: np.ndarray) -> list[np.ndarray]:
    """Everything that a fill changes, the right way up."""
    spare = [] if photo.spare is None else [pillow.upright(photo.spare, photo.turn)]
    return [filled, photo.seen, *spare]


class Document:
    """One thread at a time may change it, while others read its state and its previews."""

    def __init__(self, upload: Upload, limits: Limits) -> None:
        """Raises `InputError` for a file that `uffc inpaint` would refuse."""
        original = read_photo(upload)
        self._name, self._photo = upload.name, _copy(original)
        self.height, self.width = original.seen.shape[:2]
        self._filled = np.zeros((self.height, self.width), bool)
        self._history = History(_layers(self._photo, self._filled), limits)
        self._revision = 0
        self._is_edited = False
        # Offered first is a format that keeps every pixel and every channel.
        needs_tiff = formats.own_suffix(upload) == ".tif" or original.colour == "cmyk"
        self._suffixes = formats.suffixes_for(original, ".tif" if needs_tiff else ".png")
        before = Preview(original)
        self.previews = {"original": before, "current": Preview(self._photo, before)}

    def copy(self) -> "Document":
        """One with the same fills and history, whose changes leave this one alone."""
        twin = copy.copy(self)
        twin._photo, twin._filled = _copy(self._photo), self._filled.copy()
        twin._history = self._history.copy_for(_layers(twin._photo, twin._filled))
        twin.previews = self.previews | {"current": Preview(twin._photo, self.previews["current"])}
        return twin

    def state(self) -> dict[str, Any]:
        """What the page needs to know of it."""
        return {
            "name": self._name,
            "width": self.width,
            "height": self.height,
            "bits": 1 if self._photo.pixels.dtype == bool else 8 * self._photo.pixels.itemsize,
            "tile": TILE,
            "levels": self.previews["current"].levels,
            "maxBrush": paint.MAX_BRUSH,
            "formats": [suffix[1:] for suffix in self._suffixes],
            "isJpeg": bool(self._photo.jpeg),
            "revision": self._revision,
            "isEdited": self._is_edited,
            "undoable": len(self._history.done),
            "redoable": len(self._history.undone),
        }

    def _changed(self, box: Box) -> dict[str, Any]:
        self.previews["current"].refresh(box)
        self._revision += 1
        self._is_edited = bool(self._filled.any())
        rows, columns = box
        edges = (columns.start, rows.start, columns.stop, rows.stop)
        return self.state() | {"changed": [int(edge) for edge in edges]}

    def fill(self, inpainter: Inpainter, shapes: list[paint.Shape]) -> dict[str, Any]:
        """Fill what `shapes` cover. Returns the new state, with the box that has changed."""
        hole = paint.hole_of(shapes, self.height, self.width)
        if not hole.any():
            raise InputError("there is no paint on the photo, so nothing to fill")
        # On a copy, so that a failure changes nothing and no tile shows the work half done.
        filled = _copy(self._photo)
        inpainter.fill(filled, hole)
        return self._changed(self._history.apply(hole, _layers(filled, hole)))

    def undo(self) -> dict[str, Any]:
        """Take back the last fill. Returns what `fill` does."""
        return self._changed(self._history.undo())

    def redo(self) -> dict[str, Any]:
        """Put back the last fill that was undone. Returns what `fill` does."""
        return self._changed(self._history.redo())

    def result(self, kind: str) -> Download:
        """The photo as it is now, encoded once from its own pixels however many fills it has."""
        if f".{kind}" not in self._suffixes:
            raise InputError(f"this photo can be saved as {' '.join(self._suffixes)}")
        name = Path(f"{Path(self._name).stem}_inpainted.{kind}")
        writing.check_before_filling(name, self._photo, self._filled)
        content, remarks = writing.encode_photo(self._photo, self._filled, name)
        return Download(name, content, list(remarks))

    def mask(self, shapes: list[paint.Shape]) -> Download:
        """White on black: all that is filled, and what `shapes` cover."""
        hole = self._filled | paint.hole_of(shapes, self.height, self.width)
        content = png.encode(hole[:, :, None], None, Metadata())
        return Download(Path(f"{Path(self._name).stem}_mask.png"), content, [])

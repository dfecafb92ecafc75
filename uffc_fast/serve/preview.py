"""What the browser is shown of a photo: tiles in 8-bit sRGB, at every power of two of reduction."""

import io
import itertools
from http import HTTPStatus

import numpy as np
from PIL import Image, ImageCms

from uffc_fast.data.pictures import png
from uffc_fast.data.pictures.metadata import Metadata
from uffc_fast.data.pictures.photo import Photo
from uffc_fast.serve.history import Box
from uffc_fast.serve.limits import Refusal

TILE = 512
_KEPT = 4  # the reduction that is kept in memory; coarser tiles come from it, finer from the photo
_MODES = {"grey": "L", "rgb": "RGB", "cmyk": "CMYK"}


def _image(planes: np.ndarray, mode: str) -> Image.Image:
    if planes.dtype == bool:
        planes = planes * np.uint8(255)
    elif planes.dtype == np.uint16:
        planes = (planes >> 8).astype(np.uint8)
    return Image.frombytes(mode, planes.shape[1::-1], np.ascontiguousarray(planes).data)


def _to_srgb(photo: Photo) -> ImageCms.ImageCmsTransform | None:
    """None without a profile, or with one that is damaged or for other channels, as in a viewer."""
    try:
        profile, srgb = io.BytesIO(photo.metadata.icc), ImageCms.createProfile("sRGB")
        flags = ImageCms.Flags.NOCACHE  # so that threads may share it
        return ImageCms.buildTransform(profile, srgb, _MODES[photo.colour], "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None


class Preview:
    """Tiles of `photo`. One of level n shows a square of `TILE` x 2^n of its pixels."""

    def __init__(self, photo: Photo, same: "Preview | None" = None) -> None:
        """`same` is the preview of an equal photo, which saves reducing this one."""
        self._photo = photo
        self._height, self._width = photo.seen.shape[:2]
        self.levels = ((max(self._height, self._width) - 1) // TILE).bit_length() + 1
        self._transform = _to_srgb(photo)
        if same is not None:
            self._reduced: Image.Image = same._reduced.copy()
            return
        mode = self._rendered(0, 0, 1, 1).mode
        self._reduced = Image.new(mode, (-(-self._width // _KEPT), -(-self._height // _KEPT)))
        self.refresh((slice(0, self._height), slice(0, self._width)))

    def _rendered(self, left: int, top: int, side: int, factor: int) -> Image.Image:
        part = self._photo.seen[top : top + side, left : left + side]
        colours, alpha = Photo(part, self._photo.colour, palette=self._photo.palette).channels()
        image = _image(colours, _MODES[self._photo.colour]).reduce(factor)
        image = self._transform.apply(image) if self._transform else image.convert("RGB")
        if alpha is not None:
            image.putalpha(_image(alpha, "L").reduce(factor))
        return image

    def refresh(self, box: Box) -> None:
        """Follow a change to the photo inside `box`."""
        starts = (range(span.start - span.start % TILE, span.stop, TILE) for span in box)
        for top, left in itertools.product(*starts):
            part = self._rendered(left, top, TILE, _KEPT)
            self._reduced.paste(part, (left // _KEPT, top // _KEPT))

    def _tile(self, level: int, column: int, row: int) -> Image.Image:
        factor = 1 << min(level, self.levels)
        side = TILE * factor
        left, top = column * side, row * side
        if level >= self.levels or left >= self._width or top >= self._height:
            raise Refusal(HTTPStatus.NOT_FOUND, "the photo has no such tile")
        if factor < _KEPT:
            return self._rendered(left, top, side, factor)
        right = min((left + side) // _KEPT, self._reduced.width)
        bottom = min((top + side) // _KEPT, self._reduced.height)
        return self._reduced.reduce(factor // _KEPT, (left // _KEPT, top // _KEPT, right, bottom))

    def tile(self, level: int, column: int, row: int) -> tuple[bytes, str]:
        """A tile's file and its media type. Level 0, in which pixels are examined, is lossless."""
        image = self._tile(level, column, row)
        if level == 0 or image.mode == "RGBA":
            return png.encode(np.asarray(image), None, Metadata()), "image/png"
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=93, subsampling=0)
        return buffer.getvalue(), "image/jpeg"

"""A photo exactly as its file holds it: the integers, and what says how to show them."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from PIL import Image

from uffc_fast.data.pictures import pillow
from uffc_fast.data.pictures.metadata import Metadata
from uffc_fast.errors import InputError

Colour = Literal["grey", "rgb", "cmyk"]
CHANNELS: dict[Colour, int] = {"grey": 1, "rgb": 3, "cmyk": 4}
_COLOURS: dict[str, Colour] = {
    **dict.fromkeys(("1", "L", "LA", "I", "I;16", "I;16L", "I;16B"), "grey"),
    **dict.fromkeys(("P", "RGB", "RGBA"), "rgb"),
    "CMYK": "cmyk",
}


def full_scale(dtype: np.dtype) -> float:
    """The value of white, and of full opacity, in pixels of this type."""
    return float(np.iinfo(dtype).max) if dtype.kind == "u" else 1.0


@dataclass
class Photo:
    """Pixels as they are stored, with what is needed to show them and to write them again."""

    pixels: np.ndarray  # [H, W, C] as stored; any channel past the colour's is alpha
    colour: Colour
    turn: int = 1  # EXIF orientation
    palette: np.ndarray | None = None  # [N, 4]; then `pixels` holds indices
    spare: np.ndarray | None = None  # [H, W, N]: a TIFF's further channels, which are not alpha
    metadata: Metadata = field(default_factory=Metadata)
    jpeg: bytes = b""  # the JPEG that `pixels` came from, without its metadata
    is_lossy: bool = False  # whether its format adds noise of its own

    @classmethod
    def of(cls, pixels: np.ndarray, turn: int = 1) -> "Photo":
        """From grey or RGB pixels, [H, W] or [H, W, C], with or without alpha."""
        pixels = np.atleast_3d(pixels)
        return cls(pixels, "grey" if pixels.shape[2] < 3 else "rgb", turn)

    @property
    def seen(self) -> np.ndarray:
        """A writable view, the right way up."""
        return pillow.upright(self.pixels, self.turn)

    def channels(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The colours [H, W, C] and any alpha [H, W], the right way up.

        They are views, except that a palette is looked up.
        """
        if self.palette is None:
            pixels = self.seen
        else:
            is_opaque = self.palette[:, 3].min() == 255
            pixels = self.palette[self.seen[:, :, 0], : 3 if is_opaque else 4]
        count = CHANNELS[self.colour]
        return pixels[:, :, :count], pixels[:, :, count] if pixels.shape[2] > count else None


def _palette(image: Image.Image, largest_index: int) -> np.ndarray:
    every = image.crop((0, 0, 256, 1))
    every.putdata(range(256))
    length = max(len(image.getpalette() or ()) // 3, largest_index + 1)
    return np.array(every.convert("RGBA"))[0, :length]


def from_image(image: Image.Image, what: object = "the image") -> Photo:
    """A copy of an image's pixels, without its metadata. A colour key becomes alpha.

    Raises `InputError`, naming `what`, if it is too large or has a mode that cannot be filled.
    """
    if image.mode not in _COLOURS:
        raise InputError(
            f"{what} has mode {image.mode}; convert it to 8 or 16-bit RGB, grey or CMYK"
        )
    pillow.check_size(*image.size, what)
    if image.mode in ("L", "RGB") and image.has_transparency_data:
        pixels = np.array(image.convert(f"{image.mode}A"))
    else:
        pixels = np.atleast_3d(np.array(image))
    if image.mode.startswith("I"):
        if pixels.min() < 0 or pixels.max() > 65535:
            raise InputError(f"{what} has 32-bit samples; convert it to 8 or 16 bits")
        pixels = pixels.astype(np.uint16)
    palette = _palette(image, int(pixels.max())) if image.mode == "P" else None
    return Photo(pixels, _COLOURS[image.mode], pillow.orientation(image), palette)

"""Square crops of photos: random and augmented for training, central for scoring."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageOps

from uffc_fast.data.photos import is_sheet
from uffc_fast.data.pictures import pillow
from uffc_fast.errors import InputError
from uffc_fast.settings import check_ranges

_LUMA = np.array([0.299, 0.587, 0.114])


@dataclass(frozen=True)
class Augmentation:
    """How training crops vary. Raises `InputError` for a value that is out of range."""

    scale: float = 16.0  # a crop covers from 1 to this many times its size, as the photo allows
    flip: bool = True
    colour: float = 0.1  # brightness, contrast and saturation each change by up to this share

    def __post_init__(self) -> None:
        check_ranges(self, scale=(1, 1024), colour=(0, 1))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    with pillow.opened(path) as image:
        if is_sheet(path, image.size):
            raise InputError(f"{path} is a contact sheet, not a photo")
        yield image


def _cut(image: Image.Image, size: int, side: float, across: float, down: float) -> Image.Image:
    """A square of `side` pixels, placed at the given shares of the slack, resized to `size`."""
    width, height = image.size
    zoom = side / size
    # A JPEG decodes at a half, a quarter or an eighth of its size for that much less work.
    shrink = 1.0
    if draft := image.draft(None, (math.ceil(width / zoom), math.ceil(height / zoom))):
        _, (_, _, decoded_width, _) = draft
        shrink = decoded_width / width
    left = int(across * (width - side)) * shrink
    top = int(down * (height - side)) * shrink
    right = left + side * shrink
    bottom = top + side * shrink

    # Whole pixels are cut out first, so that only they are converted.
    x, y = int(left), int(top)
    part = pillow.to_rgb(image.crop((x, y, math.ceil(right), math.ceil(bottom))))
    box = (left - x, top - y, right - x, bottom - y)
    return part.resize((size, size), Image.Resampling.BICUBIC, box)


def _recolour(crop: Image.Image, rng: Generator, strength: float) -> Image.Image:
    brightness, contrast, saturation = 1 + rng.uniform(-strength, strength, 3)
    matrix = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    offset = np.full((3, 1), 128 * brightness * (1 - contrast))
    return crop.convert("RGB", tuple(np.hstack((matrix, offset)).flat))


def random_crop(path: Path, size: int, rng: Generator, augmentation: Augmentation) -> np.ndarray:
    """A uint8 [size, size, 3] crop, the right way up. A photo smaller than that is enlarged.

    Args:
        path: the photo.
        size: the crop's side.
        rng: it decides the place and the augmentation.
        augmentation: how far the scale, the direction and the colours may vary.

    Raises:
        InputError: the file cannot be read, or is a contact sheet.
    """
    with _opened(path) as image:
        largest = min(*image.size, size * augmentation.scale)
        side = min(largest, round(size * (largest / size) ** rng.random()))
        crop = _cut(image, size, side, across=rng.random(), down=rng.random())
        turn = pillow.orientation(image)
    if augmentation.colour:
        crop = _recolour(crop, rng, augmentation.colour)
    if augmentation.flip and rng.random() < 0.5:  # left for right, as it will be seen
        crop = ImageOps.flip(crop) if turn > 4 else ImageOps.mirror(crop)
    return pillow.upright(np.asarray(crop), turn)


def centre_crop(path: Path, size: int | None) -> np.ndarray:
    """uint8 [H, W, 3]: the largest central square at `size`, or with None the whole photo.

    Raises:
        InputError: the file at `path` cannot be read, or is a contact sheet.
    """
    with _opened(path) as image:
        crop = (
            _cut(image, size, min(image.size), across=0.5, down=0.5)
            if size
            else pillow.to_rgb(image)
        )
        return pillow.upright(np.asarray(crop), pillow.orientation(image))

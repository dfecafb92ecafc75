"""Reading a mask as people make one, into a boolean array that is true in the hole."""

from pathlib import Path

import numpy as np
from PIL import Image

from uffc_fast.data.pictures import pillow
from uffc_fast.data.pictures.photo import Photo
from uffc_fast.errors import InputError


def _has_plateau(values: np.ndarray, low: float, high: float, hole: int) -> bool:
    """Whether a solid area has one value between `low` and `high`, unlike any soft edge."""
    between = values[(values > low) & (values <= high)]
    if not between.size:
        return False
    levels, counts = np.unique(between, return_counts=True)
    if counts.max() < max(between.size / 2, hole / 100):
        return False
    from scipy import ndimage

    return bool(ndimage.minimum_filter(values == levels[counts.argmax()], 7).any())


def _bright(values: np.ndarray, what: object) -> np.ndarray:
    """Split at the middle of the range, which leaves soft and JPEG edges where they were drawn."""
    low, high = float(values.min()), float(values.max())
    if low == high or low >= high * 0.75:
        return np.full(values.shape, high > 0)
    span = high - low
    hole = values > low + span / 2
    greys = np.count_nonzero((values > low + span * 0.15) & (values < high - span * 0.15))
    faint = high < 32 and np.any((values != low) & (values != high)) and high > 1
    plateau = _has_plateau(values, low + span * 0.15, low + span / 2, int(np.count_nonzero(hole)))
    if greys > values.size / 2 or faint or plateau:
        raise InputError(
            f"{what} has several levels between {low:g} and {high:g}, so the hole is unclear: "
            "paint it white on black (and give the photo before the mask)"
        )
    return hole


def hole_of_array(mask: np.ndarray, what: object = "the mask") -> np.ndarray:
    """From [H, W] or [H, W, 1 to 4]; with 2 or 4 channels the last is alpha."""
    if mask.ndim == 2:
        mask = mask[:, :, None]
    if mask.ndim != 3 or not 1 <= mask.shape[2] <= 4 or not mask.size:
        raise InputError(f"{what} must be [H, W] or [H, W, 1 to 4], not {list(mask.shape)}")
    if mask.dtype == bool:
        mask = mask.view(np.uint8).clip(0, 1)
    if not np.isfinite(mask.max()):
        raise InputError(f"{what} has values that are not finite")
    planes = list(np.moveaxis(mask, 2, 0))
    alpha = planes.pop() if len(planes) % 2 == 0 else None
    brightness = planes[0]
    for plane in planes[1:]:
        brightness = np.maximum(brightness, plane)
    if alpha is None or alpha.min() == alpha.max():
        blank = alpha is not None and not alpha.any()
        hole = _bright(brightness, what)
        return np.zeros_like(hole) if blank and hole.all() else hole
    opaque = _bright(alpha, what)
    if opaque.all():
        return _bright(brightness, what)
    painted = brightness[opaque]
    if float(painted.max()) - float(painted.min()) > float(alpha.max()) / 2:
        raise InputError(
            f"{what} has a shape in its alpha channel and another in its colours; "
            "flatten it to white on black"
        )
    return opaque


def hole_of_image(image: Image.Image, what: object = "the mask") -> np.ndarray:
    """As the picture is seen, after its EXIF rotation."""
    image.load()
    turn = pillow.orientation(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
    elif image.mode not in ("1", "L", "RGB", "F") and not image.mode.startswith("I"):
        image = image.convert("RGB")
    return pillow.upright(hole_of_array(np.asarray(image), what), turn)


def read_hole(path: Path, photo: Photo | None = None) -> np.ndarray:
    """The hole that a mask file shows, as boolean [H, W], the right way up.

    Give the `photo` that it belongs to, if there is one: the mask may be a copy of it that was
    painted on, or have another size. Raises `InputError` if it is unreadable or unclear.
    """
    with pillow.opened(path) as image:
        return hole_of_image(image, path)

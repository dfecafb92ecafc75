"""Reading a mask as people make one, into a boolean array that is true in the hole."""

import logging
from pathlib import Path

import numpy as np
from PIL import Image

from uffc_fast.data.pictures import copies, pillow
from uffc_fast.data.pictures.drawings import Drawing, border_of, distance, read_drawing, white_of
from uffc_fast.data.pictures.photo import Photo, from_image, full_scale
from uffc_fast.data.pictures.reading import read_pixels
from uffc_fast.data.pictures.strokes import Unclear, strokes
from uffc_fast.errors import InputError

_log = logging.getLogger("uffc_fast")

_SHEET = 0.8  # of a layer: one colour over more than this is a sheet to erase from, not paint


def _check_shape(mask: tuple[int, ...], photo: Photo, what: object) -> None:
    """The mask must be the photo at some scale, give or take the rounding of a side."""
    (mask_height, mask_width), (height, width) = mask[:2], photo.seen.shape[:2]
    skew = abs(mask_width * height - mask_height * width)
    one_pixel = max(mask_height, mask_width, height, width)
    if skew > min(one_pixel, mask_width * height / 20):
        turned = " as it is seen, after its EXIF rotation" if photo.turn > 4 else ""
        raise InputError(
            f"{what} is {mask_width}x{mask_height}, but the photo is {width}x{height}{turned}, "
            "which is another shape"
        )


def _resized(hole: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A pixel that any of the hole falls on is in it, so that no thin stroke is lost."""
    for axis in (0, 1):
        old, new = hole.shape[axis], shape[axis]
        if new >= old:
            hole = hole.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
        else:
            hole = np.logical_or.reduceat(hole, np.arange(new) * old // new, axis)
    return hole


def _has_two_colours(colours: np.ndarray) -> bool:
    others = distance(colours, colours[0, 0]) > 0
    second = colours[np.unravel_index(others.argmax(), others.shape)]
    return not distance(colours, second)[others].any()


def _paint_on_copy(mask: Photo, photo: Photo, copy: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Where `copy`, which holds the colours of `mask`, was painted on the `original` of `photo`."""
    lost_colours = mask.palette is not None and photo.palette is None
    is_noisy = mask.is_lossy or lost_colours or mask.seen.shape[:2] != photo.seen.shape[:2]
    hole = copies.painted(copy, original, is_noisy)
    if lost_colours:
        copies.check_flat_paint(hole, copy)
    return hole


def _is_copy(drawing: Drawing, copy: np.ndarray, original: np.ndarray, invert: bool) -> bool:
    """Whether a mask that reads as a `drawing` is the photo itself, painted on.

    Raises `Unclear` if it could be either.
    """
    if not _has_two_colours(copy) and copies.shows_the_photo(drawing.ground, copy, original):
        return True
    return not invert and copies.is_painted_page(drawing.hole, copy, original)


def _painted(mask: Photo, colours: np.ndarray, photo: Photo | None, invert: bool) -> np.ndarray:
    """The hole of a mask with no transparency: a drawing, or a copy of the photo."""
    try:
        drawing = read_drawing(colours, mask.is_lossy, invert)
    except Unclear:
        if photo is None:
            raise
        drawing = None
    if drawing and photo is None:
        return drawing.hole

    assert photo is not None
    copy = copies.as_rgb(colours, white_of(colours))
    original = copies.original(photo, copy.shape)
    if drawing and not _is_copy(drawing, copy, original, invert):
        return drawing.hole
    hole = _paint_on_copy(mask, photo, copy, original)
    if not hole.any():
        raise Unclear
    return hole ^ invert


def _erased(mask: Photo, colours: np.ndarray, alpha: np.ndarray, photo: Photo) -> np.ndarray | None:
    """The erased and the painted part of a copy of the photo; None if the mask is no such copy."""
    opacity = copies.as_rgb(alpha[:, :, None], white_of(alpha))[:, :, 0]
    solid = opacity == 255
    copy = copies.as_rgb(colours, white_of(alpha))
    original = copies.original(photo, copy.shape)
    matches = copies.sampled(distance(copy, original))[copies.sampled(solid)] <= copies.SAME
    if not matches.size or matches.mean() < 0.5:
        return None
    if solid.mean() < 0.5 and _is_paint(copy[solid]):  # strokes that happen to match the photo
        return None

    hole = opacity < 255
    _, own = photo.channels()
    if own is not None:  # what the photo never had was not erased
        own = copies.at_size(copies.as_rgb(own[:, :, None], full_scale(own.dtype)), copy.shape)
        hole = opacity.astype(np.int16) < own[:, :, 0].astype(np.int16) - 1
    hole |= _paint_on_copy(mask, photo, np.where(solid[:, :, None], copy, original), original)
    return hole if hole.any() else opacity < 255


def _is_paint(colours: np.ndarray) -> bool:
    """Whether nearly all of these pixels, uint8 [N, 3], have one of a few colours."""
    keys = colours[:: -(-len(colours) // 100_000)].astype(int) @ (1, 256, 256**2)
    counts = np.sort(np.unique(keys, return_counts=True)[1])
    return bool(counts[-8:].sum() >= 0.9 * len(keys))


def _transparent(
    mask: Photo, colours: np.ndarray, alpha: np.ndarray, photo: Photo | None
) -> np.ndarray:
    """The hole of a mask with a shape in its alpha: an erased copy, or paint on an empty layer."""
    erased = None if photo is None else _erased(mask, colours, alpha, photo)
    if erased is not None:
        return erased
    opaque = strokes(alpha - alpha.min())
    rgb = copies.as_rgb(colours, white_of(colours))
    visible = rgb[opaque]
    if len(visible) > opaque.size / 2:
        holds_border = border_of(opaque).mean() > 0.5
        is_black_ground = holds_border and visible.max() < 32
        if is_black_ground or not _is_paint(visible):  # or a copy of some other photo
            return alpha < alpha.max()
        if holds_border and alpha.max() == white_of(alpha):
            is_plain = np.ptp(visible, axis=0).max() < 32
            if is_plain and opaque.mean() > _SHEET:
                return alpha < alpha.max()
            raise Unclear  # a sheet with much erased, or much paint on an empty layer
    solid = rgb[alpha == alpha.max()]
    if (solid.max(1) < 32).any() and (solid.min(1) > 223).any():
        raise Unclear  # one shape in its alpha, and another in black and white
    return opaque


def _drawn(mask: Photo, photo: Photo | None, invert: bool) -> np.ndarray:
    colours, alpha = mask.channels()
    if mask.colour == "cmyk":
        colours = copies.as_rgb(colours)
    if alpha is not None and alpha.dtype == bool:
        colours, alpha = colours * np.uint8(255), alpha * np.uint8(255)
    if alpha is not None and alpha.min() < 0.75 * alpha.max():
        return _transparent(mask, colours, alpha, photo) ^ invert
    hole = _painted(mask, colours, photo, invert)
    if alpha is not None and not alpha.any() and (hole ^ invert).all():  # an empty white layer
        return ~hole
    return hole


def _hole(mask: Photo, photo: Photo | None, invert: bool, what: object) -> np.ndarray:
    if not np.isfinite([mask.pixels.min(), mask.pixels.max()]).all():
        raise InputError(f"{what} has values that are not finite")
    if photo is not None:
        _check_shape(mask.seen.shape, photo, what)
    try:
        hole = _drawn(mask, photo, invert)
    except Unclear:
        raise InputError(
            f"the hole in {what} is unclear: it is neither paint on a flat ground nor a copy of "
            "the photo with clear paint on it. Paint it white on black, or in a colour that the "
            "photo lacks, and save it as PNG (and give the photo before the mask)"
        ) from None
    if photo is None or hole.shape == photo.seen.shape[:2]:
        return hole
    sizes = (*hole.shape[::-1], *photo.seen.shape[1::-1])
    _log.warning("Resized %s from %dx%d to the photo's %dx%d.", what, *sizes)
    return _resized(hole, photo.seen.shape)


def hole_of_array(
    mask: np.ndarray, photo: Photo | None = None, *, invert: bool = False
) -> np.ndarray:
    """As `read_hole`, from [H, W] or [H, W, 1 to 4]; with 2 or 4 channels the last is alpha."""
    if mask.ndim not in (2, 3) or np.atleast_3d(mask).shape[2] > 4 or not mask.size:
        raise InputError(f"the mask must be [H, W] or [H, W, 1 to 4], not {list(mask.shape)}")
    if mask.dtype.kind not in "buif":
        raise InputError(f"the mask must hold numbers, not {mask.dtype}")
    return _hole(Photo.of(mask), photo, invert, "the mask")


def hole_of_image(
    image: Image.Image, photo: Photo | None = None, *, invert: bool = False
) -> np.ndarray:
    """As `read_hole`, from a PIL image."""
    image.load()
    if image.mode == "F" or image.mode.startswith("I"):
        mask = Photo.of(np.asarray(image))
    elif image.mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
        mask = from_image(image, "the mask")
    else:
        mask = from_image(image.convert("RGBA"), "the mask")
    mask.turn = pillow.orientation(image)
    mask.is_lossy = pillow.may_be_lossy(image)
    return _hole(mask, photo, invert, "the mask")


def read_hole(path: Path, photo: Photo | None = None, *, invert: bool = False) -> np.ndarray:
    """The hole that a mask file shows, as boolean [H, W], the right way up.

    Give the `photo` that it belongs to, if there is one: the mask may be a copy of it that was
    erased or painted on, and is resized to it. `invert` takes the rest instead, and so black in a
    black and white mask. Raises `InputError` if it is unreadable, unclear or of another shape.
    """
    return _hole(read_pixels(path), photo, invert, path)

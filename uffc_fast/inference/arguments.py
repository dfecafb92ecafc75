"""From the pictures and masks that a program holds to photos and holes, and back again."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from uffc_fast.data.pictures import pillow
from uffc_fast.data.pictures.holes import hole_of_array, hole_of_image, read_hole
from uffc_fast.data.pictures.images import like_image
from uffc_fast.data.pictures.photo import Photo, from_image
from uffc_fast.data.pictures.pillow import check_size
from uffc_fast.data.pictures.reading import read_pixels
from uffc_fast.errors import InputError
from uffc_fast.inference import marks

_log = logging.getLogger("uffc_fast")

Place = str | os.PathLike[str]
Picture = Image.Image | np.ndarray | Tensor | Place
InMemory = TypeVar("InMemory", Image.Image, np.ndarray, Tensor)
Masks = Picture | Sequence[Picture] | None
_OneMask = Image.Image | np.ndarray | Path | None  # an array has its channels last

_KINDS = "a PIL image, array, tensor or path"


class Unpacked(NamedTuple):
    """Copies of the photos in an argument, and what then makes a result of its kind from them."""

    photos: list[Photo]
    result: Callable[[], Any]
    is_batch: bool = False


def _has_channels_last(batch: Tensor) -> bool:
    """Whether it is [B, H, W, C], as ComfyUI's are, and cannot be [B, C, H, W]."""
    return batch.dim() == 4 and batch.shape[1] > 4 >= batch.shape[3]


def _array(x: Tensor) -> np.ndarray:
    """Channels last, if it has them."""
    x = x.detach().cpu()
    x = x.float() if x.dtype == torch.bfloat16 else x
    return (x if x.dim() < 3 or _has_channels_last(x) else x.movedim(-3, -1)).numpy()


def _is_colour(planes: np.ndarray) -> bool:
    """Whether [H, W, N] for one image is a mask in colour, and not N different masks."""
    if planes.shape[2] not in (3, 4):
        return False
    shapes = set()
    for plane in np.moveaxis(planes, 2, 0):
        high = plane == plane.max()
        if not (high | (plane == plane.min())).all():
            return True
        if not high.all():
            shapes.add(np.packbits(high ^ high[0, 0]).tobytes())
    return len(shapes) < 2


def _masks(mask: Masks, is_batch: bool) -> list[_OneMask]:
    """The masks that an argument holds."""
    if mask is None or isinstance(mask, Image.Image):
        return [mask]
    if isinstance(mask, str | os.PathLike):
        return [Path(mask)]
    if isinstance(mask, list | tuple):
        return [one for item in mask for one in _masks(item, is_batch=False)]
    if not isinstance(mask, np.ndarray | Tensor):
        raise InputError(f"the mask must be {_KINDS}, not {type(mask).__name__}")
    array = _array(mask) if isinstance(mask, Tensor) else mask
    if array.ndim == 4:
        return list(array)
    if array.ndim != 3 or not array.size:
        return [array]
    if isinstance(mask, np.ndarray):
        return list(array) if array.shape[2] > 4 else [array]
    return [array] if not is_batch and _is_colour(array) else list(np.moveaxis(array, 2, 0))


def _drawn(mask: _OneMask, photo: Photo, invert: bool) -> np.ndarray:
    if mask is None:
        return marks.without_mask(photo, (), invert)
    if isinstance(mask, Path):
        return read_hole(mask, photo, invert=invert)
    if isinstance(mask, Image.Image):
        return hole_of_image(mask, photo, invert=invert)
    return hole_of_array(mask, photo, invert=invert)


def holes(mask: Masks, given: Unpacked, invert: bool) -> list[np.ndarray]:
    """The hole of each photo. Raises `InputError` unless `mask` holds one, or one for each."""
    masks, count = _masks(mask, given.is_batch), len(given.photos)
    if len(masks) not in (1, count):
        raise InputError(
            f"{len(masks)} masks for {count} image{'' if count == 1 else 's'}: give one for each "
            "or one for all (a tensor of one mask in colour is [1, C, H, W])"
        )
    pairs = zip(masks if len(masks) == count else masks * count, given.photos, strict=True)
    return [_drawn(one, photo, invert) for one, photo in pairs]


def _check_array(image: np.ndarray) -> None:
    if image.ndim not in (2, 3) or not image.size or np.atleast_3d(image).shape[2] > 4:
        raise InputError(
            "an array is [H, W] or [H, W, C], a tensor [C, H, W], and a batch [B, C, H, W] or "
            f"[B, H, W, C], with C up to 4; this has height, width and channels {list(image.shape)}"
        )
    if image.dtype not in (np.uint8, np.uint16) and image.dtype.kind != "f":
        raise InputError(f"the image must be uint8, uint16 or floating point, not {image.dtype}")
    check_size(image.shape[1], image.shape[0], "the image")
    if image.dtype.kind == "f" and (np.nanmin(image) < -0.25 or np.nanmax(image) > 2):
        raise InputError(
            "a floating-point image runs from 0 to 1, "
            f"not {np.nanmin(image):g} to {np.nanmax(image):g}"
        )


def _of_array(image: np.ndarray) -> Unpacked:
    pixels, is_batch = image.copy(), image.ndim == 4
    each = list(pixels) if is_batch else [pixels]
    for one in each:
        _check_array(one)
    return Unpacked([Photo.of(one) for one in each], lambda: pixels, is_batch)


def _of_tensor(image: Tensor) -> Unpacked:
    array = _of_array(_array(image))

    def result() -> Tensor:
        filled = torch.from_numpy(array.result())
        if image.dim() >= 3 and not _has_channels_last(image):
            filled = filled.movedim(-1, -3)
        return filled.to(image).contiguous()

    return array._replace(result=result)


def _of_image(image: Image.Image) -> Unpacked:
    photo = from_image(image)

    def result() -> Image.Image:
        filled, dropped = like_image(image, photo)
        if dropped:
            _log.warning("Not carried into the result: %s.", "; ".join(dict.fromkeys(dropped)))
        return filled

    return Unpacked([photo], result)


def _of_file(path: Path) -> Unpacked:
    """As a PIL image the right way up, since saving one drops its orientation by default."""
    is_deep = read_pixels(path).pixels.dtype.itemsize > 1
    with pillow.opened(path) as image:
        if is_deep and not image.mode.startswith("I"):
            raise InputError(
                f"{path} has more bits a sample than a PIL image would keep: give its pixels as "
                "an array, or use `uffc inpaint`"
            )
        upright = ImageOps.exif_transpose(image)
    return _of_image(upright)


def _of_one(image: object) -> Unpacked:
    if isinstance(image, Image.Image):
        return _of_image(image)
    if isinstance(image, Tensor):
        return _of_tensor(image)
    if isinstance(image, np.ndarray):
        return _of_array(image)
    if isinstance(image, str | os.PathLike):
        return _of_file(Path(image))
    raise InputError(f"the image must be {_KINDS}, not {type(image).__name__}")


def unpack(image: Picture | Sequence[Picture]) -> Unpacked:
    """The photos in a picture, a batch or a list. Raises `InputError` if one cannot be filled."""
    if not isinstance(image, list | tuple):
        return _of_one(image)
    items = [_of_one(item) for item in image]
    photos = [photo for item in items for photo in item.photos]
    return Unpacked(photos, lambda: [item.result() for item in items], is_batch=True)

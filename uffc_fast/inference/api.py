"""`inpaint` for pictures in memory: PIL, numpy or tensor in, and the same kind out."""

import logging
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from uffc_fast.data.pictures.holes import hole_of_array, hole_of_image
from uffc_fast.data.pictures.images import like_image
from uffc_fast.data.pictures.photo import Photo, from_image
from uffc_fast.data.pictures.pillow import check_size
from uffc_fast.errors import InputError
from uffc_fast.inference.inpainter import Inpainter
from uffc_fast.models.generator import Generator

_log = logging.getLogger("uffc_fast")

Picture = TypeVar("Picture", Image.Image, np.ndarray, Tensor)
Mask = Image.Image | np.ndarray | Tensor
OneMask = Image.Image | np.ndarray  # an array has its channels last


def _array(x: Tensor) -> np.ndarray:
    """Channels last, if it has them."""
    x = x.detach().cpu()
    x = x.float() if x.dtype == torch.bfloat16 else x
    return (x.movedim(-3, -1) if x.dim() >= 3 else x).numpy()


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


def _masks(mask: Mask, is_batch: bool) -> list[OneMask]:
    """The masks that an argument holds."""
    if isinstance(mask, Image.Image):
        return [mask]
    if not isinstance(mask, np.ndarray | Tensor):
        raise InputError(
            f"the mask must be a PIL image, array or tensor, not {type(mask).__name__}"
        )
    array = _array(mask) if isinstance(mask, Tensor) else mask
    if array.ndim == 4:
        return list(array)
    if array.ndim != 3 or not array.size:
        return [array]
    if isinstance(mask, np.ndarray):
        return list(array) if array.shape[2] > 4 else [array]
    return [array] if not is_batch and _is_colour(array) else list(np.moveaxis(array, 2, 0))


def _one_for_each(mask: Mask, count: int, is_batch: bool) -> list[OneMask]:
    masks = _masks(mask, is_batch)
    if len(masks) not in (1, count):
        raise InputError(
            f"{len(masks)} masks for {count} image{'' if count == 1 else 's'}: give one for each "
            "or one for all (a tensor of one mask in colour is [1, C, H, W])"
        )
    return masks if len(masks) == count else masks * count


def _fill(inpainter: Inpainter, photo: Photo, mask: OneMask) -> None:
    if isinstance(mask, Image.Image):
        drawn = hole_of_image(mask, photo, invert=inpainter.invert)
    else:
        drawn = hole_of_array(mask, photo, invert=inpainter.invert)
    inpainter.fill_settled(photo, inpainter.settle(photo, drawn))


def _fill_array(inpainter: Inpainter, image: np.ndarray, mask: OneMask) -> np.ndarray:
    if image.ndim not in (2, 3) or not image.size or np.atleast_3d(image).shape[2] > 4:
        raise InputError(
            f"an array is [H, W] or [H, W, C] and a tensor [C, H, W] or [B, C, H, W], with C up "
            f"to 4; this has height, width and channels {list(image.shape)}"
        )
    if image.dtype not in (np.uint8, np.uint16) and image.dtype.kind != "f":
        raise InputError(f"the image must be uint8, uint16 or floating point, not {image.dtype}")
    check_size(image.shape[1], image.shape[0], "the image")
    if image.dtype.kind == "f" and (np.nanmin(image) < -0.25 or np.nanmax(image) > 2):
        raise InputError(
            "a floating-point image runs from 0 to 1, "
            f"not {np.nanmin(image):g} to {np.nanmax(image):g}"
        )
    photo = Photo.of(image.copy())
    _fill(inpainter, photo, mask)
    return photo.pixels.reshape(image.shape)


def _fill_image(inpainter: Inpainter, image: Image.Image, mask: OneMask) -> Image.Image:
    photo = from_image(image)
    _fill(inpainter, photo, mask)
    result, dropped = like_image(image, photo)
    if dropped:
        _log.warning("Not carried into the result: %s.", "; ".join(dict.fromkeys(dropped)))
    return result


def _fill_tensor(inpainter: Inpainter, image: Tensor, mask: OneMask) -> Tensor:
    result = torch.from_numpy(_fill_array(inpainter, _array(image), mask))
    return (result.permute(2, 0, 1) if image.dim() == 3 else result).to(image).contiguous()


def inpaint(
    model: Generator | Inpainter | None, image: Picture, mask: Mask, **options: Any
) -> Picture:
    """A copy of `image` with the hole that `mask` shows filled, and every other pixel as it was.

    With `model=None` it fills from patches of the image. `options` are `Inpainter`'s: `precision`,
    `full`, `invert`, `dilate`, `large_hole`, `fit`, `steps` and `device`. For many pictures, give
    an `Inpainter` instead. A batch takes one mask for each image, or one for all.

    Raises `InputError` for an image, a mask or an option that cannot be used.
    """
    if isinstance(model, Inpainter) and options:
        raise InputError("an Inpainter takes its options when it is made")
    inpainter = model if isinstance(model, Inpainter) else Inpainter(model, pack=False, **options)
    if isinstance(image, Tensor) and image.dim() == 4:
        pairs = zip(image, _one_for_each(mask, len(image), is_batch=True), strict=True)
        results = [_fill_tensor(inpainter, *pair) for pair in pairs]
        return torch.stack(results) if results else image.clone()

    (only,) = _one_for_each(mask, 1, is_batch=False)
    if isinstance(image, Image.Image):
        return _fill_image(inpainter, image, only)
    if isinstance(image, Tensor):
        return _fill_tensor(inpainter, image, only)
    if not isinstance(image, np.ndarray):
        raise InputError(
            f"the image must be a PIL image, array or tensor, not {type(image).__name__}"
        )
    return _fill_array(inpainter, image, only)

"""`inpaint` for pictures in memory: PIL, numpy or tensor in, and the same kind out."""

from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from uffc_fast.data.pictures.holes import hole_of_array, hole_of_image
from uffc_fast.data.pictures.photo import Photo, from_image, without_pictures
from uffc_fast.data.pictures.pillow import check_size
from uffc_fast.errors import InputError
from uffc_fast.inference.inpainter import Inpainter
from uffc_fast.models.generator import Generator

Picture = TypeVar("Picture", Image.Image, np.ndarray, Tensor)
Mask = Image.Image | np.ndarray | Tensor


def _array(x: Tensor) -> np.ndarray:
    """Channels last."""
    x = x.detach().cpu()
    x = x.float() if x.dtype == torch.bfloat16 else x
    return (x.permute(1, 2, 0) if x.dim() == 3 else x).numpy()


def _hole(mask: Mask) -> np.ndarray:
    if isinstance(mask, Image.Image):
        return hole_of_image(mask)
    if isinstance(mask, Tensor):
        return hole_of_array(_array(mask[0] if mask.dim() == 4 and len(mask) == 1 else mask))
    if not isinstance(mask, np.ndarray):
        raise InputError(
            f"the mask must be a PIL image, array or tensor, not {type(mask).__name__}"
        )
    return hole_of_array(mask)


def _fill_array(inpainter: Inpainter, image: np.ndarray, mask: Mask) -> np.ndarray:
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
    pixels = np.atleast_3d(image).copy()
    inpainter.fill(Photo(pixels, "grey" if pixels.shape[2] < 3 else "rgb"), _hole(mask))
    return pixels.reshape(image.shape)


def _fill_image(inpainter: Inpainter, image: Image.Image, mask: Mask) -> Image.Image:
    photo = from_image(image)
    inpainter.fill(photo, _hole(mask))
    result = image.copy()
    stored = np.asarray(image.crop((0, 0, 1, 1))).dtype
    pixels = np.packbits(photo.pixels, axis=1) if image.mode == "1" else photo.pixels.astype(stored)
    result.frombytes(pixels.tobytes())
    # Some writers would copy these, and they can hold a thumbnail of what was removed.
    result.info = {
        k: v for k, v in image.info.items() if k not in ("exif", "xmp", "photoshop", "thumbnails")
    }
    if exif := without_pictures(image):
        result.info["exif"] = exif.tobytes()
    return result


def _fill_tensor(inpainter: Inpainter, image: Tensor, mask: Mask) -> Tensor:
    if image.dim() == 4:
        several = isinstance(mask, Tensor) and mask.dim() > 2 and len(mask) == len(image)
        masks: Any = mask if several else [mask] * len(image)
        return torch.stack(
            [_fill_tensor(inpainter, *pair) for pair in zip(image, masks, strict=True)]
        )
    result = torch.from_numpy(_fill_array(inpainter, _array(image), mask))
    return (result.permute(2, 0, 1) if image.dim() == 3 else result).to(image).contiguous()


def inpaint(
    model: Generator | Inpainter | None, image: Picture, mask: Mask, **options: Any
) -> Picture:
    """Fill the white part of `mask`, and leave every other pixel as it is.

    With `model=None` it learns from the image itself. `options` are `Inpainter`'s: `precision`,
    `full`, `invert`, `dilate`, `fit` and `steps`. For many pictures, give an `Inpainter` instead.
    """
    if isinstance(model, Inpainter) and options:
        raise InputError("an Inpainter takes its options when it is made")
    inpainter = model if isinstance(model, Inpainter) else Inpainter(model, pack=False, **options)
    if isinstance(image, Image.Image):
        return _fill_image(inpainter, image, mask)
    if isinstance(image, Tensor):
        return _fill_tensor(inpainter, image, mask)
    if not isinstance(image, np.ndarray):
        raise InputError(
            f"the image must be a PIL image, array or tensor, not {type(image).__name__}"
        )
    return _fill_array(inpainter, image, mask)

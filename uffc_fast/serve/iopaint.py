"""IOPaint's `POST /api/v1/inpaint`: a picture and a mask in JSON, and the picture in answer."""

import base64
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
from starlette.responses import Response

from uffc_fast.data.pictures import pillow, writing
from uffc_fast.data.pictures.photo import Photo
from uffc_fast.data.pictures.reading import read_photo
from uffc_fast.data.pictures.sources import Upload
from uffc_fast.errors import InputError
from uffc_fast.inference.inpainter import Inpainter
from uffc_fast.serve import formats
from uffc_fast.serve.answers import read_json
from uffc_fast.serve.limits import Refusal

_SEED = "42"  # IOPaint's default. Nothing here takes one, but its clients read the header.


def _upload(fields: Any, key: str) -> Upload:
    text = fields.get(key) if isinstance(fields, dict) else None
    if not isinstance(text, str):
        message = f"the request needs `{key}`, in base64 or as a data URL"
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, message)
    try:
        content = base64.b64decode(text.partition(",")[2] if text.startswith("data:") else text)
    except ValueError:
        raise InputError(f"the {key} is not in base64") from None
    return Upload(f"the {key}", content)


def _hole(mask: Upload) -> np.ndarray:
    """By IOPaint's rule, which its clients' masks are made for: all that is over half grey."""
    with pillow.opened(mask) as image:
        hole = np.asarray(image.convert("L")) > 127
        return pillow.upright(hole, pillow.orientation(image))


def _result_name(image: Upload, photo: Photo, hole: np.ndarray) -> Path:
    """In the picture's own format, as IOPaint answers, unless that cannot keep the rest of it.

    IOPaint's answer is upright, and its clients do not look for a rotation. A rotated JPEG would
    have to be encoded again for that, so it too is answered in a lossless format.
    """
    lossless = Path(f"result{writing.lossless_suffix(photo.colour == 'cmyk')}")
    own = lossless.with_suffix(formats.own_suffix(image) or lossless.suffix)
    try:
        writing.check_before_filling(own, photo, hole)
    except InputError:
        return lossless
    return lossless if own.suffix == ".jpg" and photo.turn != 1 else own


def inpaint(inpainter: Inpainter, body: bytes) -> Response:
    """Answer one call. Raises `InputError` or `Refusal` if it cannot be used."""
    fields = read_json(body)
    image, mask = _upload(fields, "image"), _upload(fields, "mask")
    photo, hole = read_photo(image), _hole(mask)
    height, width = photo.seen.shape[:2]
    if hole.shape != (height, width):
        size = f"{hole.shape[1]}x{hole.shape[0]}"
        raise InputError(f"the mask is {size}, but the image is {width}x{height}")
    name = _result_name(image, photo, hole)
    inpainter.fill(photo, hole)
    content, _ = writing.encode_photo(photo, hole, name)
    return Response(content, headers={"X-Seed": _SEED}, media_type=formats.MEDIA_TYPES[name.suffix])

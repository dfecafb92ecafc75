"""Which formats a photo's result can be sent in."""

from pathlib import Path

import numpy as np

from uffc_fast.data.pictures import jpeg, png, tiff, writing
from uffc_fast.data.pictures.photo import Photo
from uffc_fast.data.pictures.sources import Upload
from uffc_fast.errors import InputError

MEDIA_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".tif": "image/tiff",
    ".webp": "image/webp",
}


def own_suffix(upload: Upload) -> str | None:
    """Of the format that its content is in, if that is among `MEDIA_TYPES`."""
    if upload.content[8:12] == b"WEBP":
        return ".webp"
    starts = {".png": (png.SIGNATURE,), ".jpg": (jpeg.START,), ".tif": tiff.SIGNATURES}
    return next((suffix for suffix in starts if upload.content.startswith(starts[suffix])), None)


def suffixes_for(photo: Photo, first: str | None) -> list[str]:
    """Of the formats that can hold `photo`, with `first` first if it is one of them."""
    nowhere = np.broadcast_to(False, photo.seen.shape[:2])
    suffixes = []
    for suffix in sorted(MEDIA_TYPES, key=lambda suffix: suffix != first):
        try:
            writing.check_holds(Path(f"result{suffix}"), photo, nowhere)
        except InputError:
            continue
        suffixes.append(suffix)
    return suffixes

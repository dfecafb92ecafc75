"""Handing a filled photo back as the PIL image that it came from."""

from typing import Any

import numpy as np
from PIL import Image

from uffc_fast.data.pictures import exif, photoshop, png
from uffc_fast.data.pictures.metadata import Text
from uffc_fast.data.pictures.photo import Photo
from uffc_fast.data.pictures.reading import HEIF_EXTRAS


def _as_bytes(content: str | bytes | None) -> bytes:
    return content.encode() if isinstance(content, str) else content or b""


def _without_previews(image: Image.Image) -> tuple[dict[Any, Any], list[str]]:
    """Its `info`, which some writers copy, and the names of what is no longer in it."""
    info, reader = dict(image.info), png.Reader()
    metadata, blocks = reader.metadata, reader.blocks
    for key in image.info:
        try:
            if isinstance(key, str) and png.can_hold_preview(key):
                reader.add_text(Text(key, _as_bytes(info.pop(key))))
        except ValueError:
            metadata.dropped.append(f"the text {key!r} (damaged)")
    if image.format == "TIFF":  # its tags are not in `info`
        try:
            blocks.exif = image.getexif().tobytes()
            blocks.tiff_page = 8  # where Pillow puts the directory
        except Exception:  # Pillow raises several types on a tag of an unexpected type
            metadata.dropped.append("TIFF tags that cannot be read")
    blocks.xmp = _as_bytes(info.pop("xmp", None)) or blocks.xmp
    stated = info.pop("photoshop", {})
    resources = [photoshop.Resource(n, c) for n, c in stated.items() if isinstance(c, bytes)]
    blocks.photoshop.append(photoshop.to_bytes(resources))
    extras = HEIF_EXTRAS | {"flashpix": "the FlashPix preview"}
    metadata.dropped += [name for key, name in extras.items() if info.pop(key, None)]

    metadata.add(blocks)
    if block := metadata.tags.to_bytes():
        info["exif"] = exif.PREFIX + block
    if metadata.xmp:
        info["xmp"] = metadata.xmp
    if metadata.resources:
        info["photoshop"] = {number: content for number, content, _ in metadata.resources}
    return info, metadata.dropped


def like_image(image: Image.Image, photo: Photo) -> tuple[Image.Image, list[str]]:
    """A copy of `image` with the pixels of `photo`, and the names of the metadata that it lacks."""
    pixels, bands = photo.pixels, len(image.getbands())
    if pixels.shape[2] > bands:  # the alpha stands for a colour key
        is_keyed = pixels[:, :, bands:] < 128
        pixels = np.where(is_keyed, np.array(image.info["transparency"]), pixels[:, :, :bands])
    if image.mode == "1":
        stored = np.packbits(pixels, axis=1)
    else:
        stored = pixels.astype(np.asarray(image.crop((0, 0, 1, 1))).dtype)
    result = image.copy()
    result.frombytes(stored.tobytes())
    result.info, dropped = _without_previews(image)
    return result, dropped

"""Writing a photo with nothing lost that the format can hold, and refusing one that cannot."""

import importlib.util
import io
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from uffc_fast.data.pictures import exif, jpeg, pillow, png, tiff
from uffc_fast.data.pictures.metadata import Metadata
from uffc_fast.data.pictures.photo import CHANNELS, Photo, full_scale
from uffc_fast.errors import InputError
from uffc_fast.files import atomic_write

_log = logging.getLogger("uffc_fast")

_FORMATS = {
    **{".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP", ".avif": "AVIF"},
    **{".jpg": "JPEG", ".jpeg": "JPEG", ".heic": "HEIF", ".heif": "HEIF"},
}
_HOLDS = {
    "PNG": {"16-bit samples", "alpha", "a grey profile", "HDR or wide-gamut code points"},
    "TIFF": {"16-bit samples", "alpha", "a grey profile", "CMYK"},
    "JPEG": {"a grey profile", "CMYK"},
    "WEBP": {"alpha"},
    "AVIF": {"alpha"},
    "HEIF": {"alpha"},
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True, "method": 1},
    "AVIF": {"quality": 100, "subsampling": "4:4:4"},
    "HEIF": {"quality": -1, "chroma": 444, "matrix_coefficients": 0},
}
_LONGEST_SIDE = {"JPEG": 65500, "WEBP": 16383, "AVIF": 32768, "HEIF": 16384}


class Encoded(NamedTuple):
    """A result's file, and what its user should know about it."""

    content: bytes
    remarks: dict[str, int]  # each sentence, with its level in a log


def lossless_suffix(is_cmyk: bool) -> str:
    """Of the format that a result has unless the user names another."""
    return ".tif" if is_cmyk else ".png"


def format_for(path: Path) -> str:
    """Pillow's name for the format of `path`. Raises `InputError` if it cannot be written."""
    name = _FORMATS.get(path.suffix.lower())
    if name is None:
        raise InputError(f"cannot write {path}: its name must end in one of {' '.join(_FORMATS)}")
    if name not in pillow.formats():
        raise InputError(f"writing {path} needs the `heic` extra: pip install pillow-heif")
    return name


def check_holds(path: Path, photo: Photo, hole: np.ndarray) -> None:
    """Raise `InputError` unless the format of `path` can hold `photo` once `hole` is filled."""
    name = format_for(path)
    if name == "JPEG" and photo.jpeg and not importlib.util.find_spec("jpeglib"):
        raise InputError(f"writing {path} from a JPEG needs jpeglib: pip install jpeglib")
    _, alpha = photo.channels()
    has = {
        "16-bit samples": photo.pixels.dtype == np.uint16,
        # A hole whose surroundings are opaque comes out opaque.
        "alpha": alpha is not None and not (hole | (alpha == full_scale(alpha.dtype))).all(),
        "CMYK": photo.colour == "cmyk",
        "a grey profile": photo.colour == "grey" and photo.metadata.icc,
        "HDR or wide-gamut code points": b"cICP" in photo.metadata.chunks
        and not photo.metadata.icc,
    }
    lost = [what for what, present in has.items() if present and what not in _HOLDS[name]]
    if max(photo.pixels.shape) > _LONGEST_SIDE.get(name, 2**31):
        lost.append("size")
    if lost:
        suffix = lossless_suffix(photo.colour == "cmyk")
        raise InputError(f"{path} would lose the photo's {' and '.join(lost)}; write a {suffix}")


def check_before_filling(path: Path, photo: Photo, hole: np.ndarray) -> None:
    """As `check_holds`; it also refuses a JPEG from a JPEG that is too damaged to patch."""
    check_holds(path, photo, hole)
    if format_for(path) == "JPEG" and photo.jpeg:
        from uffc_fast.data.pictures.coefficients import can_be_patched

        if not can_be_patched(photo.jpeg, photo.pixels, pillow.as_stored(hole, photo.turn)):
            raise InputError(
                f"the photo is a damaged JPEG, so {path} would change outside the hole; "
                f"write a {lossless_suffix(photo.colour == 'cmyk')}"
            )


def _without_palette(photo: Photo) -> np.ndarray:
    """The colours and any alpha, the right way up."""
    if photo.palette is None:
        return photo.seen
    return np.dstack([plane for plane in photo.channels() if plane is not None])


def _by_pillow(pixels: np.ndarray, photo: Photo, name: str, **metadata: bytes) -> bytes:
    if photo.colour == "cmyk":
        image = Image.frombytes("CMYK", pixels.shape[1::-1], pixels.tobytes())
    else:
        image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    buffer = io.BytesIO()
    given = {key: content for key, content in metadata.items() if content}
    image.save(buffer, name, **given, **_OPTIONS[name])
    return buffer.getvalue()


def _jpeg(photo: Photo, hole: np.ndarray, metadata: Metadata) -> bytes:
    if photo.jpeg:
        from uffc_fast.data.pictures.coefficients import patched

        content = patched(photo.jpeg, photo.pixels, pillow.as_stored(hole, photo.turn))
    else:
        colours, _ = photo.channels()
        content = _by_pillow(pillow.as_stored(colours, photo.turn), photo, "JPEG")
    return jpeg.with_metadata(content, metadata)


def _encoded(photo: Photo, hole: np.ndarray, name: str, metadata: Metadata) -> bytes:
    if name == "JPEG":
        return _jpeg(photo, hole, metadata)
    if name == "PNG":
        return png.encode(photo.seen, photo.palette, metadata)
    pixels = _without_palette(photo)
    if name == "TIFF":
        spare = None if photo.spare is None else pillow.upright(photo.spare, photo.turn)
        return tiff.encode(tiff.Samples(pixels, CHANNELS[photo.colour], spare), metadata)
    if name == "AVIF":  # if it finds this tag, Pillow encodes all of the EXIF again
        metadata.tags.take(ExifTags.Base.Orientation)
    metadata.state_resolution()
    block = metadata.tags.to_bytes()
    block = block and exif.PREFIX + block
    return _by_pillow(pixels, photo, name, exif=block, xmp=metadata.xmp, icc_profile=metadata.icc)


def _no_place_for(photo: Photo, name: str) -> list[str]:
    """The names of the metadata that the format cannot hold."""
    metadata, lost = photo.metadata, []
    if name != "PNG":
        restated = (b"pHYs", b"sRGB")  # as the resolution, and by having no profile
        lost += [png.chunk_name(chunk) for chunk in metadata.chunks if chunk not in restated]
    if name != "JPEG" and metadata.segments:
        lost.append("the JPEG segment APP12")
    if name != "TIFF" and photo.spare is not None:
        lost.append("the TIFF's spare channels")
    if name not in ("PNG", "JPEG"):
        lost += [f"the text {text.keyword!r}" for text in metadata.texts]
    if name not in ("PNG", "JPEG", "TIFF") and metadata.resources:
        lost.append("IPTC and Photoshop's resources")
    return lost


def encode_photo(photo: Photo, hole: np.ndarray, path: Path) -> Encoded:
    """`photo` as a file of the format that `path` names. Nothing is written.

    It must have changed only in `hole`, boolean [H, W] as the photo is seen. A JPEG keeps its
    orientation tag. Other formats are stored upright: viewers ignore theirs.

    Raises `InputError` if the format cannot hold the pixels.
    """
    check_holds(path, photo, hole)
    name = format_for(path)
    metadata = photo.metadata.for_writing(photo.turn if name == "JPEG" else 1)
    try:
        content = _encoded(photo, hole, name, metadata)
    except (OSError, ValueError, RuntimeError) as error:  # each encoder has its own
        raise InputError(f"cannot write {path}: {error}") from error

    remarks = {}
    if dropped := dict.fromkeys(metadata.dropped + _no_place_for(photo, name)):
        remarks[f"Not carried into {path}: {'; '.join(dropped)}."] = logging.WARNING
    if name == "PNG" and metadata.resources:
        remark = f"{path} holds the IPTC block as PNG text, which not every program reads."
        remarks[remark] = logging.INFO
    if name == "AVIF" or (name == "JPEG" and not photo.jpeg):
        remark = f"{path} is lossy, so pixels outside the hole change a little too."
        remarks[remark] = logging.WARNING
    return Encoded(content, remarks)


def write_photo(photo: Photo, hole: np.ndarray, path: Path) -> None:
    """Write to `path` what `encode_photo` makes, and log what the file does not carry."""
    content, remarks = encode_photo(photo, hole, path)
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)
    for remark, level in remarks.items():
        _log.log(level, "%s", remark)

"""Writing a photo with nothing lost that the format can hold, and refusing one that cannot."""

import io
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from uffc_fast.data.pictures import pillow
from uffc_fast.data.pictures.photo import Photo
from uffc_fast.errors import InputError
from uffc_fast.files import atomic_write

_Tag = ExifTags.Base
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
_LONGEST_SIDE = {"JPEG": 65500, "WEBP": 16383}
_PNG_HEADER = 33  # bytes, up to the end of IHDR


def lossless_suffix(photo: Photo) -> str:
    return ".tif" if photo.colour == "cmyk" else ".png"


def format_for(path: Path, photo: Photo | None = None) -> str:
    name = _FORMATS.get(path.suffix.lower())
    if name is None:
        raise InputError(f"cannot write {path}: its name must end in one of {' '.join(_FORMATS)}")
    if name not in pillow.formats():
        raise InputError(f"writing {path} needs the `heic` extra: pip install pillow-heif")
    if photo is not None:
        has = {
            "16-bit samples": photo.pixels.dtype == np.uint16,
            "alpha": photo.has_alpha,
            "CMYK": photo.colour == "cmyk",
            "a grey profile": photo.colour == "grey" and bool(photo.icc),
            "HDR or wide-gamut code points": b"cICP" in photo.chunks and not photo.icc,
        }
        lost = [what for what, present in has.items() if present and what not in _HOLDS[name]]
        if max(photo.pixels.shape) > _LONGEST_SIDE.get(name, 2**31):
            lost.append("size")
        if lost:
            raise InputError(
                f"{path} would lose the photo's {' and '.join(lost)}; "
                f"write a {lossless_suffix(photo)}"
            )
    return name


def _plain(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, :, 0] if pixels.shape[2] == 1 else pixels


def _image(pixels: np.ndarray, photo: Photo) -> Image.Image:
    if photo.colour == "cmyk":
        return Image.frombytes("CMYK", pixels.shape[1::-1], pixels.tobytes())
    image = Image.fromarray(_plain(pixels))
    if photo.palette is not None:
        mode = "RGBA" if photo.has_alpha else "RGB"
        image.putpalette(photo.palette[:, : len(mode)].tobytes(), mode)
    return image


def _encoded(image: Image.Image, name: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, name, **options)
    return buffer.getvalue()


def _png(pixels: np.ndarray, photo: Photo, metadata: dict[str, Any]) -> bytes:
    metadata["pnginfo"] = PngImagePlugin.PngInfo()
    for name, content in photo.chunks.items():
        metadata["pnginfo"].add(name, content)
    if photo.palette is not None or pixels.dtype == bool:
        return _encoded(_image(pixels, photo), "PNG", **metadata)
    # Pillow has no 16-bit colour and is several times slower, but it writes the metadata: those
    # chunks are taken from an empty picture.
    import imagecodecs

    empty = _encoded(Image.new("L", (1, 1)), "PNG", **metadata)
    body = imagecodecs.png_encode(_plain(pixels).copy(), level=2, filter=imagecodecs.PNG.FILTER.SUB)
    return b"".join(
        (body[:_PNG_HEADER], empty[_PNG_HEADER : empty.rindex(b"IDAT") - 4], body[_PNG_HEADER:])
    )


def _tiff(pixels: np.ndarray, photo: Photo, tags: Image.Exif) -> bytes:
    """An EXIF block is a TIFF header, so it only needs a strip of pixels after it.

    Neither library does this whole: Pillow has no 16-bit colour, and tifffile no EXIF.
    """
    (height, width, channels), bilevel = pixels.shape, pixels.dtype == bool
    samples = (
        np.packbits(pixels, axis=1) if bilevel else pixels.astype(pixels.dtype.newbyteorder("<"))
    )
    strip = zlib.compress(samples.tobytes(), 1)
    tags.endian = "<"
    tags.update(
        {
            _Tag.ImageWidth: width,
            _Tag.ImageLength: height,
            _Tag.BitsPerSample: (1 if bilevel else 8 * pixels.itemsize,) * channels,
            _Tag.Compression: 8,
            _Tag.PhotometricInterpretation: {"grey": 1, "rgb": 2, "cmyk": 5}[photo.colour],
            _Tag.StripOffsets: 0,  # Pillow adds the header's length
            _Tag.SamplesPerPixel: channels,
            _Tag.RowsPerStrip: height,
            _Tag.StripByteCounts: len(strip),
        }
    )
    if photo.has_alpha:
        tags[_Tag.ExtraSamples] = (2,)
    if photo.icc:
        tags[_Tag.InterColorProfile] = photo.icc
    if photo.dpi and _Tag.XResolution not in tags:
        tags.update(
            {_Tag.XResolution: photo.dpi[0], _Tag.YResolution: photo.dpi[1], _Tag.ResolutionUnit: 2}
        )
    return tags.tobytes().removeprefix(b"Exif\0\0") + strip


def write_photo(photo: Photo, path: Path) -> None:
    """A JPEG keeps its orientation tag. Other formats are stored upright: viewers ignore theirs."""
    name = format_for(path, photo)
    pixels, exif = photo.pixels if name == "JPEG" else photo.seen, Image.Exif()
    exif.update(photo.exif)
    if _Tag.Orientation in exif:
        exif[_Tag.Orientation] = photo.turn if name == "JPEG" else 1
    if photo.palette is not None and name != "PNG":
        pixels = photo.palette[pixels[:, :, 0], : 3 + photo.has_alpha]
        photo = Photo(pixels, "rgb", icc=photo.icc, dpi=photo.dpi)
    given = {"exif": exif.tobytes() if exif else None, "icc_profile": photo.icc, "dpi": photo.dpi}
    metadata = {key: item for key, item in given.items() if item}
    if name == "PNG":
        content = _png(pixels, photo, metadata)
    elif name == "TIFF":
        content = _tiff(pixels, photo, exif)
    else:
        options = photo.jpeg if name == "JPEG" and photo.jpeg else _OPTIONS[name]
        content = _encoded(_image(pixels, photo), name, **metadata, **options)
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)

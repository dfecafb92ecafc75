"""A photo exactly as its file holds it: the integers, and what says how to show them."""

import io
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from uffc_fast.data.pictures import pillow
from uffc_fast.errors import InputError

Colour = Literal["grey", "rgb", "cmyk"]
CHANNELS: dict[Colour, int] = {"grey": 1, "rgb": 3, "cmyk": 4}
_COLOURS: dict[str, Colour] = {
    **dict.fromkeys(("1", "L", "LA", "I", "I;16", "I;16L", "I;16B"), "grey"),
    **dict.fromkeys(("P", "RGB", "RGBA"), "rgb"),
    "CMYK": "cmyk",
}
_Tag = ExifTags.Base
# How a TIFF's pixels are stored, and containers for more pictures: XMP, Photoshop's resources and
# layers, sub-images and DNG's private data.
_NOT_CARRIED = {
    *range(254, 267), 273, *range(277, 282), 284, 317, 320, *range(322, 326), 330, *range(332, 342),
    347, *range(512, 533), 700, 34377, 34675, 37724, 50740,
}  # fmt: skip
_EMBEDDED_JPEG = re.compile(rb"\xd8\xff[\xc4\xdb\xe0\xe1]")
_HEADER_BYTES = 1 << 16


@dataclass
class Photo:
    pixels: np.ndarray  # [H, W, C] as stored; any channel past the colour's is alpha
    colour: Colour
    turn: int = 1  # EXIF orientation
    palette: np.ndarray | None = None  # [N, 4]; then `pixels` holds indices
    exif: Image.Exif = field(default_factory=Image.Exif)
    icc: bytes | None = None
    dpi: tuple[float, float] | None = None
    chunks: dict[bytes, bytes] = field(default_factory=dict)  # colour space, as PNG states it
    jpeg: dict[str, Any] = field(default_factory=dict)  # quantisation and subsampling

    @property
    def seen(self) -> np.ndarray:
        """A writable view, the right way up."""
        return pillow.upright(self.pixels, self.turn)

    @property
    def has_alpha(self) -> bool:
        if self.palette is not None:
            return bool(self.palette[:, 3].min() < 255)
        return self.pixels.shape[2] > CHANNELS[self.colour]


def without_pictures(image: Image.Image) -> Image.Exif:
    """The EXIF, less the thumbnail and anything else that could show what gets removed."""

    def kept(tags: Any) -> dict[int, Any]:
        return {
            tag: item
            for tag, item in tags.items()
            if not (isinstance(item, bytes) and _EMBEDDED_JPEG.search(item))
        }

    source, exif = image.getexif(), Image.Exif()
    exif.update({tag: item for tag, item in kept(source).items() if tag not in _NOT_CARRIED})
    for pointer in (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo):
        if pointer in source:
            exif[pointer] = kept(source.get_ifd(pointer))
    if ExifTags.IFD.Interop in exif.get(ExifTags.IFD.Exif, {}):
        exif[ExifTags.IFD.Exif][ExifTags.IFD.Interop] = source.get_ifd(ExifTags.IFD.Interop)
    return exif


def from_image(image: Image.Image, what: object = "the image") -> Photo:
    if image.mode not in _COLOURS:
        raise InputError(
            f"{what} has mode {image.mode}; convert it to 8 or 16-bit RGB, grey or CMYK"
        )
    pillow.check_size(*image.size, what)
    pixels, palette = np.atleast_3d(np.array(image)), None
    if image.mode.startswith("I"):
        if pixels.min() < 0 or pixels.max() > 65535:
            raise InputError(f"{what} has 32-bit samples; convert it to 8 or 16 bits")
        pixels = pixels.astype(np.uint16)
    if image.mode == "P":
        every = image.crop((0, 0, 256, 1))
        every.putdata(range(256))
        palette = np.array(every.convert("RGBA"))[
            0, : max(len(image.getpalette() or ()) // 3, int(pixels.max()) + 1)
        ]
    return Photo(pixels, _COLOURS[image.mode], pillow.orientation(image), palette)


def _png_chunks(path: Path) -> dict[bytes, bytes]:
    found = {}
    with path.open("rb") as file:
        file.seek(8)
        while len(head := file.read(8)) == 8 and head[4:] != b"IDAT":
            length = int.from_bytes(head[:4])
            if head[4:] in (b"gAMA", b"cHRM", b"sRGB", b"cICP"):
                found[head[4:]] = file.read(length)
                length = 0
            file.seek(length + 4, io.SEEK_CUR)
    return found


def _code_points(header: bytes) -> dict[bytes, bytes]:
    """An AVIF's or HEIC's primaries and transfer curve, unless they are sRGB's or unstated."""
    found = re.search(rb"colrnclx\0(.)\0(.)", header, re.DOTALL)
    if not found or (found[1][0] in (1, 2, 5, 6) and found[2][0] not in (8, 16, 18)):
        return {}
    return {b"cICP": found[1] + found[2] + b"\0\1"}


def _deep_tiff(path: Path) -> np.ndarray:
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        premultiplied = tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        if page.dtype != np.uint16 or page.bitspersample != 16 or premultiplied:
            raise InputError(
                f"{path} has samples other than plain 8 or 16-bit integers; convert it"
            )
        pixels = page.asarray()
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            pixels = ~pixels
        return np.moveaxis(pixels, 0, 2) if page.axes == "SYX" else pixels


def _beyond_pillow(path: Path, image: Image.Image, header: bytes) -> np.ndarray | None:
    """The pixels of a file that Pillow would cut to 8 bits, or whose colour key it would lose."""
    keyed = image.mode != "P" and "transparency" in image.info
    if image.format == "PNG" and (header[24] == 16 or keyed):
        import imagecodecs

        logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # it remarks on interlacing
        return imagecodecs.png_decode(path.read_bytes())
    if image.format == "TIFF" and np.max(image.getexif().get(_Tag.BitsPerSample, 1)) > 8:
        return _deep_tiff(path)
    if image.format == "HEIF" and image.info["bit_depth"] > 8:
        import pillow_heif

        return np.array(pillow_heif.open_heif(path, convert_hdr_to_8bit=False))
    if image.format == "AVIF" and (
        deep := re.search(rb"av1C..([\x40-\x7f\xc0-\xff])", header, re.DOTALL)
    ):
        import imagecodecs

        largest = 4095 if deep[1][0] & 0x20 else 1023
        table = np.linspace(0, 65535, largest + 1).round().astype(np.uint16)
        pixels = imagecodecs.avif_decode(path.read_bytes())
        return table[pixels] if pixels.dtype == np.uint16 else None
    if image.format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name != "raw":  # type: ignore[attr-defined]
        raise InputError(f"{path} is not a plain 8-bit PPM; convert it to PNG")
    return None


def read_photo(path: Path) -> Photo:
    with pillow.opened(path) as image, path.open("rb") as file:
        frames = getattr(image, "n_frames", 1)
        if frames > 1 and image.format not in ("MPO", "HEIF"):  # theirs are previews and maps
            raise InputError(f"{path} has {frames} frames or pages; save the one that you want")
        header = file.read(_HEADER_BYTES)
        exif, deep = without_pictures(image), _beyond_pillow(path, image, header)
        if deep is None:
            photo = from_image(image, path)
        else:
            deep = np.atleast_3d(deep)
            colour: Colour = (
                "cmyk" if image.mode == "CMYK" else "grey" if deep.shape[2] < 3 else "rgb"
            )
            photo = Photo(deep, colour, pillow.orientation(image))
        photo.exif, photo.icc, photo.dpi = (
            exif,
            image.info.get("icc_profile"),
            image.info.get("dpi"),
        )
        if image.format == "PNG":
            photo.chunks = _png_chunks(path)
        elif image.format in ("AVIF", "HEIF") and not photo.icc:
            photo.chunks = _code_points(header)
        elif isinstance(image, JpegImagePlugin.JpegImageFile):
            sampling = JpegImagePlugin.get_sampling(image)
            photo.jpeg = {"qtables": image.quantization, "subsampling": max(sampling, 0)}
    return photo

"""Reading a picture file at its full depth, with its metadata."""

import logging
import re

import numpy as np
from PIL import Image

from uffc_fast.data.pictures import jpeg, pillow, png, tiff
from uffc_fast.data.pictures.metadata import COMMENT, Blocks, Metadata, Text
from uffc_fast.data.pictures.photo import CHANNELS, Photo, from_image
from uffc_fast.data.pictures.sources import Source, for_decoder
from uffc_fast.errors import InputError

_HEADER_BYTES = 1 << 16
HEIF_EXTRAS = {
    "thumbnails": "thumbnails",
    "depth_images": "the depth map",
    "aux": "gain maps and mattes",
    "metadata": "further HEIF metadata",
}


def _header(path: Source) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)


def _code_points(header: bytes) -> dict[bytes, bytes]:
    """An AVIF's or HEIC's primaries and transfer curve, unless they are sRGB's or unstated."""
    found = re.search(rb"colrnclx\0(.)\0(.)", header, re.DOTALL)
    if not found or (found[1][0] in (1, 2, 5, 6) and found[2][0] not in (8, 16, 18)):
        return {}
    return {b"cICP": found[1] + found[2] + b"\0\1"}


def _beyond_pillow(path: Source, image: Image.Image) -> np.ndarray | None:
    """The pixels of a file that Pillow would cut to 8 bits, or whose colour key it would lose."""
    header = _header(path)
    keyed = image.mode != "P" and "transparency" in image.info
    if image.format == "PNG" and (header[24] == 16 or keyed):
        import imagecodecs

        logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # it remarks on interlacing
        return imagecodecs.png_decode(png.pixels_only(path.read_bytes()))
    if image.format == "HEIF" and image.info["bit_depth"] > 8:
        import pillow_heif

        return np.array(pillow_heif.open_heif(for_decoder(path), convert_hdr_to_8bit=False))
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


def _is_lossless_webp(path: Source) -> bool:
    header = _header(path)
    return header[8:12] == b"WEBP" and b"VP8L" in header and b"VP8 " not in header


def _check_single(count: int, path: Source) -> None:
    if count > 1:
        raise InputError(f"{path} has {count} frames or pages; save the one that you want")


def read_pixels(path: Source) -> Photo:
    """The picture in a file, in the file's own type, without its metadata.

    Raises `InputError` if it cannot be read, or if the file holds several.
    """
    with pillow.decoding(path):
        if pillow.signature(path).startswith(tiff.SIGNATURES):
            page = tiff.main_page(path)
            _check_single(page.pictures, path)
            pillow.check_size(page.width, page.height, path)
            if not page.is_plain:
                pixels, count, spare = tiff.read_samples(path, page.number)
                colour = next(name for name in CHANNELS if CHANNELS[name] == count)
                return Photo(pixels, colour, pillow.valid_turn(page.turn), spare=spare)
    with pillow.opened(path) as image:
        if image.format not in ("TIFF", "HEIF"):  # theirs are previews and maps
            _check_single(getattr(image, "n_frames", 1), path)
        deep = _beyond_pillow(path, image)
        if deep is None:
            photo = from_image(image, path)
        else:
            photo = Photo.of(deep, pillow.orientation(image))
        photo.is_lossy = pillow.may_be_lossy(image) and not _is_lossless_webp(path)
    return photo


def _stated_by_pillow(path: Source) -> tuple[Metadata, Blocks]:
    with pillow.opened(path) as image:
        info = image.info
        metadata = Metadata(icc=info.get("icc_profile") or b"", dpi=info.get("dpi"))
        blocks = Blocks(exif=info.get("exif") or b"", xmp=info.get("xmp") or b"")
        if image.format == "AVIF":  # `info` may hold the EXIF as Pillow encodes it again
            blocks.exif = image._decoder.get_info()[4] or b""  # type: ignore[attr-defined]
        if image.format in ("AVIF", "HEIF") and not metadata.icc:
            metadata.chunks = _code_points(_header(path))
        if info.get("comment"):
            metadata.texts.append(Text(COMMENT, info["comment"]))
        metadata.dropped += [name for key, name in HEIF_EXTRAS.items() if info.get(key)]
        if getattr(image, "n_frames", 1) > 1:
            metadata.dropped.append("further pictures")
    return metadata, blocks


def read_photo(path: Source) -> Photo:
    """The picture in a file, with all of its metadata that cannot show what gets removed.

    Raises `InputError` if it cannot be read, or has other samples than integers of up to 16 bits.
    """
    photo = read_pixels(path)
    if photo.pixels.dtype not in (bool, np.uint8, np.uint16):
        raise InputError(f"{path} has samples other than 8 or 16-bit integers; convert it")
    with pillow.decoding(path):
        start = pillow.signature(path)
        if start.startswith(jpeg.START):
            segments, trailer = jpeg.split(path.read_bytes())
            photo.metadata, blocks = jpeg.read_metadata(segments, trailer)
            if any(segment.is_frame for segment in segments):
                photo.jpeg = jpeg.pixels_only(segments, has_end=True)
        elif start == png.SIGNATURE:
            photo.metadata, blocks = png.read_metadata(path.read_bytes())
        elif start.startswith(tiff.SIGNATURES):
            page = tiff.main_page(path)
            photo.metadata.dropped += ["preview pages"] if page.previews else []
            blocks = Blocks(exif=path.read_bytes(), tiff_page=page.at)
        else:
            photo.metadata, blocks = _stated_by_pillow(path)
        photo.metadata.add(blocks)
    return photo


def is_cmyk(path: Source) -> bool:
    """Without decoding the file. One that cannot be read is not."""
    try:
        with pillow.decoding(path):
            start = pillow.signature(path)
            if start.startswith(tiff.SIGNATURES):
                return tiff.main_page(path).is_cmyk
            if start.startswith(jpeg.START):
                segments, _ = jpeg.split(path.read_bytes())
                return any(s.is_frame and s.content[5] == 4 for s in segments)
    except InputError:
        pass
    return False

"""TIFF files: their main page, the samples that Pillow would spoil, and writing them."""

import zlib
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags

from uffc_fast.data.pictures import exif, ifd, photoshop
from uffc_fast.data.pictures.metadata import Metadata
from uffc_fast.data.pictures.sources import Source, for_decoder
from uffc_fast.errors import InputError

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_Tag = ExifTags.Base
_WHITE_IS_ZERO = 0
_COLOUR_CHANNELS = {_WHITE_IS_ZERO: 1, 1: 1, 2: 3, 5: 4}  # by photometric interpretation
_SPARE, _PREMULTIPLIED, _ALPHA = 0, 1, 2  # kinds of extra sample


class Page(NamedTuple):
    """The picture of a file, as opposed to its previews."""

    number: int
    at: int  # of its directory in the file
    width: int
    height: int
    turn: object  # its orientation tag
    pictures: int  # how many pages are not previews
    previews: int
    is_cmyk: bool
    is_plain: bool  # whether Pillow reads all of its samples as they are


class Samples(NamedTuple):
    """A page's channels, sorted by what they mean."""

    pixels: np.ndarray  # [H, W, C]: the colours, then any alpha
    colour_channels: int
    spare: np.ndarray | None  # [H, W, N]: further channels, such as saved selections


def main_page(path: Source) -> Page:
    """The first page that is not marked as a preview or a mask."""
    import tifffile

    with tifffile.TiffFile(for_decoder(path)) as file:
        pages: list[Any] = [page.aspage() for page in file.pages]
        pictures = [page for page in pages if not page.is_reduced and not page.is_mask]
        page = (pictures or pages)[0]
        is_special = np.max(page.bitspersample) > 8 or bool(page.extrasamples)
        is_special |= file.is_bigtiff and page.bitspersample == 8  # it opens only some of these
        return Page(
            number=pages.index(page),
            at=page.offset,
            width=page.imagewidth,
            height=page.imagelength,
            turn=page.tags.valueof(_Tag.Orientation),
            pictures=len(pictures),
            previews=len(pages) - max(len(pictures), 1),
            is_cmyk=page.photometric == tifffile.PHOTOMETRIC.SEPARATED,
            is_plain=not is_special or page.photometric not in _COLOUR_CHANNELS,
        )


def _straight(colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Colours that were multiplied by their alpha, as they were before."""
    shares = np.divide(colours, alpha, out=np.zeros(colours.shape, np.float32), where=alpha > 0)
    if colours.dtype.kind == "f":
        return shares
    return np.rint(shares.clip(0, 1) * np.iinfo(colours.dtype).max).astype(colours.dtype)


def read_samples(path: Source, number: int) -> Samples:
    """A page that is not plain, in its own type. 9 to 15 bits are stretched to 16."""
    import tifffile

    with tifffile.TiffFile(for_decoder(path)) as file:
        page = file.pages[number].aspage()
        samples = page.asarray()
    if page.axes not in ("YX", "YXS", "SYX") or page.photometric not in _COLOUR_CHANNELS:
        raise InputError(f"{path} is not a grey, RGB or CMYK picture; convert it")
    if page.bitspersample < 8:
        raise InputError(f"{path} has several channels of under 8 bits; convert it")
    samples = np.atleast_3d(np.moveaxis(samples, 0, 2) if page.axes == "SYX" else samples)
    if samples.dtype == np.uint16 and page.bitspersample < 16:
        table = np.linspace(0, 65535, 2**page.bitspersample).round().astype(np.uint16)
        samples = table[samples]

    count = _COLOUR_CHANNELS[page.photometric]
    if page.photometric == _WHITE_IS_ZERO and samples.dtype.kind == "u":
        samples[:, :, :count] = ~samples[:, :, :count]
    kinds = dict(enumerate(page.extrasamples or (_ALPHA,), count))
    extras = range(count, samples.shape[2])
    alpha = [c for c in extras if kinds.get(c, _SPARE) != _SPARE][:1]
    spare = [c for c in extras if c not in alpha]
    if alpha and kinds[alpha[0]] == _PREMULTIPLIED:
        samples[:, :, :count] = _straight(samples[:, :, :count], samples[:, :, alpha])
    if not spare:
        return Samples(samples, count, None)
    return Samples(samples.take([*range(count), *alpha], 2), count, samples.take(spare, 2))


def _add_metadata(metadata: Metadata) -> None:
    tags = metadata.tags
    tags.forget_storage()
    for tag in (_Tag.XResolution, _Tag.YResolution):
        if tag in tags.root.entries and len(tags.integers(tag)) != 2:
            tags.take(tag)
            metadata.dropped.append(f"{exif.tag_name(tag)} (damaged)")
    metadata.state_resolution()

    iptc = b"".join(r.content for r in metadata.resources if r.number == photoshop.IPTC)
    blocks = {
        exif.XMP: ifd.Entry(ifd.BYTE, metadata.xmp),
        exif.IPTC: ifd.Entry(ifd.LONG, iptc + bytes(-len(iptc) % 4)),
        exif.PHOTOSHOP: ifd.Entry(ifd.BYTE, photoshop.to_bytes(metadata.resources)),
        exif.ICC: ifd.Entry(ifd.UNDEFINED, metadata.icc),
    }
    for number, entry in blocks.items():
        if entry.content:
            tags.root.put(number, entry)


def encode(samples: Samples, metadata: Metadata) -> bytes:
    """An EXIF block is a TIFF header, so it only needs a strip of pixels after it.

    Neither library does this whole: Pillow has no 16-bit colour, and tifffile no EXIF.
    """
    pixels, count, spare = samples
    tags = metadata.tags
    extras = [_ALPHA] * (pixels.shape[2] - count)
    if spare is not None:
        extras += [_SPARE] * spare.shape[2]
        pixels = np.dstack([pixels, spare])
    height, width, channels = pixels.shape
    if pixels.dtype == bool:
        depth, stored = 1, np.packbits(pixels, axis=1)
    else:
        depth, stored = 8 * pixels.itemsize, pixels.astype(f"{tags.order}u{pixels.itemsize}")
    strip = zlib.compress(stored.tobytes(), 1)

    _add_metadata(metadata)
    tags.put(_Tag.ImageWidth, ifd.LONG, width)
    tags.put(_Tag.ImageLength, ifd.LONG, height)
    tags.put(_Tag.BitsPerSample, ifd.SHORT, *[depth] * channels)
    tags.put(_Tag.Compression, ifd.SHORT, 8)  # deflate
    tags.put(_Tag.PhotometricInterpretation, ifd.SHORT, {1: 1, 3: 2, 4: 5}[count])
    tags.put(_Tag.SamplesPerPixel, ifd.SHORT, channels)
    tags.put(_Tag.RowsPerStrip, ifd.LONG, height)
    tags.put(_Tag.StripByteCounts, ifd.LONG, len(strip))
    if extras:
        tags.put(_Tag.ExtraSamples, ifd.SHORT, *extras)
    tags.put(_Tag.StripOffsets, ifd.LONG, 0)
    tags.put(_Tag.StripOffsets, ifd.LONG, len(tags.to_bytes()))  # now that its own entry counts
    return tags.to_bytes() + strip

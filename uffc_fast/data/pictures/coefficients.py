"""Changing part of a JPEG. Every block that the hole does not touch keeps its coefficients."""

import contextlib
import io
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import scipy.fft
from PIL import Image

from uffc_fast.data.pictures import jpeg
from uffc_fast.data.pictures.strokes import grown

if TYPE_CHECKING:
    from jpeglib import DCTJPEG

_LIBJPEG = "turbo210"  # of those in jpeglib, the one that Pillow decodes with
_LOCK = threading.Lock()  # jpeglib keeps its state in globals
_STDERR = 2
_REMARK = re.compile(
    rb"(Corrupt JPEG data|Premature end of JPEG|Invalid SOS|Inconsistent progression|"
    rb"Warning: unknown JFIF|Unknown Adobe color|Caution: quantization|DCT coefficient).*\n"
)
_LARGEST = 1023  # coefficient of an 8-bit JPEG
_REACH = 40  # pixels: the largest block, and what a decoder blends beyond it
_YCC = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], np.float32
)


@contextlib.contextmanager
def _without_remarks() -> Iterator[list[bytes]]:
    """Keep libjpeg's remarks on harmless damage off the terminal; jpeglib has no switch for them.

    The list holds them afterwards. What other threads printed meanwhile is then passed on.
    """
    remarks: list[bytes] = []
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(_STDERR), "wb") as terminal:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield remarks
        finally:
            os.dup2(terminal.fileno(), _STDERR)
            held.seek(0)
            printed = held.read()
            remarks += _REMARK.findall(printed)
            terminal.write(_REMARK.sub(b"", printed))


@contextlib.contextmanager
def _libjpeg() -> Iterator[tuple[Path, list[bytes]]]:
    """The sole use of jpeglib: a scratch file for it, and afterwards its remarks."""
    import jpeglib

    with (
        _LOCK,
        _without_remarks() as remarks,
        jpeglib.version(_LIBJPEG),
        tempfile.TemporaryDirectory() as folder,
    ):
        yield Path(folder, "scratch.jpg"), remarks


def _is_ycc(segments: list[jpeg.Segment]) -> bool:
    """Whether the first three components are luma and chroma, as libjpeg decides it.

    jpeglib's own answer overlooks Adobe's segment.
    """
    components = next(segment.content[6::3] for segment in segments if segment.is_frame)
    transforms = [segment.content[11] for segment in segments if segment.is_adobe]
    if len(components) == 3 and any(segment.is_jfif for segment in segments):
        return True
    if transforms and len(components) > 1:
        return transforms[-1] != 0
    return len(components) == 3 and components != b"RGB"


def _component(pixels: np.ndarray, is_ycc: bool, index: int) -> np.ndarray:
    """One component of Pillow's `pixels` [..., C], centred on zero, as the file holds it."""
    if is_ycc and index < 3:
        return pixels[..., :3] @ _YCC[index] - (128 if index == 0 else 0)
    plane = pixels[..., index].astype(np.float32)
    return 127 - plane if pixels.shape[-1] == 4 else plane - 128  # inks are stored inverted


def _replace_blocks(
    picture: "DCTJPEG", index: int, is_ycc: bool, pixels: np.ndarray, hole: np.ndarray
) -> None:
    """Encode anew those blocks of one component that the hole touches."""
    blocks = (picture.Y, picture.Cb, picture.Cr, picture.K)[index]
    steps = picture.get_component_qt(index).clip(1)
    down, across = picture.samp_factor.max(0) // picture.samp_factor[index]
    height, width = hole.shape
    for row, top in enumerate(range(0, height, 8 * down)):
        in_hole = hole[top : top + 8 * down].any(0)
        touched = np.unique(np.flatnonzero(in_hole) // (8 * across))
        if not touched.size:
            continue
        # Past the picture's edge a block repeats the last pixel.
        ys = np.minimum(top + np.arange(8 * down), height - 1)
        xs = np.minimum(touched[:, None] * 8 * across + np.arange(8 * across), width - 1)
        patches = pixels[ys[None, :, None], xs[:, None, :]]  # [N, 8 * down, 8 * across, C]
        samples = _component(patches, is_ycc, index)
        samples = samples.reshape(-1, 8, down, 8, across).mean((2, 4))
        spectrum = scipy.fft.dctn(samples, axes=(1, 2), norm="ortho")
        blocks[row, touched] = np.rint(spectrum / steps).clip(-_LARGEST, _LARGEST)


def _opened(content: bytes, scratch: Path) -> "DCTJPEG":
    import jpeglib

    scratch.write_bytes(content)
    picture = jpeglib.read_dct(str(scratch))
    picture.load()
    picture.markers = []
    return picture


def _encoded(picture: "DCTJPEG", scratch: Path) -> bytes:
    picture.qt = -1  # the source's tables; given any, jpeglib would renumber the components
    picture.write_dct(str(scratch), flags=["+OPTIMIZE_CODING"])
    return scratch.read_bytes()


def _scan_by_scan(picture: "DCTJPEG", segments: list[jpeg.Segment], scratch: Path) -> bytes:
    """The picture with a scan for each of its four components, each encoded as a grey picture.

    jpeglib writes only three components, and copies the fourth from its source. This is a source
    that has the new fourth.
    """
    import jpeglib

    frame = next(segment for segment in segments if segment.is_frame)
    header = [s for s in segments if s.name == jpeg.QUANTISATION]
    header.append(frame._replace(name=jpeg.SEQUENTIAL))
    scans = []
    planes = (picture.Y, picture.Cb, picture.Cr, picture.K)
    for component, blocks in zip(frame.content[6::3], planes, strict=True):
        grey = jpeglib.from_dct(blocks, qt=np.ones((1, 8, 8), np.uint16))
        grey.write_dct(str(scratch))
        for segment in jpeg.split(scratch.read_bytes())[0]:
            if segment.name == jpeg.HUFFMAN:
                scans.append(segment)
            elif segment.name == jpeg.SCAN:
                scans.append(segment._replace(content=bytes([1, component]) + segment.content[2:]))
    return jpeg.join([*header, *scans])


def patched(source: bytes, pixels: np.ndarray, hole: np.ndarray) -> bytes:
    """The JPEG `source` with `pixels` [H, W, C] in the blocks that `hole` [H, W] touches.

    Both are as the file stores them, before any EXIF rotation. Raises `OSError` if libjpeg cannot
    read or write its coefficients.
    """
    segments, _ = jpeg.split(source)
    with _libjpeg() as (scratch, _):
        picture = _opened(source, scratch)
        for index in range(picture.num_components):
            _replace_blocks(picture, index, _is_ycc(segments), pixels, hole)
        if picture.has_black:
            picture = _opened(_scan_by_scan(picture, segments, scratch), scratch)
        written, _ = jpeg.split(_encoded(picture, scratch))
    # What the components mean is as the source states it.
    stated = [segment for segment in segments if segment.is_jfif or segment.is_adobe]
    return jpeg.join(stated + [s for s in written if not (s.is_jfif or s.is_adobe)])


def _is_sound(source: bytes) -> bool:
    """Whether it has all of its coefficients, and they are read without remark and in range."""
    with _libjpeg() as (scratch, remarks):
        picture = _opened(source, scratch)
    planes = (picture.Y, picture.Cb, picture.Cr, picture.K)[: picture.num_components]
    in_range = all(blocks.min() >= -_LARGEST - 1 and blocks.max() <= _LARGEST for blocks in planes)
    return in_range and not remarks and jpeg.has_every_scan(jpeg.split(source)[0])


def can_be_patched(source: bytes, pixels: np.ndarray, hole: np.ndarray) -> bool:
    """Whether `patched` succeeds with these arguments, and leaves the rest as `pixels` shows it.

    A decoder shows a damaged JPEG as well as it can, and not always as its coefficients say.
    """
    try:
        if _is_sound(source):
            return True
        with Image.open(io.BytesIO(patched(source, pixels, hole)), formats=["JPEG"]) as image:
            changed = (np.atleast_3d(np.asarray(image)) != pixels).any(2)
    except (OSError, ValueError, RuntimeError):
        return False
    return not (changed & ~grown(hole, _REACH)).any()

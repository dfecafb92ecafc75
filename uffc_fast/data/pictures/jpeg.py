"""JPEG files as segments: their pixels apart from their metadata, and the two joined again."""

import io
import re
import struct
import zlib
from typing import NamedTuple

from PIL import Image

from uffc_fast.data.pictures import exif, photoshop, xmp
from uffc_fast.data.pictures.metadata import COMMENT, Blocks, Metadata, Part, Text

START, END = b"\xff\xd8", b"\xff\xd9"
SEQUENTIAL, HUFFMAN, SCAN, QUANTISATION = b"\xc1", b"\xc4", b"\xda", b"\xdb"
_FRAMES = (b"\xc0", b"\xc1", b"\xc2", b"\xc9", b"\xca")  # the kinds that hold coefficients
_APP0, _APP1, _APP2, _APP12, _APP13, _APP14 = (bytes([0xE0 + n]) for n in (0, 1, 2, 12, 13, 14))
_COMMENT = b"\xfe"
_JFIF = b"JFIF\0"
_ICC = b"ICC_PROFILE\0"
_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_EXTENDED_XMP = b"http://ns.adobe.com/xmp/extension/\0"
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # not restarts, which belong to a scan
_LONGEST = 65533  # bytes in a segment


class Segment(NamedTuple):
    """A marker and its content, without the length."""

    name: bytes  # the second byte of its marker
    content: bytes
    coded: bytes = b""  # what follows a scan's header

    @property
    def is_frame(self) -> bool:
        """Whether it states the picture's size and components."""
        return self.name in _FRAMES

    @property
    def is_jfif(self) -> bool:
        """Whether it is the JFIF header, which states the resolution."""
        return self.name == _APP0 and self.content.startswith(_JFIF) and len(self.content) >= 14

    @property
    def is_adobe(self) -> bool:
        """Whether it is Adobe's segment, which states the colour transform."""
        return self.name == _APP14 and self.content.startswith(b"Adobe") and len(self.content) >= 12

    @property
    def is_for_decoding(self) -> bool:
        """Whether the pixels depend on it."""
        return self.name < _APP0 or self.is_jfif or self.is_adobe


def split(content: bytes) -> tuple[list[Segment], bytes | None]:
    """The segments of the first picture, and what follows its end marker; None if it has none."""
    segments: list[Segment] = []
    is_complete = False
    marker = _MARKER.search(content, len(START))
    while marker and marker[0] != END:
        if is_complete and marker[0][1:] < _APP0:  # it belongs to whatever was appended
            return segments, None
        if marker[0] == START:
            marker = _MARKER.search(content, marker.end())
            continue
        start = marker.end() + 2
        stop = marker.end() + max(int.from_bytes(content[marker.end() : start]), 2)
        name = marker[0][1:]
        marker = _MARKER.search(content, stop)
        coded = content[stop : marker.start() if marker else None] if name == SCAN else b""
        segments.append(Segment(name, content[start:stop], coded.rstrip(b"\xff")))  # padding
        if name == SCAN and any(segment.is_frame for segment in segments):
            is_complete = has_every_scan(segments)
    return segments, content[marker.end() :] if marker else None


def join(segments: list[Segment]) -> bytes:
    """The file that these segments make."""
    parts = [START]
    for name, content, coded in segments:
        parts += [b"\xff", name, (len(content) + 2).to_bytes(2), content, coded]
    return b"".join([*parts, END])


def has_every_scan(segments: list[Segment]) -> bool:
    """Whether each coefficient of each component is sent down to its last bit."""
    missing = set()
    for segment in segments:
        if segment.is_frame:
            missing = {(component, k) for component in segment.content[6::3] for k in range(64)}
        elif segment.name == SCAN and segment.coded and len(segment.content) > 3:
            first, last, bits = segment.content[-3:]
            if bits & 0xF == 0:
                components = segment.content[1:-3:2]
                missing -= {(c, k) for c in components for k in range(first, last + 1)}
    return not missing


def _last_scan_is_whole(whole: bytes) -> bool:
    """A decoder makes up what is missing, so ask whether more data would change its picture."""
    noise = bytes(range(254, 0, -1))
    more = noise + b"".join(bytes([0xFF, 0xD0 + restart]) + noise for restart in range(8))
    checksums = set()
    for content in (whole, whole.removesuffix(END) + more + END):
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
            checksums.add(zlib.crc32(image.tobytes()))
    return len(checksums) == 1


def pixels_only(segments: list[Segment], has_end: bool) -> bytes:
    """A file without the metadata, over which a decoder might refuse it.

    A missing end marker is supplied. Raises `ValueError` if pixels are missing as well.
    """
    whole = join([segment for segment in segments if segment.is_for_decoding])
    if not has_end and not (has_every_scan(segments) and _last_scan_is_whole(whole)):
        raise ValueError("the file is truncated")
    return whole


def _segment_name(segment: Segment) -> str:
    label = re.match(rb"[ -~]{0,32}", segment.content)
    assert label is not None
    if label[0] == b"MPF":
        return "further pictures (previews, gain or depth maps)"
    return f"the JPEG segment APP{segment.name[0] - 0xE0} {label[0].decode()}".strip()


def _read_jfif(content: bytes, metadata: Metadata) -> None:
    unit, across, down = struct.unpack_from(">BHH", content, 7)
    if per_inch := {1: 1.0, 2: 2.54}.get(unit):
        metadata.dpi = across * per_inch, down * per_inch
    if any(content[12:14]):
        metadata.dropped.append("the JFIF thumbnail")
    metadata.jfif = content[:12] + bytes(2)


def read_metadata(segments: list[Segment], trailer: bytes | None) -> tuple[Metadata, Blocks]:
    """A file's own metadata, and the blocks in it that have yet to be cleared of previews."""
    metadata = Metadata()
    prefixes = {
        exif.PREFIX: _APP1,
        _XMP: _APP1,
        _EXTENDED_XMP: _APP1,
        _ICC: _APP2,
        photoshop.PREFIX: _APP13,
    }
    pieces: dict[bytes, list[bytes]] = {prefix: [] for prefix in prefixes}
    for segment in segments:
        name, content, _ = segment
        prefix = next((p for p in prefixes if content.startswith(p) and name == prefixes[p]), None)
        if prefix:
            pieces[prefix].append(content.removeprefix(prefix))
        elif segment.is_jfif:
            _read_jfif(content, metadata)
        elif name == _COMMENT:
            metadata.texts.append(Text(COMMENT, content))
        elif name == _APP12:  # a few lines of text from old cameras and from Photoshop
            metadata.segments.append(Part(name, content))
        elif not segment.is_for_decoding:
            metadata.dropped.append(_segment_name(segment))
    if trailer and trailer.strip(b"\0\xff\r\n "):
        metadata.dropped.append("what follows the picture (video, maps or previews)")
    if len(pieces[_XMP]) > 1:
        metadata.dropped.append("a second XMP packet")

    # These pieces start with their number, or with a digest, a length and an offset.
    metadata.icc = b"".join(piece[2:] for piece in sorted(pieces[_ICC]))
    blocks = Blocks(
        exif=b"".join(pieces[exif.PREFIX]),
        xmp=b"".join(pieces[_XMP][:1]),
        extended_xmp=b"".join(piece[40:] for piece in sorted(pieces[_EXTENDED_XMP])),
        photoshop=[b"".join(pieces[photoshop.PREFIX])],
    )
    return metadata, blocks


def _pieces(content: bytes, header_length: int) -> dict[int, bytes]:
    """By their offsets, each short enough to follow a header in a segment."""
    room = _LONGEST - header_length
    return {at: content[at : at + room] for at in range(0, len(content), room)}


def _xmp_segments(metadata: Metadata) -> list[Segment]:
    try:
        packet, extension = xmp.split(metadata.xmp, _LONGEST - len(_XMP))
    except ValueError:
        metadata.dropped.append("XMP that is too long")
        return []
    segments = [Segment(_APP1, _XMP + packet)] if packet else []
    header = _EXTENDED_XMP + xmp.digest(extension) + len(extension).to_bytes(4)
    for at, piece in _pieces(extension, len(header) + 4).items():
        segments.append(Segment(_APP1, header + at.to_bytes(4) + piece))
    return segments


def _metadata_segments(metadata: Metadata) -> list[Segment]:
    metadata.dropped += metadata.tags.shrink(_LONGEST - len(exif.PREFIX))
    block = metadata.tags.to_bytes()
    segments = [Segment(_APP1, exif.PREFIX + block)] if block else []
    segments += _xmp_segments(metadata)

    profile = _pieces(metadata.icc, len(_ICC) + 2)
    for number, piece in enumerate(profile.values(), 1):
        segments.append(Segment(_APP2, _ICC + bytes([number, len(profile)]) + piece))
    segments += [Segment(*part) for part in metadata.segments]
    resources = _pieces(photoshop.to_bytes(metadata.resources), len(photoshop.PREFIX))
    segments += [Segment(_APP13, photoshop.PREFIX + piece) for piece in resources.values()]
    for keyword, content, _ in metadata.texts:
        label = b"" if keyword == COMMENT else f"{keyword}: ".encode()
        segments += [Segment(_COMMENT, piece) for piece in _pieces(label + content, 0).values()]
    return segments


def with_metadata(content: bytes, metadata: Metadata) -> bytes:
    """The picture that an encoder wrote, with `metadata`. What does not fit joins its `dropped`."""
    segments, _ = split(content)
    first = [segment for segment in segments if segment.is_jfif]  # CMYK and RGB have none
    if first and metadata.jfif:
        first = [Segment(_APP0, metadata.jfif)]
    elif first and metadata.dpi:
        density = struct.pack(">BHH", 1, *map(round, metadata.dpi))
        first = [Segment(_APP0, _JFIF + b"\1\1" + density + bytes(2))]
    else:
        metadata.state_resolution()
    rest = [segment for segment in segments if segment.is_for_decoding and not segment.is_jfif]
    return join([*first, *_metadata_segments(metadata), *rest])

"""PNG files as chunks: reading their metadata, and writing them at any depth."""

import re
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from uffc_fast.data.pictures import photoshop
from uffc_fast.data.pictures.metadata import Blocks, Metadata, Part, Text

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT")
_CARRIED = (
    *(b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI"),
    *(b"pHYs", b"oFFs", b"sCAL", b"sTER", b"tIME"),
)
_OF_THE_LAYOUT = (b"bKGD", b"sBIT")  # they hold only while the depth and colour type do
_INDEXED = 3  # the colour type of a palette, whose entries always have 8 bits
_XMP = "XML:com.adobe.xmp"
_PROFILE = "Raw profile type "  # ImageMagick's and ExifTool's way to store other formats' blocks
_PREVIEW = re.compile(r"thumbnail|preview( ?image)?|exif:(makernote|thumbnail.*)", re.IGNORECASE)
_MOST_INFLATED = 256 << 20  # bytes, for all of a file's metadata
_INCHES_PER_METRE = 1 / 0.0254
_STRIPE_BYTES = 1 << 22


def _chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk's name, and all of it from its length to its checksum."""
    at = len(SIGNATURE)
    while at + 8 <= len(content):
        length, name = struct.unpack_from(">I4s", content, at)
        if name == b"IEND":
            return
        yield name, memoryview(content)[at : at + length + 12]
        at += length + 12


def _chunk(name: bytes, content: bytes) -> bytes:
    return len(content).to_bytes(4) + name + content + zlib.crc32(name + content).to_bytes(4)


def pixels_only(content: bytes) -> bytes:
    """The file without its metadata, over which a decoder might refuse it."""
    kept = [whole for name, whole in _chunks(content) if name in _PIXELS]
    return b"".join([SIGNATURE, *kept, _chunk(b"IEND", b"")])


def can_hold_preview(keyword: str) -> bool:
    """Whether text under this keyword is a preview, or a block that may have one in it."""
    is_block = keyword in (_XMP, "exif") or keyword.startswith(_PROFILE)
    return is_block or bool(_PREVIEW.fullmatch(keyword))


class Reader:
    """Sorts chunks into metadata, and blocks that have yet to be cleared of previews."""

    def __init__(self) -> None:
        self.metadata, self.blocks = Metadata(), Blocks()
        self._room = _MOST_INFLATED

    def _inflated(self, packed: bytes) -> bytes:
        stream = zlib.decompressobj()
        content = stream.decompress(packed, max(self._room, 1))
        self._room -= len(content)
        if not stream.eof:
            raise ValueError("cut short, or too large")
        return content

    def _text(self, chunk: Part) -> Text:
        keyword, _, content = chunk.content.partition(b"\0")
        if chunk.name == b"zTXt":
            content = self._inflated(content[1:])
        elif chunk.name == b"iTXt":
            is_packed = content[:1] == b"\1"
            _language, _translation, content = content[2:].split(b"\0", 2)
            content = self._inflated(content) if is_packed else content
        return Text(keyword.decode("latin-1"), content, chunk)

    def _add_profile(self, text: Text) -> None:
        kind = text.keyword.removeprefix(_PROFILE).lower()
        digits = text.content.split(b"\n", 3)[-1]  # after its name and its length
        block = bytes.fromhex(digits.decode())
        if kind in ("exif", "app1"):
            self.blocks.exif = self.blocks.exif or block
        elif kind == "xmp":
            self.blocks.xmp = self.blocks.xmp or block
        elif kind in ("iptc", "8bim"):
            self.blocks.photoshop.append(block)
        elif kind in ("icc", "icm"):
            self.metadata.icc = self.metadata.icc or block
        else:
            self.metadata.dropped.append(f"the text {text.keyword!r}")

    def add_text(self, text: Text) -> None:
        """Raises `ValueError` if it is damaged."""
        if text.keyword == _XMP:
            self.blocks.xmp = text.content
        elif text.keyword == "exif":
            self.blocks.exif = self.blocks.exif or text.content
        elif text.keyword.startswith(_PROFILE):
            self._add_profile(text)
        elif _PREVIEW.fullmatch(text.keyword):
            self.metadata.dropped.append(f"the text {text.keyword!r}")
        else:
            self.metadata.texts.append(text)

    def add(self, chunk: Part) -> None:
        """Raises `ValueError` or `zlib.error` if it is damaged."""
        if chunk.name in (b"tEXt", b"zTXt", b"iTXt"):
            self.add_text(self._text(chunk))
        elif chunk.name == b"eXIf":
            self.blocks.exif = chunk.content
        elif chunk.name == b"iCCP":
            self.metadata.icc = self._inflated(chunk.content.partition(b"\0")[2][1:])
        elif chunk.name in (*_CARRIED, *_OF_THE_LAYOUT):
            self.metadata.chunks[chunk.name] = chunk.content
        else:
            self.metadata.dropped.append(chunk_name(chunk.name))
        if chunk.name == b"pHYs" and chunk.content[8:] == b"\1":
            across, down = struct.unpack_from(">II", chunk.content)
            self.metadata.dpi = across / _INCHES_PER_METRE, down / _INCHES_PER_METRE


def chunk_name(name: bytes) -> str:
    """How a chunk is named to the user."""
    return f"the PNG chunk {name.decode('latin-1')}"


def read_metadata(content: bytes) -> tuple[Metadata, Blocks]:
    """A file's own metadata, and the blocks in it that have yet to be cleared of previews."""
    reader = Reader()
    depth, colour_type = content[24:26]
    reader.metadata.png_layout = bytes([8 if colour_type == _INDEXED else depth, colour_type])
    for name, whole in _chunks(content):
        if name in _PIXELS:
            continue
        try:
            if zlib.crc32(whole[4:-4]) != int.from_bytes(whole[-4:]):
                raise ValueError("wrong checksum")
            reader.add(Part(name, bytes(whole[8:-4])))
        except (ValueError, zlib.error):
            reader.metadata.dropped.append(f"{chunk_name(name)} (damaged)")
    return reader.metadata, reader.blocks


def _text_chunk(text: Text) -> Part:
    if text.chunk:
        return text.chunk
    keyword, content = text.keyword.encode("latin-1"), text.content.rstrip(b"\0")
    is_utf8 = content.decode(errors="ignore").encode() == content
    if is_utf8 and (text.keyword == _XMP or not content.isascii()):
        return Part(b"iTXt", keyword + bytes(5) + content)
    return Part(b"tEXt", keyword + b"\0" + content)


def _metadata_chunks(metadata: Metadata, layout: bytes) -> list[Part]:
    chunks = dict(metadata.chunks)
    if layout != metadata.png_layout:
        metadata.dropped += [chunk_name(name) for name in _OF_THE_LAYOUT if chunks.pop(name, None)]
    if metadata.icc:
        chunks[b"iCCP"] = b"ICC Profile\0\0" + zlib.compress(metadata.icc)
    if metadata.dpi and b"pHYs" not in chunks:
        per_metre = [round(d * _INCHES_PER_METRE) for d in metadata.dpi]
        chunks[b"pHYs"] = struct.pack(">IIB", *per_metre, 1)
    if block := metadata.tags.to_bytes():
        chunks[b"eXIf"] = block

    texts = list(metadata.texts)
    if metadata.xmp:
        texts.append(Text(_XMP, metadata.xmp))
    if block := photoshop.to_bytes(metadata.resources):
        profile = f"\nIPTC profile\n{len(block):8}\n" + block.hex("\n", -36) + "\n"
        texts.append(Text(f"{_PROFILE}iptc", profile.encode()))
    return [*(Part(*chunk) for chunk in chunks.items()), *map(_text_chunk, texts)]


def _pixel_chunks(pixels: np.ndarray) -> Iterator[bytes]:
    """With the Sub filter on every row. Pillow has no 16-bit colour, and tries all five."""
    stream = zlib.compressobj(1, strategy=zlib.Z_RLE)
    step = pixels.shape[2] * pixels.itemsize
    count = max(1, _STRIPE_BYTES // (pixels.shape[1] * step))
    for top in range(0, len(pixels), count):
        stripe = pixels[top : top + count]
        if pixels.dtype == bool:
            rows = np.packbits(stripe[:, :, 0], axis=1)
        else:
            samples = np.ascontiguousarray(stripe, pixels.dtype.newbyteorder(">"))
            rows = samples.reshape(len(stripe), -1).view(np.uint8)
        filtered = np.ones((len(rows), 1 + rows.shape[1]), np.uint8)
        filtered[:, 1:] = rows
        filtered[:, 1 + step :] -= rows[:, :-step]
        yield _chunk(b"IDAT", stream.compress(filtered.data))
    yield _chunk(b"IDAT", stream.flush())


def encode(pixels: np.ndarray, palette: np.ndarray | None, metadata: Metadata) -> bytes:
    """A file of `pixels` [H, W, 1 to 4], which are indices if there is a `palette` [N, 4]."""
    height, width, channels = pixels.shape
    depth = 1 if pixels.dtype == bool else 8 * pixels.itemsize
    colour_type = _INDEXED if palette is not None else {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBB3x", width, height, depth, colour_type)

    extra = _metadata_chunks(metadata, bytes([depth, colour_type]))
    chunks = [Part(b"IHDR", header), *(chunk for chunk in extra if chunk.name != b"bKGD")]
    if palette is not None:
        chunks.append(Part(b"PLTE", palette[:, :3].tobytes()))
        if opacities := palette[:, 3].tobytes().rstrip(b"\xff"):
            chunks.append(Part(b"tRNS", opacities))
    chunks += [chunk for chunk in extra if chunk.name == b"bKGD"]  # it follows the palette
    head = [_chunk(*chunk) for chunk in chunks]
    return b"".join([SIGNATURE, *head, *_pixel_chunks(pixels), _chunk(b"IEND", b"")])

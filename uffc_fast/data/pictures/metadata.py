"""What a picture file holds besides its pixels, in a form that any format can be written from."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from PIL import ExifTags

from uffc_fast.data.pictures import exif, ifd, photoshop, xmp

COMMENT = "Comment"


class Part(NamedTuple):
    """A PNG's chunk or a JPEG's segment, without its length and checksum."""

    name: bytes  # a chunk's four letters, or the second byte of a segment's marker
    content: bytes


class Text(NamedTuple):
    """A PNG's text or a JPEG's comment."""

    keyword: str
    content: bytes
    chunk: Part | None = None  # as a PNG held it


@dataclass
class Blocks:
    """Metadata as it was found, with any previews still in it."""

    exif: bytes = b""
    xmp: bytes = b""
    extended_xmp: bytes = b""
    photoshop: list[bytes] = field(default_factory=list)  # resources, or bare IPTC
    tiff_page: int | None = None  # with this, `exif` is a whole TIFF file


@dataclass
class Metadata:
    """Holds nothing that could show what was removed from the picture."""

    tags: exif.Exif = field(default_factory=exif.Exif)
    xmp: bytes = b""
    resources: list[photoshop.Resource] = field(default_factory=list)
    icc: bytes = b""
    dpi: tuple[float, float] | None = None
    texts: list[Text] = field(default_factory=list)
    chunks: dict[bytes, bytes] = field(default_factory=dict)  # that only a PNG can hold
    png_layout: bytes = b""  # the depth and colour type that those were written for
    segments: list[Part] = field(default_factory=list)  # that only a JPEG can hold
    jfif: bytes = b""  # a JPEG's first segment, which states its resolution
    dropped: list[str] = field(default_factory=list)  # the names of what is not carried

    def add(self, blocks: Blocks) -> None:
        """Take from `blocks` all that is not a picture."""
        self.tags, dropped = exif.read_exif(blocks.exif, blocks.tiff_page)
        self.dropped += dropped
        # A TIFF keeps these among its tags, and now and then another file's EXIF does.
        profile = self.tags.take(exif.ICC)
        packet = self.tags.take(exif.XMP)
        resource_blocks = [self.tags.take(exif.PHOTOSHOP), self.tags.take(exif.IPTC)]

        self.icc = self.icc or profile
        self.dpi = self.dpi or self.tags.dpi()
        self.xmp, dropped = xmp.without_pictures(blocks.xmp or packet, blocks.extended_xmp)
        self.dropped += dropped
        for block in (*blocks.photoshop, *resource_blocks):
            resources, dropped = photoshop.read_resources(block)
            known = {resource.number for resource in self.resources}
            self.resources += [resource for resource in resources if resource.number not in known]
            self.dropped += dropped

    def for_writing(self, turn: int) -> "Metadata":
        """A copy that a writer may change, for pixels stored under EXIF orientation `turn`."""
        tags = self.tags.copy()
        stated = tags.integers(ExifTags.Base.Orientation)
        if stated != [turn] and (turn != 1 or ExifTags.Base.Orientation in tags.root.entries):
            tags.put(ExifTags.Base.Orientation, ifd.SHORT, turn)
        packet = xmp.upright(self.xmp) if turn == 1 else self.xmp
        # No format but TIFF can state more, and no real picture has it.
        dpi = self.dpi if self.dpi and all(1 <= d <= 65535 for d in self.dpi) else None
        return replace(self, tags=tags, xmp=packet, dpi=dpi, dropped=list(self.dropped))

    def state_resolution(self) -> None:
        """Put the resolution among the tags, for a format that has no other place for it."""
        if self.dpi and not self.tags.dpi():
            across, down = (round(d * 100) for d in self.dpi)
            self.tags.put(ExifTags.Base.XResolution, ifd.RATIONAL, across, 100)
            self.tags.put(ExifTags.Base.YResolution, ifd.RATIONAL, down, 100)
            self.tags.put(ExifTags.Base.ResolutionUnit, ifd.SHORT, 2)

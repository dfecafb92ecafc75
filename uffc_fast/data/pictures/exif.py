"""EXIF, less the pictures in it. All else keeps its bytes, and where possible its place."""

import struct
from dataclasses import dataclass, field, replace

from PIL import ExifTags

from uffc_fast.data.pictures import ifd, makernotes

PREFIX = b"Exif\0\0"
_HEADER = 8  # bytes
_Tag = ExifTags.Base
_CHILDREN: dict[int | None, tuple[int, ...]] = {
    None: (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo),
    ExifTags.IFD.Exif: (ExifTags.IFD.Interop,),
}
# Tags that hold a picture or point to one.
_PICTURES = {
    **dict.fromkeys((273, 279, 324, 325, 513, 514, 0x501B), "a preview"),
    330: "sub-images",
    37724: "Photoshop's layers",
    50740: "DNG's private data",
    50828: "the original raw file",
}
# How a TIFF file's own pixels are stored.
_STORAGE = {
    *range(254, 267), 273, *range(277, 282), 284, 288, 289, 292, 293, 317, 320, *range(322, 326),
    *range(332, 342), 347, *range(512, 533), 32997, 32998,
}  # fmt: skip
XMP, IPTC, PHOTOSHOP, ICC = 700, 33723, 34377, 34675


def tag_name(tag: int) -> str:
    """How a tag is named to the user."""
    return f"the EXIF tag {ExifTags.TAGS.get(tag, hex(tag))}"


def _copied(directory: ifd.Directory) -> ifd.Directory:
    entries = {
        tag: replace(entry, child=entry.child and _copied(entry.child))
        for tag, entry in directory.entries.items()
    }
    return replace(directory, entries=entries)


@dataclass
class Exif:
    """The tags of an EXIF block or a TIFF page, with their byte order as `struct` spells it."""

    order: str = "<"
    root: ifd.Directory = field(default_factory=ifd.Directory)

    def copy(self) -> "Exif":
        """One whose tags can be changed freely."""
        return Exif(self.order, _copied(self.root))

    def integers(self, tag: int) -> list[int]:
        """The unsigned integers of a tag of the first directory; none if it has none."""
        entry = self.root.entries.get(tag)
        return entry.integers(self.order) if entry else []

    def put(self, tag: int, kind: int, *numbers: int) -> None:
        """Set a tag of the first directory to unsigned integers."""
        self.root.put(tag, ifd.Entry.of(kind, self.order, *numbers))

    def take(self, tag: int) -> bytes:
        """Remove a tag of the first directory, and return its bytes."""
        entry = self.root.entries.pop(tag, None)
        return bytes(entry.content) if entry else b""

    def forget_storage(self) -> None:
        """Remove the tags that say how a TIFF file's pixels are stored."""
        for tag in _STORAGE:
            self.take(tag)

    def dpi(self) -> tuple[float, float] | None:
        """The resolution, if it is stated properly."""
        unit = self.integers(_Tag.ResolutionUnit) or [2]
        per_inch = {2: 1.0, 3: 2.54}.get(unit[0])
        across, down = self.integers(_Tag.XResolution), self.integers(_Tag.YResolution)
        if not per_inch or len(across) != 2 or len(down) != 2 or 0 in (*across, *down):
            return None
        return per_inch * across[0] / across[1], per_inch * down[0] / down[1]

    def to_bytes(self) -> bytes:
        """A block that starts with a TIFF header, or nothing if there are no tags."""
        if not self.root.entries:
            return b""
        block = bytearray(max(self.root.end(), _HEADER))
        first = ifd.write_directory(block, self.root, self.order)
        mark = b"II" if self.order == "<" else b"MM"
        block[:_HEADER] = mark + struct.pack(f"{self.order}HI", 42, first)
        return bytes(block)

    def pack(self) -> None:
        """Let everything move up, except the maker note, whose offsets depend on its place."""
        for directory in self.root.tree():
            directory.at = None
            for tag, entry in directory.entries.items():
                if tag != _Tag.MakerNote:
                    entry.at = None

    def shrink(self, limit: int) -> list[str]:
        """Drop the largest tags until the block fits in `limit` bytes, and return their names."""
        if len(self.to_bytes()) <= limit:
            return []
        self.pack()
        excess = len(self.to_bytes()) - limit
        by_size = [
            ((entry.at or 0) + len(entry.content), tag, directory)
            for directory in self.root.tree()
            for tag, entry in directory.entries.items()
            if not entry.child
        ]
        dropped = []
        for size, tag, directory in sorted(by_size, key=lambda item: -item[0]):
            if excess <= 0:
                break
            del directory.entries[tag]
            dropped.append(tag_name(tag))
            excess -= size
        return dropped + self.shrink(limit)


def _open_children(
    block: bytes, directory: ifd.Directory, order: str, big: bool, parent: int | None = None
) -> None:
    for tag in directory.entries.keys() & _CHILDREN.get(parent, ()):
        entry = directory.entries[tag]
        try:
            (at,) = entry.integers(order)
            entry.child = ifd.read_directory(block, at, order, big=big)
        except ValueError:
            del directory.entries[tag]
            directory.damaged.append(tag)
        else:
            _open_children(block, entry.child, order, big, tag)


def _clean_maker_note(directory: ifd.Directory, make: bytes, moves: bool) -> list[str]:
    entry = directory.entries.get(_Tag.MakerNote)
    if entry is None or entry.at is None:
        return []
    at = _HEADER if moves else entry.at
    try:
        note, had_preview = makernotes.without_preview(bytes(entry.content), make, entry.at, at)
    except ValueError:
        del directory.entries[_Tag.MakerNote]
        return ["a maker note of unknown layout, which could hold a preview"]
    entry.content, entry.at = note, at
    return ["the maker note's preview"] if had_preview else []


def read_exif(block: bytes, page: int | None = None) -> tuple[Exif, list[str]]:
    """The tags of an EXIF block that can be carried, and the names of what cannot.

    With `page`, `block` is a whole TIFF file, and that is the position of the page's directory.
    """
    while block.startswith(PREFIX):
        block = block[len(PREFIX) :]
    if not block:
        return Exif(), []
    try:
        order = ifd.ORDERS[block[:2]]
        version, first = struct.unpack_from(f"{order}HI", block, 2)
        root = ifd.read_directory(block, page or first, order, big=version == 43)
    except (KeyError, ValueError, struct.error):
        return Exif(), ["EXIF that cannot be read"]
    _open_children(block, root, order, big=version == 43)

    exif, dropped = Exif(order, root), []
    if page is not None:
        exif.forget_storage()
    elif root.has_next:
        dropped.append("the EXIF thumbnail")
    make = bytes(root.entries[_Tag.Make].content) if _Tag.Make in root.entries else b""
    for directory in list(root.tree()):
        dropped += [f"{tag_name(tag)} (damaged)" for tag in directory.damaged]
        for tag, entry in list(directory.entries.items()):
            if tag in _PICTURES or (entry.kind == ifd.POINTER and not entry.child):
                del directory.entries[tag]
                dropped.append(_PICTURES.get(tag, tag_name(tag)))
        dropped += _clean_maker_note(directory, make, moves=page is not None)
    if page is not None:
        exif.pack()
    return exif, dropped

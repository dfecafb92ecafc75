"""TIFF directories, of which EXIF and most maker notes are made, with their values left as bytes.

Pillow decodes each value and encodes it again, which spoils text that is not ASCII, fails on a
tag of an unexpected type and moves maker notes. Here a value keeps its bytes and its place.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

BYTE, SHORT, LONG, RATIONAL, UNDEFINED, POINTER = 1, 3, 4, 5, 7, 13
ORDERS = {b"II": "<", b"MM": ">"}
_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4}
_SIZES |= {16: 8, 17: 8, 18: 8, 129: 1}  # BigTIFF's integers, and EXIF 3's UTF-8
_INTEGERS = {BYTE: "B", SHORT: "H", LONG: "I", RATIONAL: "I", POINTER: "I", 16: "Q", 18: "Q"}
_INLINE = 4  # bytes of a value that lie in its entry
_ENTRY = 12  # bytes


@dataclass
class Entry:
    """One tag's value: its TIFF type, and its bytes as they were stored."""

    kind: int
    content: bytes | memoryview
    at: int | None = None  # where the value is to lie; None is anywhere
    child: "Directory | None" = None  # the directory that it points to

    @classmethod
    def of(cls, kind: int, order: str, *numbers: int) -> "Entry":
        """An entry of unsigned integers. A rational takes two."""
        return cls(kind, struct.pack(f"{order}{len(numbers)}{_INTEGERS[kind]}", *numbers))

    def integers(self, order: str) -> list[int]:
        """Its unsigned integers, or none if it holds another type."""
        if self.kind not in _INTEGERS:
            return []
        return [n for (n,) in struct.iter_unpack(order + _INTEGERS[self.kind], self.content)]


@dataclass
class Directory:
    """A table of entries by their tags."""

    entries: dict[int, Entry] = field(default_factory=dict)
    at: int | None = None  # where its table is to lie; None is anywhere
    damaged: list[int] = field(default_factory=list)  # tags whose values could not be read
    has_next: bool = False

    def put(self, tag: int, entry: Entry) -> None:
        """Set a tag. A table that grows has to move."""
        if tag not in self.entries:
            self.at = None
        self.entries[tag] = entry

    def tree(self) -> Iterator["Directory"]:
        """This directory and all under it."""
        yield self
        for entry in self.entries.values():
            if entry.child:
                yield from entry.child.tree()

    def end(self) -> int:
        """Where the last of the tables and values that have a place of their own ends."""
        ends = [0]
        for directory in self.tree():
            if directory.at is not None:
                ends.append(directory.at + 2 + _ENTRY * len(directory.entries) + 4)
            for entry in directory.entries.values():
                if entry.at is not None:
                    ends.append(entry.at + len(entry.content))
        return max(ends)


def read_directory(
    block: bytes, at: int, order: str, origin: int = 0, big: bool = False
) -> Directory:
    """The directory at position `at`. Its offsets count from the position `origin`.

    `big` is for BigTIFF. Raises `ValueError` if there is no directory there.
    """
    counter = struct.Struct(order + ("Q" if big else "H"))
    offset = struct.Struct(order + ("Q" if big else "I"))
    row = struct.Struct(order + ("HHQ8s" if big else "HHI4s"))
    start = at + counter.size
    if at < 0 or start > len(block):
        raise ValueError("a directory lies outside its block")
    stop = start + row.size * counter.unpack_from(block, at)[0]
    if stop > len(block):
        raise ValueError("a directory is cut short")

    directory = Directory(at=at, has_next=any(block[stop : stop + offset.size]))
    for tag, kind, count, inline in row.iter_unpack(block[start:stop]):
        size = count * _SIZES.get(kind, 0)
        place = origin + offset.unpack(inline)[0]
        if kind not in _SIZES:
            directory.damaged.append(tag)
        elif size <= len(inline):
            directory.entries[tag] = Entry(kind, inline[:size])
        elif 0 <= place <= len(block) - size:
            directory.entries[tag] = Entry(kind, memoryview(block)[place : place + size], place)
        else:
            directory.damaged.append(tag)
    if sum(len(entry.content) for entry in directory.entries.values()) > 2 * len(block):
        raise ValueError("a directory's values lie on top of each other")
    return directory


def _store(block: bytearray, content: bytes | memoryview, at: int | None) -> int:
    if at is None:
        block += bytes(len(block) % 2)
        at = len(block)
    block[at : at + len(content)] = content
    return at


def write_directory(block: bytearray, directory: Directory, order: str, origin: int = 0) -> int:
    """Write a directory and all under it, and return its position.

    `block` must already reach to `directory.end()`. What has no place of its own is appended.
    """
    tags = sorted(directory.entries) if directory.at is None else list(directory.entries)
    table = bytearray(struct.pack(f"{order}H", len(tags)))
    for tag in tags:
        entry = directory.entries[tag]
        kind, count = entry.kind, len(entry.content) // _SIZES[entry.kind]
        if entry.child:
            place = write_directory(block, entry.child, order, origin)
            kind, count = (POINTER if kind == POINTER else LONG), 1
            inline = struct.pack(f"{order}I", place - origin)
        elif len(entry.content) > _INLINE:
            place = _store(block, entry.content, entry.at)
            inline = struct.pack(f"{order}I", place - origin)
        else:
            inline = bytes(entry.content)
        table += struct.pack(f"{order}HHI4s", tag, kind, count, inline)
    if directory.at is None:
        table += bytes(4)  # no next directory; some maker notes leave no room for this field
    return _store(block, bytes(table), directory.at)

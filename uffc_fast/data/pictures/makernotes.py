"""Maker notes: the private part of EXIF, where some cameras keep a preview.

A note is kept only if its layout is known, since only then can its preview be found by its tag.
The layouts and tags are those that ExifTool documents.
"""

from typing import NamedTuple

from uffc_fast.data.pictures import ifd


class _Layout(NamedTuple):
    start: int  # of the directory in the note
    origin: int | None  # of its offsets in the note; None if they count from the EXIF header
    previews: tuple[int, ...] = ()  # tags that hold a preview or point to one


_MINOLTA = (0x81, 0x88, 0x89)
_OLYMPUS = (*_MINOLTA, 0x100, 0x280, 0xF04, 0xF05, 0x1035, 0x1036, 0x1037)
_PENTAX = (0x3, 0x4)
_SONY = (*_MINOLTA, 0x2001)
_BY_HEADER = {
    b"Apple iOS\0": _Layout(14, 0),
    b"Nikon\0\x02": _Layout(18, 10, (0x11, 0xE01, 0xE10)),
    b"Nikon\0\x01": _Layout(8, None),
    b"FUJIFILM": _Layout(12, 0),
    b"OLYMP\0": _Layout(8, None, _OLYMPUS),
    b"EPSON\0": _Layout(8, None, _OLYMPUS),
    b"OLYMPUS\0": _Layout(12, 0, _OLYMPUS),
    b"OM SYSTEM\0": _Layout(16, 0, _OLYMPUS),
    b"Panasonic\0": _Layout(12, None),
    b"SONY DSC ": _Layout(12, None, _SONY),
    b"SONY CAM ": _Layout(12, None, _SONY),
    b"AOC\0": _Layout(6, None, _PENTAX),
    b"PENTAX \0": _Layout(10, 0, _PENTAX),
    b"RICOH\0": _Layout(8, 0, _PENTAX),
    b"QVC\0": _Layout(6, None, (*_PENTAX, 0x2000)),
    b"SANYO\0": _Layout(8, None, (0x100,)),
    b"MOT\0": _Layout(8, 0),
}
_BY_MAKE = {  # these have no header
    b"CANON": _Layout(0, None, (0xB6,)),
    b"NIKON": _Layout(0, None, (0x11,)),
    b"SONY": _Layout(0, None, _SONY),
    b"MINOLTA": _Layout(0, None, _MINOLTA),
    b"KONICA MINOLTA": _Layout(0, None, _MINOLTA),
    b"SAMSUNG": _Layout(0, None, (0x35,)),
    b"DJI": _Layout(0, None),
}
_PLAIN = _Layout(0, None)
_RECORDS = (b"\x01\xf1", b"RECONYX")  # trail cameras' fixed records, with no offsets or previews
_OLYMPUS_CHILDREN = (0x2010, 0x2020, 0x2030, 0x2031, 0x2040, 0x2050, 0x3000)
_OLYMPUS_CHILD_PREVIEWS = {0x2020: (0x100, 0x101, 0x102)}
_SLACK = 256  # bytes, which are too few for a picture


def _layout(note: bytes, make: bytes) -> _Layout:
    known = [layout for header, layout in _BY_HEADER.items() if note.startswith(header)]
    known += [layout for name, layout in _BY_MAKE.items() if make.upper().startswith(name)]
    return known[0] if known else _PLAIN


def _remove(directory: ifd.Directory, tags: tuple[int, ...]) -> bool:
    """Whether any of `tags` was there."""
    present = [tag for tag in tags if tag in directory.entries or tag in directory.damaged]
    directory.entries = {t: entry for t, entry in directory.entries.items() if t not in tags}
    directory.damaged = [tag for tag in directory.damaged if tag not in tags]
    return bool(present)


def _open_olympus_children(note: bytes, root: ifd.Directory, order: str, origin: int) -> bool:
    """Whether one of them had a preview."""
    had_preview = False
    for tag in root.entries.keys() & _OLYMPUS_CHILDREN:
        entry = root.entries[tag]
        if entry.at is None:
            (offset,) = entry.integers(order)
            entry.at = origin + offset
        entry.child = ifd.read_directory(note, entry.at, order, origin)
        had_preview |= _remove(entry.child, _OLYMPUS_CHILD_PREVIEWS.get(tag, ()))
    return had_preview


def without_preview(note: bytes, make: bytes, old_at: int, new_at: int) -> tuple[bytes, bool]:
    """The note as it must be at `new_at` in an EXIF block, and whether it lost a preview.

    It lay at `old_at`, and keeps its length. Raises `ValueError` if its layout is not known.
    """
    if note.startswith(_RECORDS):
        return note, False
    layout = _layout(note, make)
    old_origin = -old_at if layout.origin is None else layout.origin
    new_origin = -new_at if layout.origin is None else layout.origin
    # A note has a byte order of its own, and fewer than 256 entries.
    order = ">" if note[layout.start : layout.start + 1] == b"\0" else "<"
    root = ifd.read_directory(note, layout.start, order, old_origin)

    had_preview = _remove(root, layout.previews)
    if layout.previews is _OLYMPUS:
        had_preview |= _open_olympus_children(note, root, order, old_origin)
    if not root.entries or any(tag for directory in root.tree() for tag in directory.damaged):
        raise ValueError("the note is not a directory")
    if layout is _PLAIN and any(len(entry.content) > _SLACK for entry in root.entries.values()):
        raise ValueError("a value of an unknown maker could be a picture")

    # A preview that an entry merely points to is not among the values, so it is left behind.
    rebuilt = bytearray(note[: layout.start].ljust(len(note), b"\0"))
    ifd.write_directory(rebuilt, root, order, new_origin)
    if had_preview:
        return bytes(rebuilt), True
    if rebuilt.count(0) - note.count(0) > _SLACK:
        raise ValueError("bytes that no entry accounts for could be a picture")
    if new_origin == old_origin:
        return note, False
    return bytes(rebuilt), False

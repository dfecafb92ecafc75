"""Photoshop's image resources, which hold IPTC's captions and rights, less their previews."""

import struct
from typing import NamedTuple

PREFIX = b"Photoshop 3.0\0"
IPTC = 0x404
_SIGNATURE = b"8BIM"
_NOT_CARRIED = {
    0x409: "Photoshop's thumbnail",
    0x40C: "Photoshop's thumbnail",
    0x422: "Photoshop's copy of the EXIF",
    0x423: "Photoshop's copy of the EXIF",
    0x424: "Photoshop's copy of the XMP",
}
_IPTC_MARK = 0x1C
_IPTC_PICTURES = {(2, 125), (2, 200), (2, 201), (2, 202), (8, 10)}  # record and dataset


class Resource(NamedTuple):
    """One block of metadata, under the number that Photoshop gives its kind."""

    number: int
    content: bytes
    name: bytes = b""


def _iptc_without_preview(iptc: bytes) -> tuple[bytes, list[str]]:
    kept, dropped, at = [], [], 0
    while at + 5 <= len(iptc) and iptc[at] == _IPTC_MARK:
        _, record, dataset, length = struct.unpack_from(">BBBH", iptc, at)
        start = at + 5
        if length & 0x8000:  # then it gives the length of the length
            start += length & 0x7FFF
            length = int.from_bytes(iptc[at + 5 : start])
        if (record, dataset) in _IPTC_PICTURES:
            dropped.append("IPTC's preview")
        else:
            kept.append(iptc[at : start + length])
        at = start + length
    if any(iptc[at:]):
        return b"".join(kept), [*dropped, "IPTC that cannot be read"]
    return b"".join(kept) + iptc[at:], dropped


def read_resources(block: bytes) -> tuple[list[Resource], list[str]]:
    """The resources that can be carried, and the names of what cannot. Bare IPTC is one."""
    block = block.removeprefix(PREFIX)
    if block.startswith(bytes([_IPTC_MARK])):
        block = to_bytes([Resource(IPTC, block)])
    resources, dropped, at = [], [], 0
    while block.startswith(_SIGNATURE, at) and at + 12 <= len(block):
        number, name_length = struct.unpack_from(">HB", block, at + 4)
        name = block[at + 7 : at + 7 + name_length]
        start = at + 6 + (name_length + 2) // 2 * 2 + 4
        length = int.from_bytes(block[start - 4 : start])
        content = block[start : start + length]
        at = start + length + length % 2
        if number == IPTC:
            content, lost = _iptc_without_preview(content)
            dropped += lost
        if number in _NOT_CARRIED:
            dropped.append(_NOT_CARRIED[number])
        else:
            resources.append(Resource(number, content, name))
    if any(block[at:]):
        dropped.append("Photoshop resources that cannot be read")
    return resources, dropped


def _even(content: bytes) -> bytes:
    return content + bytes(len(content) % 2)


def to_bytes(resources: list[Resource]) -> bytes:
    """The resources as one block, without the prefix that a JPEG gives it."""
    parts = []
    for number, content, name in resources:
        parts += [_SIGNATURE, number.to_bytes(2), _even(bytes([len(name)]) + name)]
        parts += [len(content).to_bytes(4), _even(content)]
    return b"".join(parts)

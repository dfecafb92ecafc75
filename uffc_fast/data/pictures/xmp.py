"""XMP, less the properties that hold a picture or describe one that is not carried."""

import hashlib
import re
from collections.abc import Iterator
from xml.dom import expatbuilder
from xml.dom.minidom import Attr, Document, Element
from xml.parsers.expat import ExpatError

Property = Element | Attr

# For each usual prefix, the start of its namespace and its name for the user.
_PICTURE_SPACES = {
    "xmpGImg": ("http://ns.adobe.com/xap/1.0/g/img/", "XMP's thumbnail"),
    "GImage": ("http://ns.google.com/photos/1.0/image/", "XMP's copy of the picture"),
    "LImage": ("http://ns.leiainc.com/photos/1.0/image/", "XMP's copy of the picture"),
    "GDepth": ("http://ns.google.com/photos/1.0/depthmap/", "the depth map"),
    "Device": ("http://ns.google.com/photos/dd/1.0/", "the depth map"),
    "Container": ("http://ns.google.com/photos/1.0/container/", "XMP's list of attachments"),
    "hdrgm": ("http://ns.adobe.com/hdr-gain-map/", "the gain map"),
}
_PICTURE_NAMES = re.compile(
    r"Thumbnails?|PageInfo|(Thumbnail|Preview)(Image|Data)|RawThermalImage"
    r"|MotionPhoto.*|MicroVideo.*|[hH]dr(p_|Plus)[mM]akernote"
)
_LINK = "HasExtendedXMP"  # names the rest of a packet that is too long for one JPEG segment
_ROOTS = ("xmpmeta", "xapmeta", "RDF")
_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:\s*=\s*["']|>))[2-8]""")


def _parse(packet: bytes) -> Document:
    """Without namespaces, since some programs do not declare theirs."""
    document = expatbuilder.parseString(packet.strip(b"\0 \r\n\t"), namespaces=False)
    root = document.documentElement
    if document.doctype or root is None or _local_name(root) not in _ROOTS:
        raise ValueError("not XMP")
    return document


def _local_name(node: Property) -> str:
    return node.nodeName.rpartition(":")[2]


def _children(node: Document | Element) -> list[Element]:
    return [child for child in node.childNodes if isinstance(child, Element)]


def _attributes(element: Element) -> list[Attr]:
    return [node for node in element.attributes.values() if isinstance(node, Attr)]


def _properties(element: Element) -> list[Property]:
    named = [a for a in _attributes(element) if not a.name.startswith(("xmlns", "rdf:"))]
    return [*named, *_children(element)]


def _descriptions(node: Document | Element) -> Iterator[Element]:
    for child in _children(node):
        if _local_name(child) == "Description":
            yield child
        else:
            yield from _descriptions(child)


def _declarations(element: Element) -> dict[str, str]:
    return {a.name: a.value for a in _attributes(element) if a.name.startswith("xmlns:")}


def _remove(owner: Element, node: Property) -> None:
    if isinstance(node, Attr):
        owner.removeAttribute(node.name)
    else:
        owner.removeChild(node)


def _picture_in(node: Property, declared: dict[str, str]) -> str | None:
    prefix = node.nodeName.partition(":")[0]
    if isinstance(node, Element):
        declared = declared | _declarations(node)
    for usual, (space, name) in _PICTURE_SPACES.items():
        if prefix == usual or declared.get(f"xmlns:{prefix}", "").startswith(space):
            return name
    return f"XMP's {node.nodeName}" if _PICTURE_NAMES.fullmatch(_local_name(node)) else None


def _remove_pictures(element: Element, declared: dict[str, str]) -> list[str]:
    declared = declared | _declarations(element)
    dropped = []
    for node in _properties(element):
        if name := _picture_in(node, declared):
            _remove(element, node)
            dropped.append(name)
        elif _local_name(node) == _LINK:
            _remove(element, node)
        elif isinstance(node, Element):
            dropped += _remove_pictures(node, declared)
    return dropped


def _serialised(document: Document) -> bytes:
    return "".join(node.toxml() for node in document.childNodes).encode()


def _merge(document: Document, extension: Document) -> None:
    holder = next(_descriptions(document)).parentNode
    assert isinstance(holder, Element)
    for description in list(_descriptions(extension)):
        outer = description.parentNode
        while isinstance(outer, Element):
            for name, space in (_declarations(outer) | _declarations(description)).items():
                description.setAttribute(name, space)
            outer = outer.parentNode
        holder.appendChild(document.importNode(description, True))


def without_pictures(packet: bytes, extension: bytes = b"") -> tuple[bytes, list[str]]:
    """One packet with all that can be carried, and the names of what cannot.

    `extension` is a JPEG's extended XMP. A packet with nothing to remove is returned as it is.
    """
    if not packet:
        return b"", []
    dropped = []
    try:
        document = _parse(packet)
        if extension:
            try:
                _merge(document, _parse(extension))
            except (ExpatError, ValueError, StopIteration):
                dropped.append("extended XMP that cannot be read")
        dropped += _remove_pictures(_children(document)[0], {})
        changed = dropped or _LINK.encode() in packet
        return (_serialised(document) if changed else packet), dropped
    except (ExpatError, ValueError, LookupError, RecursionError):
        return b"", ["XMP that cannot be read"]


def upright(packet: bytes) -> bytes:
    """The packet for a picture that is now stored the right way up."""
    return _ORIENTATION.sub(rb"\g<1>1", packet)


def _size(node: Property) -> int:
    return len((node.toxml() if isinstance(node, Element) else node.name + node.value).encode())


def digest(extension: bytes) -> bytes:
    """The name by which a JPEG's packet refers to its extension."""
    return hashlib.md5(extension, usedforsecurity=False).hexdigest().upper().encode()


def split(packet: bytes, limit: int) -> tuple[bytes, bytes]:
    """A packet of at most `limit` bytes, and an extension with the largest properties.

    Raises `ValueError` if it is still too long without them.
    """
    if len(packet) <= limit:
        return packet, b""
    main, rest = _parse(packet), _parse(packet)
    pairs = [
        [(owner, node) for owner in _descriptions(document) for node in _properties(owner)]
        for document in (main, rest)
    ]
    excess = len(_serialised(main)) - limit + 200  # with room for the link
    if excess <= 0:
        return _serialised(main), b""
    for in_main, in_rest in sorted(zip(*pairs, strict=True), key=lambda p: -_size(p[0][1])):
        _remove(*(in_main if excess > 0 else in_rest))
        excess -= _size(in_main[1])
    if excess > 0:
        raise ValueError("the packet is too long")
    extension = _children(rest)[0].toxml().encode()
    first = next(_descriptions(main))
    first.setAttribute("xmlns:xmpNote", "http://ns.adobe.com/xmp/note/")
    first.setAttribute(f"xmpNote:{_LINK}", digest(extension).decode())
    return _serialised(main), extension

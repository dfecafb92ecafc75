"""Metadata is carried byte for byte, previews are not, and what is left behind is named."""

import itertools
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, IptcImagePlugin, PngImagePlugin

import uffc_fast as uf
from support import picture, small_model
from uffc_fast.data.pictures.reading import read_photo
from uffc_fast.data.pictures.writing import write_photo

IMAGE = Image.fromarray(picture(56, 48))
RIGHTS = "© Café 写真".encode()
SECRET = b"what was removed" * 3
IPTC = b"\x1c\x02\x74" + len(RIGHTS).to_bytes(2) + RIGHTS


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(*names):
    """Read each file and write the next; return the bytes of the last."""
    for source, target in itertools.pairwise(names):
        photo = read_photo(Path(source))
        write_photo(photo, np.zeros(photo.seen.shape[:2], bool), Path(target))
    return Path(names[-1]).read_bytes()


def directory(at, entries, following=0):
    """A little-endian directory for offset `at`, of (tag, type, count, bytes), then its values."""
    table, values = struct.pack("<H", len(entries)), b""
    for tag, kind, count, content in entries:
        inline = content
        if len(content) > 4:
            inline = struct.pack("<I", at + 6 + 12 * len(entries) + len(values))
            values += content
        table += struct.pack("<HHI4s", tag, kind, count, inline)
    return table + struct.pack("<I", following) + values


def text(tag, content):
    return tag, 2, len(content) + 1, content + b"\0"


def long(tag, number):
    return tag, 4, 1, struct.pack("<I", number)


def exif(*entries):
    return b"Exif\0\0II*\0\x08\0\0\0" + directory(8, entries)


NOTE_AT = 118


def with_note(make, note):
    first = exif(text(271, make), long(34665, 100)).ljust(106, b"\0")
    return first + directory(100, [(37500, 7, len(note), note)])


def xmp(properties):
    return (
        b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="r"><rdf:Description xmlns:dc="d" '
        + properties
        + b"<dc:rights>%s</dc:rights></rdf:Description></rdf:RDF></x:xmpmeta>" % RIGHTS
    )


def resource(number, content):
    header = b"8BIM" + struct.pack(">HHI", number, 0, len(content))
    return header + content + bytes(len(content) % 2)


def app13(block):
    return b"\xff\xed" + (len(block) + 16).to_bytes(2) + b"Photoshop 3.0\0" + block


@pytest.mark.parametrize("target", ["jpg", "png", "tif", "webp", "avif", "heic"])
def test_exif_and_xmp_go_there_and_back(target, caplog):
    if target == "heic":
        pytest.importorskip("pillow_heif")
    block = exif((274, 3, 1, b"\1\0"), text(33432, RIGHTS))
    IMAGE.save("in.jpg", exif=block, xmp=xmp(b">"))
    assert convert("in.jpg", f"out.{target}").count(RIGHTS) == 2
    convert(f"out.{target}", "back.jpg")
    back = Image.open("back.jpg")
    assert back.getexif()[33432].encode("latin-1") == RIGHTS and back.info["xmp"] == xmp(b">")
    assert target in ("tif", "avif") or back.info["exif"] == block
    assert "Not carried" not in caplog.text


@pytest.mark.parametrize("between", ["jpg", "png", "tif"])
def test_a_maker_note_still_points_at_its_values(between):
    note = directory(NOTE_AT, [text(6, b"IMG:S40 JPEG"), (7, 7, 6, b"\xff\xd8\xff\xdb\0\0")])
    IMAGE.save("in.jpg", exif=with_note(b"Canon", note))
    convert("in.jpg", f"between.{between}", "out.jpg")
    out = Image.open("out.jpg")
    (offset,) = struct.unpack_from("<I", out.getexif().get_ifd(34665)[37500], 10)
    assert out.info["exif"][6 + offset :].startswith(b"IMG:S40 JPEG\0\xff\xd8\xff\xdb")


def _olympus():
    settings = directory(60, [long(0x101, 140), long(0x102, len(SECRET)), text(0x500, b"setting")])
    first = b"OLYMPUS\0II\3\0" + directory(12, [(0x2020, 13, 1, struct.pack("<I", 60))])
    return (first.ljust(60, b"\0") + settings).ljust(140, b"\0") + SECRET


@pytest.mark.parametrize(
    "note",
    [
        b"SONY DSC \0\0\0"
        + directory(NOTE_AT + 12, [text(0x10, b"setting"), (0x2001, 7, len(SECRET), SECRET)]),
        b"Nikon\0\2\x10\0\0II*\0\x08\0\0\0"
        + directory(8, [text(4, b"setting"), long(0x11, 46)])
        + directory(46, [long(0x201, 76), long(0x202, len(SECRET))])
        + SECRET,
        _olympus(),
    ],
    ids=["Sony", "Nikon", "Olympus"],
)
def test_a_maker_note_loses_only_its_preview(note, caplog):
    IMAGE.save("in.jpg", exif=with_note(b"Maker", note))
    content = convert("in.jpg", "out.jpg")
    assert b"setting" in content and SECRET not in content
    assert "the maker note's preview" in caplog.text


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"exif": with_note(b"Maker", SECRET)}, "maker note of unknown layout"),
        (
            {
                "exif": b"Exif\0\0II*\0\x08\0\0\0"
                + directory(8, [text(271, b"abc")], following=26)
                + directory(26, [long(273, 56), long(279, len(SECRET))])
                + SECRET
            },
            "EXIF thumbnail",
        ),
        ({"xmp": xmp(b"><xmp:Thumbnails>%s</xmp:Thumbnails>" % SECRET)}, "Thumbnails"),
        (
            {"xmp": xmp(b'xmlns:g="http://ns.google.com/photos/1.0/image/" g:Data="%s">' % SECRET)},
            "copy of the picture",
        ),
        ({"extra": app13(resource(0x40C, SECRET))}, "Photoshop's thumbnail"),
        ({"extra": app13(resource(0x404, b"\x1c\x02\xca\0\x30" + SECRET))}, "IPTC's preview"),
        ({"extra": b"\xff\xe2\0\x37FPXR\0" + SECRET}, "APP2 FPXR"),
    ],
)
def test_previews_are_dropped_by_their_tag_and_named(options, named, caplog):
    IMAGE.save("in.jpg", **options)
    assert SECRET in Path("in.jpg").read_bytes()
    content = convert("in.jpg", "out.jpg")
    assert SECRET not in content and named in caplog.text
    assert "xmp" not in options or RIGHTS in content
    result = uf.inpaint(small_model(), Image.open("in.jpg"), np.eye(48, 56))
    assert SECRET.decode() not in repr(result.info)


@pytest.mark.parametrize("between", ["jpg", "png", "tif"])
def test_iptc_goes_there_and_back(between):
    IMAGE.save("in.jpg", extra=app13(resource(0x404, IPTC)))
    convert("in.jpg", f"between.{between}", "out.jpg")
    assert IptcImagePlugin.getiptcinfo(Image.open("out.jpg")) == {(2, 116): RIGHTS}


def test_png_text_is_kept_or_named(caplog):
    info = PngImagePlugin.PngInfo()
    info.add_text("Copyright", RIGHTS.decode())
    info.add_text("parameters", "a prompt", zip=True)
    info.add(b"prVw", SECRET)
    IMAGE.save("in.png", pnginfo=info)
    assert SECRET not in convert("in.png", "out.png") and "chunk prVw" in caplog.text
    assert Image.open("out.png").text == {"Copyright": RIGHTS.decode(), "parameters": "a prompt"}
    assert b"Copyright: " + RIGHTS in convert("in.png", "out.jpg")
    convert("in.png", "out.webp")
    assert "the text 'Copyright'" in caplog.text


def test_large_xmp_goes_through_a_jpeg():
    history = b"<dc:history>%s</dc:history>" % (b"step " * 40_000)
    IMAGE.save("in.webp", xmp=xmp(b">" + history))
    convert("in.webp", "between.jpg", "out.webp")
    assert RIGHTS in Image.open("between.jpg").info["xmp"]
    assert history in Image.open("out.webp").info["xmp"]


def test_a_tag_too_long_for_a_jpeg_is_named(caplog):
    IMAGE.save("in.tif", description="x" * 70_000, artist="An Artist")
    assert b"An Artist" in convert("in.tif", "out.jpg") and "ImageDescription" in caplog.text


def test_a_resolution_is_carried_and_never_made_up():
    IMAGE.save("none.tif")
    IMAGE.save("some.tif", dpi=(300, 150))
    convert("none.tif", "out.png")
    assert "dpi" not in Image.open("out.png").info
    convert("none.tif", "out.tif")
    assert 282 not in Image.open("out.tif").tag_v2
    convert("some.tif", "a.png", "b.jpg", "c.tif")
    assert Image.open("b.jpg").info["dpi"] == Image.open("c.tif").info["dpi"] == (300, 150)


@pytest.mark.parametrize("target", ["jpg", "png", "tif", "webp", "avif"])
@pytest.mark.parametrize("across", [text(282, b"72"), (282, 5, 1, b"\xff\xff\xff\xff\1\0\0\0")])
def test_mistyped_tags_do_no_harm(target, across):
    block = exif(
        text(274, b"6"), across, (283, *across[1:]), (296, 3, 1, b"\2\0"), text(315, b"Me")
    )
    IMAGE.save("in.jpg", exif=block)
    convert("in.jpg", f"out.{target}")
    out = Image.open(f"out.{target}")
    assert out.getexif()[315] == "Me" and out.size == IMAGE.size


def test_a_bigtiff_keeps_its_tags():
    tifffile.imwrite("in.tif", np.array(IMAGE), bigtiff=True, byteorder=">", software="Editor")
    convert("in.tif", "out.png")
    assert Image.open("out.png").getexif()[305] == "Editor"

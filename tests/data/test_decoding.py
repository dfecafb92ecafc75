"""A photo whose pixels are all there is read, for training as for inpainting."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

import uffc_fast as uf
from support import picture
from uffc_fast.data.pictures import pillow
from uffc_fast.data.pictures.reading import read_photo

PIXELS = picture(56, 48)


def encoded(kind, **options):
    buffer = io.BytesIO()
    Image.fromarray(PIXELS).save(buffer, kind, **options)
    return buffer.getvalue()


def for_training(path):
    with pillow.opened(path) as image:
        return pillow.upright(np.asarray(pillow.to_rgb(image)), pillow.orientation(image))


def assert_read_as(path, expected):
    assert np.array_equal(read_photo(path).seen, expected)
    assert np.array_equal(for_training(path), expected)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(tmp_path, options):
    whole, path = encoded("JPEG", **options), tmp_path / "a.jpg"
    path.write_bytes(whole[:-2])
    assert_read_as(path, Image.open(io.BytesIO(whole)))
    for length in (len(whole) - 9, whole.rindex(b"\xff\xda"), whole.rfind(b"\xff\xd1"), 900):
        if length > 0:
            path.write_bytes(whole[:length])
            with pytest.raises(uf.InputError, match="truncated"):
                for_training(path)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("block", [b"nonsense", b"II*\0\xff\xff\0\0", b"MM\0*\0\0\0\x08\0\x09ab"])
def test_exif_that_cannot_be_read(tmp_path, kind, block):
    (tmp_path / "a").write_bytes(encoded(kind, exif=b"Exif\0\0" + block))
    assert_read_as(tmp_path / "a", Image.open(io.BytesIO(encoded(kind))))
    assert read_photo(tmp_path / "a").metadata.dropped == ["EXIF that cannot be read"]


def test_png_text_that_is_large_or_damaged(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", " " * 3_000_000, zip=True)
    info.add_text("Title", "whole")
    (tmp_path / "a.png").write_bytes(encoded("PNG", pnginfo=info).replace(b"whole", b"wh0le"))
    assert_read_as(tmp_path / "a.png", PIXELS)


@pytest.mark.parametrize("preview_first", [False, True])
def test_a_tiff_with_a_preview_page(tmp_path, preview_first):
    pages = [(PIXELS, 0), (PIXELS[::4, ::4], 1)]
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for pixels, kind in reversed(pages) if preview_first else pages:
            writer.write(pixels, subfiletype=kind)
    assert_read_as(tmp_path / "a.tif", PIXELS)


@pytest.mark.parametrize("white", [1, 255, 65535])
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[:, :, 0]])
def test_a_float_tiff_is_trained_on_as_it_looks(tmp_path, white, pixels):
    floats = (pixels / 255 * white).astype(np.float32)
    tifffile.imwrite(tmp_path / "a.tif", floats, photometric=2 if pixels.ndim == 3 else 1)
    assert (for_training(tmp_path / "a.tif") == np.atleast_3d(pixels)).all()


@pytest.mark.parametrize("scale", [1 / 40, 4, np.nan])
def test_a_float_tiff_with_no_clear_white_is_refused(tmp_path, scale):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS * np.float32(scale), photometric="rgb")
    with pytest.raises(uf.InputError, match="white is unclear"):
        for_training(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("tag", "value", "cause"),
    [("ImageWidth", 0, "has no pixels"), ("BitsPerSample", (1, 1, 1, 1), "under 8 bits")],
)
def test_a_tiff_with_an_impossible_layout_is_refused(tmp_path, tag, value, cause):
    tifffile.imwrite(tmp_path / "a.tif", np.dstack([PIXELS, PIXELS[:, :, 0]]), photometric="rgb")
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        file.pages[0].tags[tag].overwrite(value)
    with pytest.raises(uf.InputError, match=cause):
        read_photo(tmp_path / "a.tif")

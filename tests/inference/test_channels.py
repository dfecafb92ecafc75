"""What was removed is gone from every channel, and a JPEG changes only where the hole is."""

from pathlib import Path

import imagecodecs
import jpeglib
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import uffc_fast as uf
from support import picture, small_model
from uffc_fast.data.pictures.reading import read_photo
from uffc_fast.data.pictures.writing import write_photo

PIXELS = picture(56, 48)
HOLE = np.zeros((48, 56), bool)
HOLE[5:20, 10:30] = True


def cut_out(hidden=0):
    """Opaque from column 20 on, which is through the hole."""
    pixels = np.dstack([PIXELS, np.full(HOLE.shape, 255, np.uint8)])
    pixels[:, :20] = hidden, hidden, hidden, 0
    return pixels


@pytest.mark.parametrize("form", ["RGBA", "LA", "P", "key"])
def test_a_mark_on_a_transparent_ground_is_gone(form):
    pixels = np.zeros((48, 56, 4), np.uint8)
    pixels[30:] = pixels[8:15, 12:25] = 200, 30, 30, 255
    image = Image.fromarray(pixels)
    if form == "key":
        image = image.convert("RGB")
        image.info["transparency"] = (0, 0, 0)
    else:
        image = image.quantize() if form == "P" else image.convert(form)
    result = np.array(uf.inpaint(small_model(), image, HOLE).convert("RGBA"))
    assert not result[:30].any() and result[30:, :, 3].all()


def test_an_erased_hole_is_filled_as_an_opaque_one_is(inpaint):
    erased = np.dstack([PIXELS, ~HOLE * np.uint8(255)])
    model = small_model()
    result = uf.inpaint(model, erased, HOLE)
    assert (result[:, :, 3] == 255).all()
    assert np.array_equal(result[:, :, :3], uf.inpaint(model, PIXELS, HOLE))
    Image.fromarray(erased).save("erased.png")
    assert inpaint("erased.png", "--out", "out.jpg", mask="erased.png") == 0
    Image.fromarray(cut_out()).save("cut.png")
    assert "would lose the photo's alpha" in inpaint("cut.png", "--out", "out.jpg")


@pytest.mark.parametrize("way", ["model", "patches", "learning"])
def test_the_fill_depends_on_nothing_hidden_or_in_the_hole(way):
    model = small_model() if way == "model" else None
    options = {"steps": 1} if way == "learning" else {}
    other = cut_out(hidden=255)
    other[HOLE] = 77
    first, second = (uf.inpaint(model, pixels, HOLE, **options) for pixels in (cut_out(), other))
    assert np.array_equal(first[HOLE], second[HOLE])
    assert np.array_equal(second[~HOLE], other[~HOLE])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_spare_channel_is_kept_and_is_not_alpha(inpaint, dtype, caplog):
    selection = np.zeros(HOLE.shape, np.uint8)
    selection[8:15, 12:25] = selection[40:] = 200
    pixels = np.dstack([PIXELS, selection]).astype(dtype)
    tifffile.imwrite("in.tif", pixels, photometric="rgb", extrasamples=[0])
    assert inpaint("in.tif") == 0 and "spare channels" in caplog.text
    assert imagecodecs.imread("in_inpainted.png").shape == PIXELS.shape
    assert inpaint("in.tif", "--out", "out.tif") == 0
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages[0].extrasamples == (0,)
        result = file.asarray()
    assert np.array_equal(result[~HOLE], pixels[~HOLE]) and not result[HOLE, 3].any()


def save_jpeg(kind):
    image = Image.fromarray(picture(75, 61))
    if kind == "YCCK":  # Pillow writes none, so relabel its CMYK
        image.convert("CMYK").save("in.jpg", quality=90)
        content = bytearray(Path("in.jpg").read_bytes())
        content[content.index(b"Adobe") + 11] = 2
        Path("in.jpg").write_bytes(content)
    elif kind in ("L", "CMYK"):
        image.convert(kind).save("in.jpg", quality=90)
    else:
        exif = Image.Exif()
        exif[274] = 6
        options = {
            "4:2:0": {"subsampling": 2},
            "4:2:2": {"subsampling": 1},
            "progressive": {"progressive": True},
            "RGB": {"keep_rgb": True},
            "turned": {"exif": exif},
        }
        image.save("in.jpg", quality=90, **options[kind])


@pytest.mark.parametrize(
    "kind", ["4:2:0", "4:2:2", "progressive", "RGB", "turned", "L", "CMYK", "YCCK"]
)
def test_a_jpeg_takes_the_fill_and_keeps_every_other_block(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    save_jpeg(kind)
    photo = read_photo(Path("in.jpg"))
    before, hole = photo.seen.copy(), np.zeros(photo.seen.shape[:2], bool)
    hole[35:, 34:] = True
    colour = [180, 70, 40, 120][: before.shape[2]]
    photo.seen[hole] = colour
    write_photo(photo, hole, Path("out.jpg"))

    after = np.atleast_3d(ImageOps.exif_transpose(Image.open("out.jpg")))
    assert np.abs(after[50:, 50:] - np.array(colour)).max() <= 3
    assert np.array_equal(after[:26], before[:26])
    assert np.array_equal(after[:, :26], before[:, :26])
    old, new = (jpeglib.read_dct(name).Y for name in ("in.jpg", "out.jpg"))
    stored = np.rot90(hole) if kind == "turned" else hole
    touched = np.pad(stored, ((0, 3), (0, 5))).reshape(8, 8, 10, 8).any((1, 3))
    assert np.array_equal((old != new).any((2, 3)), touched)

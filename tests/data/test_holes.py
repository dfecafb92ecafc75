"""A mask means what was drawn."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

import uffc_fast as uf
from support import picture
from uffc_fast.data.pictures.holes import hole_of_array, hole_of_image, read_hole
from uffc_fast.data.pictures.photo import Photo


def _shape():
    canvas = Image.new("L", (90, 70))
    ImageDraw.Draw(canvas).ellipse((20, 10, 70, 50), 255)
    return np.array(canvas)


def _saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return Image.open(buffer)


def _stack(*planes):
    return Image.fromarray(np.dstack([np.broadcast_to(np.uint8(p), M.shape) for p in planes]))


def _turned():
    exif = Image.Exif()
    exif[274] = 6
    return _saved(Image.fromarray(np.rot90(M)), "PNG", exif=exif)


M = _shape()
PHOTO = picture(90, 70)
FORMS = {
    "0 and 255": Image.fromarray(M),
    "0 and 1": Image.fromarray(M // 255),
    "1 and 255": Image.fromarray(np.maximum(M, 1)),
    "1-bit": Image.fromarray(M > 0),
    "16-bit": Image.fromarray(M.astype(np.uint16) * 257),
    "RGB": _stack(M, M, M),
    "red": _stack(M, 0, 0),
    "palette": _stack(M // 2, 0, 0).quantize(),
    "opaque RGBA": _stack(M, M, M, 255),
    "black in alpha": _stack(0, 0, 0, M),
    "white in alpha": _stack(255, M),
    "half-opaque brush": _stack(M, 0, 0, M // 2),
    "colour key": _saved(Image.fromarray(M), "PNG", transparency=0),
    "red on white": _stack(255, 255 - M, 255 - M),
    "grey on white": Image.fromarray(255 - M // 2),
    "black on green": _stack(0, 200 - M // 255 * 200, 0),
    "white on blue": _stack(M, M, 255),
    "black on dark blue": _stack(0, 0, 30 - M // 255 * 30),
    "erased from black": _stack(0, 0, 0, 255 - M),
    "floats to 255": Image.fromarray(M.astype(np.float32)),
    "rotated by EXIF": _turned(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("photo", [None, Photo.of(PHOTO), Photo.of(0 * PHOTO)])
def test_every_form_gives_the_same_hole(form, photo):
    assert np.array_equal(hole_of_image(FORMS[form], photo), M > 0)


@pytest.mark.parametrize(
    "soft",
    [
        _saved(Image.fromarray(M), "JPEG", quality=40),
        Image.fromarray(np.array(_saved(Image.fromarray(M), "JPEG", quality=75))),
        _saved(FORMS["red on white"], "JPEG", quality=85),
        Image.fromarray((M * 0.9 + PHOTO[:, :, 0] % 9).astype(np.uint8)),
        Image.fromarray(M).filter(ImageFilter.GaussianBlur(1.5)),
    ],
)
def test_soft_edges_do_not_grow_the_hole(soft):
    assert np.count_nonzero(hole_of_image(soft) != (M > 0)) < 0.01 * np.count_nonzero(M)


def _painted(pixels, colour):
    return np.where(M[:, :, None] > 0, np.uint8(colour), pixels)


def test_unclear_masks_are_refused():
    two_shapes = np.dstack([M, M, M, np.roll(M, 20)])
    for mask in (PHOTO, picture(90, 70, seed=1), two_shapes):
        with pytest.raises(uf.InputError, match="white on black"):
            hole_of_array(mask, Photo.of(PHOTO))
    with pytest.raises(uf.InputError, match="unclear"):
        hole_of_array(_painted(PHOTO, (255, 0, 0)))


@pytest.mark.parametrize(("value", "is_full"), [(0, False), (1, False), (255, True), (1.0, True)])
def test_a_mask_of_one_value(value, is_full):
    mask = np.full((5, 6), value, np.uint8 if isinstance(value, int) else float)
    assert (hole_of_array(mask) == is_full).all()


@pytest.mark.parametrize("level", [1, 29, 100])
@pytest.mark.parametrize("place", [np.s_[55:, :30], np.s_[60, 5:80], np.s_[30, 71:]])
def test_a_dim_patch_or_line_beside_a_bright_one_is_in_the_hole(level, place):
    mask = M.copy()
    mask[place] = level
    assert np.array_equal(hole_of_array(mask), mask > 0)
    assert np.array_equal(hole_of_array(255 - mask, invert=True), mask > 0)


def test_a_label_inside_a_bright_outline_is_in_the_hole():
    mask = np.where(ndimage.binary_erosion(M, iterations=2), 1, M)
    assert np.array_equal(hole_of_array(mask), M > 0)


def test_a_feathered_thin_stroke_is_in_the_hole():
    mask = M.copy()
    mask[63:65] = 255
    hole = hole_of_image(Image.fromarray(mask).filter(ImageFilter.GaussianBlur(2)))
    assert hole[63:65].all() and not hole[53:59].any()


def test_black_on_white_is_a_large_hole_unless_inverted():
    assert np.array_equal(hole_of_array(255 - M), M == 0)
    assert np.array_equal(hole_of_array(255 - M, invert=True), M > 0)


def test_red_and_white_that_could_each_be_the_ground_are_refused():
    mask = np.full((70, 90, 3), 255, np.uint8)
    mask[:, :64, 1:] = 0
    with pytest.raises(uf.InputError, match="unclear"):
        hole_of_array(mask)


def _brush():
    """A long stroke with smooth edges, along which a lossy format leaves faint stains."""
    canvas = Image.new("L", (640, 480))
    ImageDraw.Draw(canvas).line([(30, 40), (600, 200), (90, 440)], 255, 12)
    return np.array(canvas.reduce(2))


def _assert_is_the_stroke(hole, stroke):
    assert hole[stroke == 255].all()
    assert not (hole & ~ndimage.maximum_filter(stroke > 0, 9)).any()


@pytest.mark.parametrize("suffix", ["jpg", "webp", "avif"])
def test_the_stains_of_a_lossy_format_are_not_paint(tmp_path, suffix):
    stroke, path = _brush(), tmp_path / f"mask.{suffix}"
    Image.fromarray(np.dstack([np.full_like(stroke, 255), 255 - stroke, 255 - stroke])).save(path)
    _assert_is_the_stroke(read_hole(path), stroke)
    _assert_is_the_stroke(hole_of_array(np.array(Image.open(path))), stroke)


def test_a_lossless_webp_keeps_its_dimmest_stroke(tmp_path):
    mask = M.copy()
    mask[60, 5:80] = 1
    Image.fromarray(mask).save(tmp_path / "mask.webp", lossless=True)
    assert np.array_equal(read_hole(tmp_path / "mask.webp"), mask > 0)


def test_noise_all_over_a_copy_is_not_paint():
    """Its faint differences are all joined to the stroke, so none is an island."""
    noise = np.ones((70, 90, 1), np.uint8)
    noise[::2], noise[:, 45] = 3, 3
    pixels = PHOTO.clip(0, 250)
    copy = _painted(pixels + noise, (255, 0, 0))
    _assert_is_the_stroke(hole_of_array(copy, Photo.of(pixels)), M)


def test_a_large_coloured_hole_on_black():
    mask = np.zeros((70, 90, 3), np.uint8)
    mask[8:, 8:-8, 0] = 255
    assert np.array_equal(hole_of_array(mask), mask[:, :, 0] > 0)


@pytest.mark.parametrize("colour", [(0, 160, 0), (128, 128, 128), (255, 0, 0)])
@pytest.mark.parametrize("rows", [12, 30])
def test_black_and_a_colour_that_could_each_be_the_ground_are_refused(colour, rows):
    mask = np.full((70, 90, 3), colour, np.uint8)
    mask[:rows] = 0
    with pytest.raises(uf.InputError, match="unclear"):
        hole_of_array(mask)
    assert np.array_equal(hole_of_array(mask, invert=True), ~mask.any(2))


def test_a_sheet_with_much_erased_could_be_paint_on_a_layer():
    alpha = np.full_like(M, 255)
    alpha[45:] = 0
    with pytest.raises(uf.InputError, match="unclear"):
        hole_of_image(_stack(255, alpha))


@pytest.mark.parametrize("kind", ["JPEG", "WEBP"])
@pytest.mark.parametrize(
    ("ground", "paint"), [("grey", "green"), ("green", "red"), ("black", "blue"), ("blue", "black")]
)
def test_a_thin_coloured_line_in_a_lossy_format_has_no_gaps(kind, ground, paint):
    canvas = Image.new("RGB", (160, 120), ground)
    ImageDraw.Draw(canvas).line([(10, 110), (100, 8), (150, 70), (30, 64)], paint)
    line = (np.array(canvas) != canvas.getpixel((0, 0))).any(2)
    _assert_is_the_stroke(hole_of_image(_saved(canvas, kind, quality=90)), line * 255)


@pytest.mark.parametrize("level", [1, 255, 65535])
def test_16_bit_colour_files(tmp_path, level):
    pixels = np.dstack([(M > 0) * np.uint16(level)] * 3)
    imagecodecs.imwrite(tmp_path / "a.png", pixels)
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    for name in ("a.png", "a.tif"):
        assert np.array_equal(read_hole(tmp_path / name), M > 0)


def _night():
    night = np.full_like(PHOTO, (9, 9, 14))
    night[2:9, 2:9] = 240, 240, 220
    return night


@pytest.mark.parametrize("pixels", [PHOTO, _night(), 255 - _night()])
@pytest.mark.parametrize("colour", [(255, 0, 0), (60, 200, 90)])
def test_a_painted_copy_is_read_by_where_it_differs(pixels, colour):
    copy, photo = _painted(pixels, colour), Photo.of(pixels)
    assert np.array_equal(hole_of_array(copy, photo), M > 0)
    hole = hole_of_image(_saved(Image.fromarray(copy), "JPEG", quality=90), photo)
    assert hole[M > 0].mean() > 0.99 and not (hole & ~ndimage.maximum_filter(M > 0, 5)).any()


def test_paint_covers_a_thing_of_its_own_colour():
    pixels = PHOTO.copy()
    pixels[25:35, 40:50] = 0
    assert np.array_equal(hole_of_array(_painted(pixels, 0), Photo.of(pixels)), M > 0)


@pytest.mark.parametrize("pixels", [PHOTO, _night()])
def test_the_erased_part_of_a_copy(pixels):
    erased = np.dstack([_painted(pixels, 0), 255 - M])
    assert np.array_equal(hole_of_array(erased, Photo.of(pixels)), M > 0)
    assert np.array_equal(hole_of_array(erased, Photo.of(erased)), M > 0)


@pytest.mark.parametrize("colour", [(255, 255, 255), (128, 128, 128), (255, 0, 0)])
def test_the_erased_part_of_a_plain_sheet(colour):
    erased = ndimage.binary_erosion(M, iterations=5)
    sheet = _stack(*colour, 255 * ~erased)
    assert np.array_equal(hole_of_image(sheet, Photo.of(PHOTO)), erased)


def _page():
    """Black strokes on white paper, clear of the shape."""
    page = np.full_like(PHOTO, 255)
    page[56:68, 5:85:4] = 0
    return page


def test_a_page_painted_in_the_colour_of_its_ink():
    assert np.array_equal(hole_of_array(_painted(_page(), 0), Photo.of(_page())), M > 0)
    with pytest.raises(uf.InputError, match="unclear"):
        hole_of_array(_painted(255 - _page(), 255), Photo.of(255 - _page()))


def test_writing_painted_out_in_the_colour_of_the_paper():
    copy = _page()
    copy[:, 70:] = 255
    hole = hole_of_array(copy, Photo.of(_page()))
    assert hole[56:68, 73:85:4].all() and not hole[:, :70].any()


def test_a_mask_may_pick_out_the_writing_on_a_page():
    ink = _page()[:, :, 0] == 0
    assert np.array_equal(hole_of_array(_page(), Photo.of(_page()), invert=True), ink)
    assert np.array_equal(hole_of_array(ink, Photo.of(255 - _page())), ink)
    ink[:, 30:] = False
    assert np.array_equal(hole_of_array(ink, Photo.of(255 - _page())), ink)


def test_paint_that_runs_into_its_own_colour_in_a_lossy_copy_is_refused():
    snowy = PHOTO // 2
    snowy[:, 55:] = 248
    with pytest.raises(uf.InputError, match="unclear"):
        hole_of_image(_saved(Image.fromarray(_painted(snowy, 255)), "WEBP"), Photo.of(snowy))


def test_colours_that_a_palette_lost_are_not_paint():
    pixels = PHOTO[:, :, :1].repeat(3, 2) // 2
    copy = _painted(pixels, (255, 0, 0))
    gif = _saved(Image.fromarray(copy), "GIF")
    assert np.array_equal(hole_of_image(gif, Photo.of(pixels)), M > 0)
    pixels[58:68, 5:15, 1] += 120  # a leaf, for which the palette had no green
    with pytest.raises(uf.InputError, match="unclear"):
        hole_of_image(gif, Photo.of(pixels))


def test_what_the_photo_never_had_was_not_erased():
    pixels = np.dstack([PHOTO, np.full_like(M, 255)])
    pixels[:, :10, 3] = 0
    assert np.array_equal(hole_of_array(_painted(pixels, 0), Photo.of(pixels)), M > 0)


def test_a_mask_of_the_same_shape_is_resized(caplog):
    large = M.repeat(3, 0).repeat(3, 1)
    assert np.array_equal(hole_of_array(M, Photo.of(large)), large > 0)
    assert "from 90x70 to the photo's 270x210" in caplog.text
    large[200] = 255
    expected = M > 0
    expected[66] = True
    assert np.array_equal(hole_of_array(large, Photo.of(PHOTO)), expected)
    assert np.array_equal(hole_of_array(255 - large, Photo.of(PHOTO), invert=True), expected)
    with pytest.raises(uf.InputError, match="is 80x70, but the photo is 90x70"):
        hole_of_array(M[:, :80], Photo.of(PHOTO))

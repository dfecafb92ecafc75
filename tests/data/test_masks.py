import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

import uffc_fast as uf
from support import picture
from uffc_fast.data.masks import KINDS, random_mask
from uffc_fast.data.pictures.holes import hole_of_array, hole_of_image


def shares(kind, height, width, count=150):
    rng = np.random.default_rng(0)
    return np.array([random_mask(kind, rng, height, width).mean() for _ in range(count)])


@pytest.mark.parametrize("size", [(32, 32), (64, 200)])
@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        *[(f"{n}-{n + 10}", n / 100, (n + 10) / 100) for n in (10, 20, 30, 40)],
        *[
            ("mixed", 0.1, 0.5),
            ("under-50", 0.24, 0.5),
            ("over-50", 0.5, 0.9999),
            ("uffc", 0.24, 0.9999),
        ],
        *[("centre", 0.38, 0.42), ("expansion", 0.47, 0.77), ("lama", 0.0001, 0.9999)],
    ],
)
def test_share_hidden(kind, low, high, size):
    found = shares(kind, *size, 40)
    assert low <= found.min() and found.max() <= high


@pytest.mark.parametrize("kind", ["lama", "uffc"])
def test_the_share_does_not_fall_with_resolution(kind):
    assert shares(kind, 512, 512).mean() == pytest.approx(shares(kind, 64, 64).mean(), abs=0.04)


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_mask_has_the_size_asked(kind):
    mask = random_mask(kind, np.random.default_rng(0), 1300, 1901)
    assert mask.shape == (1300, 1901) and mask.dtype == bool and mask.any()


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
    "rotated by EXIF": _turned(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_hole(form):
    assert np.array_equal(hole_of_image(FORMS[form]), M > 0)


@pytest.mark.parametrize(
    "soft",
    [
        _saved(Image.fromarray(M), "JPEG", quality=40),
        Image.fromarray(M).filter(ImageFilter.GaussianBlur(1.5)),
    ],
)
def test_soft_edges_do_not_grow_the_hole(soft):
    assert np.count_nonzero(hole_of_image(soft) != (M > 0)) < 0.01 * np.count_nonzero(M)


def test_unclear_masks_are_refused():
    labels = M.copy()
    labels[55:, :30] = 100
    for mask in (labels, picture(90, 70), np.dstack([M, M, M, np.roll(M, 20)])):
        with pytest.raises(uf.InputError, match="white on black"):
            hole_of_array(mask)

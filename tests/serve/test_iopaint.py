"""IOPaint's call, as its clients make it."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

import uffc_fast as uf
from serving import encoded, hole, text
from support import picture

PHOTO = picture(56, 48)
HOLE = hole(PHOTO.shape, 10, 5, 30, 20)


@pytest.mark.parametrize(
    "prefix", ["", "data:image/png;base64,", "data:application/octet-stream;base64,"]
)
def test_base64_and_data_urls_with_fields_that_are_ignored(serve, inpainter, prefix):
    others = {"hd_strategy": "Crop", "sd_seed": -1, "paint_by_example_example_image": None}
    answer = serve().inpaint(prefix + text(PHOTO), prefix + text(HOLE), **others)
    assert answer.headers["Content-Type"] == "image/png" and int(answer.headers["X-Seed"]) >= 0
    assert np.array_equal(answer.pixels, uf.inpaint(inpainter, PHOTO, HOLE))


def test_the_hole_is_what_is_over_half_grey(serve):
    client = serve()
    its_own_brush = HOLE[:, :, None] * np.uint8([255, 204, 0, 187])
    for mask in (its_own_brush, np.where(HOLE, 128, 127).astype(np.uint8)):
        assert np.array_equal((client.inpaint(PHOTO, mask).pixels != PHOTO).any(2), HOLE)
    assert np.array_equal(client.inpaint(PHOTO, HOLE & False).pixels, PHOTO)
    nearly_all = hole(PHOTO.shape, 0, 0, 56, 44)
    assert np.array_equal((client.inpaint(PHOTO, nearly_all).pixels != PHOTO).any(2), nearly_all)


def test_the_answer_is_in_the_pictures_own_format(serve):
    client = serve()
    for sent, expected in {"JPEG": "JPEG", "WEBP": "WEBP", "TIFF": "TIFF", "BMP": "PNG"}.items():
        answer = client.inpaint(encoded(PHOTO, sent), HOLE)
        assert answer.image.format == expected
        assert answer.headers["Content-Type"] == f"image/{expected.lower()}"


def test_a_rotated_picture_comes_back_upright_as_from_iopaint(serve):
    exif = Image.Exif()
    exif[274] = 6
    content = encoded(PHOTO, "JPEG", exif=exif)
    before = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    answer = serve().inpaint(content, HOLE.T)
    assert answer.image.getexif()[274] == 1
    assert np.array_equal((answer.pixels != before).any(2), HOLE.T)


def test_errors_have_its_statuses_and_keys(serve):
    client = serve()
    answers = {
        "but the image is 56x48": (400, client.inpaint(PHOTO, HOLE[:24, :28])),
        "the image is not a picture": (400, client.inpaint(b"text", HOLE)),
        "the mask is not in base64": (400, client.inpaint(PHOTO, "é")),
        "needs `mask`": (422, client.post("/api/v1/inpaint", {"image": text(PHOTO)})),
        "needs `image`": (422, client.post("/api/v1/inpaint", [])),
        "not JSON": (422, client.post("/api/v1/inpaint", b"{")),
    }
    for words, (status, answer) in answers.items():
        assert answer.status == status and words in answer.json["errors"]
        assert answer.json.keys() == {"error", "detail", "body", "errors"}

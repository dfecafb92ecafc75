"""A photo on the server: fills, history, previews, and a download that has lost nothing."""

import io
from urllib.parse import unquote

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps
from scipy import ndimage

import uffc_fast as uf
from serving import encoded, hole, rectangle
from support import picture, uffc
from uffc_fast.serve import paint

PHOTO = picture(96, 64)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">kept</x:xmpmeta>'
BOXES = [(2 + 3 * i, 4 + i, 8 + 3 * i, 12 + i) for i in range(10)]


def edited_ten_times(client, content, shape):
    photo = client.open(content)
    for box in BOXES:
        assert client.post(f"{photo}/fill", rectangle(*box)).status == 200
    return photo, np.any([hole(shape, *box) for box in BOXES], axis=0)


def test_ten_edits_of_a_16_bit_tiff_keep_the_rest_of_it(serve):
    pixels = PHOTO * np.uint16(256) + picture(96, 64, seed=1)
    tags = [(33432, "s", 0, "rights", True), (700, "B", len(XMP), XMP, True)]
    file, client = io.BytesIO(), serve()
    tifffile.imwrite(file, pixels, iccprofile=SRGB, extratags=tags, resolution=(300, 300))
    photo, filled = edited_ten_times(client, file.getvalue(), pixels.shape)
    assert client.get(photo).json["formats"] == ["tif", "png"]
    assert client.get(f"{photo}/result.jpg").status == 400

    with tifffile.TiffFile(io.BytesIO(client.get(f"{photo}/result.tif").content)) as result:
        after, kept = result.asarray(), result.pages[0].tags
        assert [kept[tag].value for tag in (34675, 33432, 700)] == [SRGB, "rights", XMP]
        assert result.pages[0].resolution == (300, 300)
    assert after.dtype == np.uint16
    assert np.array_equal((after != pixels).any(2), filled)
    assert np.array_equal(client.post(f"{photo}/mask", []).pixels, filled)


def test_ten_edits_of_a_rotated_jpeg_keep_the_rest_of_it(serve):
    exif = Image.Exif()
    exif.update({274: 6, 271: "a phone"})
    content, client = encoded(PHOTO, "JPEG", exif=exif, icc_profile=SRGB, xmp=XMP), serve()
    before = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    photo, filled = edited_ten_times(client, content, before.shape)
    blocks = filled.reshape(6, 16, 4, 16).any((1, 3)).repeat(16, 0).repeat(16, 1)
    may_change = {"png": filled, "jpg": ndimage.maximum_filter(blocks, 3)}
    for kind, turn in (("png", 1), ("jpg", 6)):
        result = client.get(f"{photo}/result.{kind}").image
        assert dict(result.getexif()) == {274: turn, 271: "a phone"}
        assert (result.info["icc_profile"], result.info["xmp"]) == (SRGB, XMP)
        changed = (np.asarray(ImageOps.exif_transpose(result)) != before).any(2)
        assert changed[filled].all() and not changed[~may_change[kind]].any()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "jpg"), ("CMYK", "tif"), ("LA", "png"), ("P", "png"), ("1", "png"), ("RGBA", "webp")],
)
def test_a_download_is_the_file_that_the_command_writes(serve, model, tmp_path, mode, kind):
    source, mask, out = (tmp_path / name for name in (f"in.{kind}", "mask.png", f"out.{kind}"))
    Image.fromarray(np.dstack([PHOTO, PHOTO[:, :, 0]])).convert(mode).save(source)
    client = serve()
    photo = client.open(source.read_bytes())
    assert client.post(f"{photo}/fill", rectangle(*BOXES[5])).status == 200
    assert client.get(f"{photo}/tiles/current/0/0/0").image.size == (96, 64)
    mask.write_bytes(client.post(f"{photo}/mask", []).content)
    uf.save(model, tmp_path / "model.safetensors")
    assert (
        uffc("inpaint", source, mask, "--model", tmp_path / "model.safetensors", "--out", out) == 0
    )
    assert client.get(f"{photo}/result.{kind}").content == out.read_bytes()


def test_undo_and_redo_restore_every_channel_and_the_mask(serve):
    file, client = io.BytesIO(), serve()
    channels = np.dstack([PHOTO, picture(96, 64, seed=1)[:, :, :2]])
    tifffile.imwrite(file, channels, photometric="rgb", extrasamples=[2, 0], planarconfig="contig")
    photo = client.open(file.getvalue())

    def now():
        return client.get(f"{photo}/result.tif").content, client.post(f"{photo}/mask", []).content

    states = [now()]
    for box in BOXES[:2]:
        assert client.post(f"{photo}/fill", rectangle(*box)).json["changed"] == list(box)
        states.append(now())
    assert len(set(states)) == 3
    for step, expected in (("undo", 1), ("undo", 0), ("redo", 1), ("redo", 2), ("undo", 1)):
        assert client.post(f"{photo}/{step}").json["isEdited"] == bool(expected)
        assert now() == states[expected]
    client.post(f"{photo}/fill", rectangle(*BOXES[5]))
    assert client.post(f"{photo}/redo").status == 409


def test_a_fill_shows_only_once_it_is_whole_and_a_failed_one_never(serve, held):
    client = serve(held)
    photo = client.open(encoded(PHOTO))
    held.error = MemoryError()
    answer = client.post(f"{photo}/fill", rectangle(*BOXES[0]))
    assert held.fills == 1 and "out of memory" in answer.json["detail"]
    assert np.array_equal(client.get(f"{photo}/result.png").pixels, PHOTO)

    held.error = None
    waiting = client.send("POST", f"{photo}/fill", rectangle(*BOXES[0]))
    held.has_begun.wait(60)
    assert np.array_equal(client.get(f"{photo}/tiles/current/0/0/0").pixels, PHOTO)
    waiting.close()


def test_tiles_show_the_photo_at_every_level_and_follow_a_fill(serve):
    image = Image.fromarray(PHOTO).resize((4203, 601), Image.Resampling.BILINEAR)
    pixels = np.asarray(image.convert("RGBA"))  # with alpha, every level is lossless
    client = serve()
    photo = client.open(encoded(pixels, "TIFF"))
    assert client.post(f"{photo}/fill", rectangle(1990, 470, 2120, 560)).json["levels"] == 5
    layers = {"original": pixels, "current": client.get(f"{photo}/result.tif").pixels}
    for layer, whole in layers.items():
        for level in range(5):
            first = min(2**level, 4)  # coarser levels are made from this one
            expected = np.asarray(Image.fromarray(whole).reduce(first).reduce(2**level // first))
            rows, columns = (range(-(-side // 512)) for side in expected.shape[:2])
            at = f"{photo}/tiles/{layer}/{level}"
            grid = [
                [client.get(f"{at}/{column}/{row}").pixels for column in columns] for row in rows
            ]
            assert np.array_equal(np.vstack([np.hstack(row) for row in grid]), expected)
    assert np.abs(layers["current"].astype(int) - pixels).max() > 80
    opaque = client.get(f"{client.open(encoded(image, 'TIFF'))}/tiles/current/1/0/0")
    assert opaque.image.format == "JPEG"
    assert np.abs(opaque.pixels - np.asarray(image.reduce(2), int)[:, :512]).mean() < 2
    for missing in ("current/5/0/0", "current/0/9/0", f"current/{10**30}/0/0", "other/0/0/0"):
        assert client.get(f"{photo}/tiles/{missing}").status == 404


def test_a_preview_follows_the_profile_unless_it_is_damaged(serve):
    swapped = SRGB.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    client = serve()
    for profile, expected in ((swapped, PHOTO[:, :, ::-1]), (b"damaged", PHOTO)):
        photo = client.open(encoded(PHOTO, icc_profile=profile))
        shown = client.get(f"{photo}/tiles/current/0/0/0").pixels
        assert np.abs(shown.astype(int) - expected).max() <= 1


def test_a_download_names_what_it_lacks(serve):
    client = serve()
    photo = client.open(encoded(PHOTO, "JPEG", comment="hello"), "a.jpg")
    assert not client.get(f"{photo}/result.jpg").headers["X-Remarks"]
    remarks = unquote(client.get(f"{photo}/result.tif").headers["X-Remarks"])
    assert remarks == "Not carried into a_inpainted.tif: the text 'Comment'."


@pytest.mark.parametrize("size", [1, 2, 3, 8, 31])
def test_a_stroke_covers_what_the_brush_passed_over(size):
    points = [[20.3, 20.6], [70.2, 33.4], [60.5, -10]]
    drawn = paint.hole_of(
        paint.read_shapes([{"tool": "brush", "size": size, "points": points}]), 64, 96
    )
    path = np.concatenate([np.linspace(*points[i : i + 2], 200) for i in (0, 1)])
    y, x = np.mgrid[:64, :96] + 0.5
    distance = np.hypot(x[..., None] - path[:, 0], y[..., None] - path[:, 1]).min(2)
    assert drawn[distance < size / 2 - 1].all() and not drawn[distance > size / 2 + 1.5].any()
    assert ndimage.label(drawn, np.ones((3, 3)))[1] == 1


def test_a_reload_gets_its_photo_back_and_a_second_tab_a_copy(serve):
    client = serve()
    first = client.open(encoded(PHOTO))
    for box in BOXES[:2]:
        client.post(f"{first}/fill", rectangle(*box))

    def shown(photo):
        files = [client.get(f"{photo}/{part}") for part in ("result.png", "tiles/current/0/0/0")]
        return [file.pixels.tobytes() for file in (*files, client.post(f"{photo}/mask", []))]

    twice = shown(first)
    client.post(f"{first}/undo")
    once = shown(first)
    client.post(f"{first}/leave")
    reloaded, second = (f"/api/photos/{client.post(f'{first}/resume').json['key']}" for _ in "12")
    assert reloaded == first != second
    client.post(f"{second}/redo")
    assert (shown(first), shown(second)) == (once, twice)
    for _ in range(2):
        client.post(f"{second}/undo")
    assert shown(second)[:2] == [PHOTO.tobytes()] * 2
    client.post(f"{first}/redo")
    assert shown(first) == twice
    assert client.post("/api/photos/unknown/resume").status == 404


def test_bad_paint_and_bad_files_are_refused_and_lose_nothing(serve):
    client = serve()
    photo = client.open(encoded(PHOTO))
    dot = {"tool": "brush", "size": 5, "points": [[9, 9]]}
    changes = [{"tool": "pen"}, {"tool": []}, {"size": 0}, {"size": 1e9}, {"size": "5"}]
    changes += [{"points": p} for p in ([], [[1]], [1, 2], [[1, float("nan")]], [[1e300, 1]])]
    changes += [{"points": [[1, 1]] * (paint.MAX_POINTS + 1)}, {"points": [[-50, -50]]}]
    changes += [{"points": [[9, 9], [10**6, 9]] * 11}]
    bodies = [[dot | change] for change in changes]
    bodies += [{}, [], [None], [dot, dot | {"tool": "eraser"}], rectangle(0, 0, 96, 64)]
    assert {client.post(f"{photo}/fill", body).status for body in bodies} == {400}
    assert {client.post(f"{photo}/fill", body).status for body in (b"\xff", b"[" * 10**5)} == {422}
    assert client.get(photo).json["revision"] == 0

    for content in (b"", b"text", encoded(PHOTO)[:999], b"II*\0" + bytes(9)):
        answer = client.post("/api/photos?name=mine.png", content)
        assert answer.status == 400 and "mine.png" in answer.json["detail"]

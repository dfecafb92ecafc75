"""Photo files and folders through the command line."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from support import photo_folder, picture
from uffc_fast.data.pictures.reading import read_photo

ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
PIXELS = picture(56, 48)
DEEP = PIXELS.astype(np.uint16) * 256 + picture(56, 48, 1)
HOLE = np.zeros((48, 56), bool)
HOLE[5:20, 10:30] = True


def exif_block(turn=1):
    exif = Image.Exif()
    exif[271], exif[274] = "Maker", turn
    exif[ExifTags.IFD.Exif] = {36867: "2020:01:02 03:04:05", 37500: b"note\xff\xd8\xff\xdbPREVIEW"}
    exif[ExifTags.IFD.GPSInfo] = {1: "N"}
    return exif


def assert_only_the_hole_changed(before, after):
    assert before.dtype == after.dtype and np.array_equal(before[~HOLE], after[~HOLE])
    assert not np.array_equal(before[HOLE], after[HOLE])


@pytest.mark.parametrize(
    ("mode", "source", "target"),
    [
        *[(mode, "png", "png") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")],
        *[(mode, "tif", "tif") for mode in ("1", "L", "RGBA", "CMYK")],
        *[
            ("RGB", "jpg", "png"),
            ("CMYK", "jpg", "tif"),
            ("RGBA", "webp", "webp"),
            ("RGB", "avif", "png"),
        ],
    ],
)
def test_pixels_mode_profile_and_exif_survive(inpaint, mode, source, target):
    image = Image.fromarray(PIXELS).convert(mode)
    if "A" in mode:
        image.putalpha(Image.fromarray(PIXELS[:, :, 0] // 64 * 64))
    image.save(f"in.{source}", icc_profile=ICC, exif=exif_block().tobytes())
    assert inpaint(f"in.{source}", "--out", f"out.{target}") == 0
    before, after = Image.open(f"in.{source}"), Image.open(f"out.{target}")
    assert (after.mode, after.info["icc_profile"], after.getexif()[271]) == (mode, ICC, "Maker")
    assert after.getexif().get_ifd(ExifTags.IFD.Exif) == {36867: "2020:01:02 03:04:05"}
    assert after.getexif().get_ifd(ExifTags.IFD.GPSInfo) == {1: "N"}
    assert after.getpalette() == before.getpalette()
    assert_only_the_hole_changed(np.array(before), np.array(after))


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(("source", "target"), [("png", "tif"), ("tif", "png")])
def test_16_bits_survive(inpaint, channels, source, target):
    pixels = np.dstack([DEEP, DEEP])[:, :, :channels].squeeze().copy()
    if source == "tif":
        tifffile.imwrite("in.tif", pixels, byteorder=">", compression="lzw")
    else:
        imagecodecs.imwrite("in.png", pixels)
    assert inpaint(f"in.{source}", "--out", f"out.{target}") == 0
    assert_only_the_hole_changed(
        pixels, (tifffile if target == "tif" else imagecodecs).imread(f"out.{target}")
    )
    assert "would lose the photo's 16-bit" in inpaint(f"in.{source}", "--out", "out.jpg")


def test_deep_avif_and_heic_are_not_cut_to_8_bits(tmp_path):
    heif = pytest.importorskip("pillow_heif")
    (tmp_path / "a.avif").write_bytes(
        imagecodecs.avif_encode(DEEP >> 6, level=100, bitspersample=10)
    )
    heif.from_bytes("RGB;16", (56, 48), DEEP.tobytes()).save(
        tmp_path / "a.heic", quality=-1, chroma=444
    )
    for name in ("a.avif", "a.heic"):
        pixels = read_photo(tmp_path / name).pixels
        assert pixels.dtype == np.uint16 and np.abs(pixels - DEEP.astype(int)).mean() < 64


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("source", ["jpg", "tif", "avif"])
def test_the_mask_matches_the_photo_as_it_is_seen(inpaint, turn, source):
    stored = Image.fromarray(PIXELS.swapaxes(0, 1) if turn > 4 else PIXELS)
    stored.save(f"in.{source}", exif=exif_block(turn).tobytes())
    assert inpaint(f"in.{source}") == 0
    before, after = (
        np.array(ImageOps.exif_transpose(Image.open(n)))
        for n in (f"in.{source}", "in_inpainted.png")
    )
    assert_only_the_hole_changed(before, after)


def test_ten_passes_leave_the_rest_identical(inpaint):
    info = PngImagePlugin.PngInfo()
    info.add(b"gAMA", (100000).to_bytes(4))
    Image.fromarray(PIXELS).save("0.png", pnginfo=info, dpi=(300, 300), exif=exif_block())
    for i in range(10):
        assert inpaint(f"{i}.png", "--out", f"{i + 1}.png") == 0
    last = Image.open("10.png")
    assert_only_the_hole_changed(PIXELS, np.array(last))
    assert (last.info["gamma"], round(last.info["dpi"][0])) == (1, 300)


def test_a_jpeg_keeps_its_quality_and_loses_its_other_pictures(inpaint, tmp_path):
    image, buffer = Image.fromarray(PIXELS.swapaxes(0, 1)), io.BytesIO()
    options = {"quality": 97, "subsampling": 1, "exif": exif_block(6), "xmp": b"<x>DEPTH</x>"}
    image.save(buffer, "MPO", save_all=True, append_images=[image], **options)
    (tmp_path / "in.jpg").write_bytes(buffer.getvalue() + b"ftypVIDEO")
    assert inpaint("in.jpg", "--out", "out.jpg") == 0
    before, after, content = (
        Image.open("in.jpg"),
        Image.open("out.jpg"),
        (tmp_path / "out.jpg").read_bytes(),
    )
    assert (after.quantization, after.layer, after.size) == (
        before.quantization,
        before.layer,
        before.size,
    )
    assert after.getexif()[274] == 6 and content.count(b"\xff\xd8\xff") == 1
    assert not [word for word in (b"PREVIEW", b"DEPTH", b"VIDEO") if word in content]


def test_refusals(inpaint, tmp_path):
    image = Image.fromarray(PIXELS)
    image.save("in.png")
    image.save("moving.webp", save_all=True, append_images=[image.rotate(9)])
    tifffile.imwrite("float.tif", PIXELS[:, :, 0].astype(np.float32))
    (tmp_path / "cut.png").write_bytes((tmp_path / "in.png").read_bytes()[:999])
    (tmp_path / "link.png").symlink_to("in.png")
    Image.new("1", (13000, 13000)).save("huge.png")
    for cause, args in {
        "2 frames": ["moving.webp"],
        "8 or 16-bit": ["float.tif"],
        "truncated": ["cut.png"],
        "not a picture": ["model.safetensors"],
        "limit is 160 megapixels": ["huge.png"],
        "no such file": ["absent.png"],
        "never overwritten": ["in.png", "--out", "link.png"],
        "one of the inputs": ["in.png", "--out", "mask.png"],
        "must end in": ["in.png", "--out", "out.txt"],
        "not a writable folder": ["in.png", "--out", "in.png/out.png"],
        "precision must be": ["in.png", "--precision", "half"],
    }.items():
        assert cause in inpaint(*args)
    assert not list(tmp_path.glob("*inpainted*")) and np.array_equal(Image.open("in.png"), PIXELS)


def test_a_folder_in_lamas_layout(inpaint, tmp_path, caplog):
    folder = photo_folder(tmp_path / "in", 4)
    Image.fromarray(PIXELS).save(folder / "photo0.jpg")
    (folder / "photo2.png").write_text("[bold]broken")
    for name in ("photo0_mask001", "photo1_mask001", "photo1_mask002", "photo2_mask"):
        Image.fromarray(HOLE).save(folder / f"{name}.png")
    assert "2 of 6 photos failed" in inpaint("in", "--out", "out", mask="in")
    written = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert written == [
        "photo0.jpg.png",
        "photo0.png.png",
        "photo1_mask001.png",
        "photo1_mask002.png",
    ]
    assert_only_the_hole_changed(PIXELS, np.array(Image.open("out/photo0.png.png")))
    assert "photo2.png is not a picture" in caplog.text and "no mask is named photo3" in caplog.text


def test_a_nested_folder_with_one_mask_or_a_folder_of_them(inpaint, tmp_path):
    photo_folder(tmp_path / "in" / "sub", 2)
    assert inpaint("in", "--out", "in/out", "--format", "webp") == 0
    assert sorted(p.name for p in (tmp_path / "in" / "out").rglob("*.*")) == [
        "photo0.webp",
        "photo1.webp",
    ]
    (tmp_path / "masks" / "sub").mkdir(parents=True)
    for name in ("PHOTO0.bmp", "photo1.png.png"):
        Image.fromarray(HOLE).save(f"masks/sub/{name}")
    assert inpaint("in", "--out", "in/out", mask="masks") == 0
    assert "holds the inputs" in inpaint("in", "--out", "in")

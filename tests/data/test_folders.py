import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps, JpegImagePlugin

import uffc_fast as uf
from support import picture
from uffc_fast.data.batches import dynamic_size
from uffc_fast.data.crops import Augmentation, centre_crop, random_crop
from uffc_fast.data.folder import Files, find_images, shuffled


def test_finding_pictures(tmp_path):
    for name in [
        "b.JPG",
        "a/é 1.Png",
        "a/.x.png",
        ".cache/y.png",
        "__MACOSX/b.jpg",
        "n.txt",
        "run/p.jpg",
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    names = find_images(tmp_path, skip=tmp_path / "run")
    assert names == ["b.JPG", "a/é 1.Png"]
    files = pickle.loads(pickle.dumps(Files(tmp_path, names)))
    assert [files[i] for i in range(len(files))] == [tmp_path / name for name in names]


def test_an_empty_folder_says_what_was_looked_for(tmp_path):
    with pytest.raises(uf.InputError, match=r"looked for \.jpg .*\.png"):
        find_images(tmp_path)


@pytest.mark.parametrize("count", [1, 2, 20, 257])
def test_each_pass_has_every_photo_once(count):
    first, second = ([shuffled(e * count + i, count, 0) for i in range(count)] for e in (0, 1))
    assert sorted(first) == sorted(second) == list(range(count))
    assert count < 20 or sorted(first) != first != second


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_crops_are_the_right_way_up(tmp_path, turn, suffix):
    image, path = Image.fromarray(picture(48, 32)), tmp_path / f"a.{suffix}"
    image.getexif()[274] = turn
    image.save(path, exif=image.getexif())
    upright = np.array(ImageOps.exif_transpose(image))
    assert np.array_equal(centre_crop(path, None), upright)
    assert np.array_equal(centre_crop(path, 32), upright[8:40] if turn > 4 else upright[:, 8:40])


@pytest.mark.parametrize(
    ("image", "grey"),
    [
        (Image.fromarray(np.full((9, 70), 100 * 257, np.uint16)), 100),
        (Image.new("L", (1, 1), 100), 100),
        (Image.new("RGBA", (50, 40), (9, 9, 9, 0)), 255),
        (Image.new("CMYK", (50, 40), (155, 155, 155, 0)), 100),
    ],
)
def test_any_mode_and_size_gives_a_crop(tmp_path, image, grey):
    image.save(tmp_path / "a.tif")
    crop = random_crop(tmp_path / "a.tif", 32, np.random.default_rng(0), Augmentation(colour=0))
    assert crop.shape == (32, 32, 3) and (crop == grey).all()


def test_a_reduced_crop_does_not_decode_a_jpeg_in_full(tmp_path, monkeypatch):
    image = Image.fromarray(picture(40, 30)).resize((2001, 1501), Image.Resampling.BICUBIC)
    image.save(tmp_path / "a.jpg", quality=95)
    sizes, load = [], JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "load", lambda s: sizes.append(s.size) or load(s)
    )
    crop = centre_crop(tmp_path / "a.jpg", 128)
    assert max(sizes) == (251, 188)
    assert np.abs(crop - np.array(ImageOps.fit(image, (128, 128)), float)).mean() < 2


def test_dynamic_resolution_goes_down_and_back():
    sizes = [dynamic_size(step, 512, 256, 32) for step in range(33)]
    assert sizes == [*range(512, 256, -16), *range(256, 513, 16)]

"""What a run trains and validates on, and what it refuses before any work."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import uffc_fast as uf
from support import TOY, as_flags, photo_folder, picture, uffc
from uffc_fast.data import batches, split
from uffc_fast.data import photos as listing
from uffc_fast.data.crops import centre_crop
from uffc_fast.data.pictures.sheets import write_sheet
from uffc_fast.training.config import resolve
from uffc_fast.training.feed import Feed


def feed(folder, out="run", **settings):
    given = resolve.requested("tiny", None, {"size": 32, "batch": 8} | settings)
    return Feed(folder, Path(out), resolve.from_scratch(given))


def used(*args, **settings):
    """The bytes of the training photos, and of the validation photos."""
    made = feed(*args, **settings)
    return [{f[i].read_bytes() for i in range(len(f))} for f in (made.photos, made.held_out)]


def put(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def left(columns):
    """A mask of 32 columns whose first ones are the hole."""
    return np.tile(np.arange(32) < columns, (32, 1)).astype(np.uint8) * 255


def test_only_photos_are_photos(photos):
    kept = [*listing.find_photos(photos), "gas_mask.jpg", "masks/venice.jpg", "evaluation.png"]
    for name in kept[6:]:
        put(photos / name, picture(40, 40))
    for name in ("photo0_mask001.png", "000001_mask001.png", "mask.png", "masks/photo1.png"):
        put(photos / name, left(8))
    for name in ("photo1_mask.jpg", "photo2_inpainted.png"):  # a painted copy, and a result
        put(photos / name, picture(56, 48))
    rows = [[picture(32, 32)] * 3] * 2
    write_sheet(photos / "scores.jpg", ["input", "model", "photo"], rows)
    write_sheet(photos / "a/previews/00000200.jpg", ["input", "result", "photo"], rows, 128)
    Image.new("RGB", Image.open(photos / "scores.jpg").size, "white").save(photos / "white.png")
    assert sorted(listing.find_photos(photos)) == sorted([*kept, "white.png"])


def test_what_is_left_out_is_named(photos, caplog):
    photo_folder(photos / "trip", 1)
    left_out = ["photo0_mask.png", ".secret.png", "trip_inpainted/photo0.png"]
    for name in left_out:
        put(photos / name, left(8))
    (photos / "raw.cr2").touch()
    (photos / ".DS_Store").touch()
    write_sheet(photos / "sheet.jpg", ["input", "a", "photo"], [[picture(32, 32)] * 3])
    assert len(listing.find_photos(photos)) == 7
    named = {message.rpartition(": ")[2] for message in caplog.messages}
    assert named == {*left_out, "raw.cr2", "sheet.jpg"}


def test_a_large_folder_opens_only_a_sample(tmp_path, monkeypatch):
    names = [f"{i}{end}" for i in range(3000) for end in (".png", "_mask001.png", "x_mask.jpg")]
    opened = []
    monkeypatch.setattr(listing, "find_and_report", lambda *_: [*names, "evaluation.jpg"])
    monkeypatch.setattr(listing, "_holds_mask", lambda path: bool(opened.append(path)))
    write_sheet(tmp_path / "evaluation.jpg", ["input", "a", "photo"], [[picture(32, 32)] * 3])
    assert listing.find_photos(tmp_path) == [name for name in names if "mask001" not in name]
    assert len(opened) < 100
    with pytest.raises(uf.InputError, match="contact sheet"):  # under any other name
        centre_crop(tmp_path / "evaluation.jpg", 32)


def test_photos_in_the_runs_folder_are_trained_on(photos):
    photo_folder(photos / "2024", 3, (40, 40))
    assert sum(map(len, used(photos, photos / "2024"))) == 9


@pytest.mark.parametrize(
    ("val", "counts"),
    [
        ("all/train", (9, 1)),
        ("all", (10, 3)),
        ("all/train/some", (6, 4)),
        ("copy", (9, 1)),
        ("link", (9, 1)),
        ("two", (8, 2)),
    ],
)
def test_no_validation_photo_is_trained_on(tmp_path, val, counts):
    train = photo_folder(tmp_path / "all" / "train")
    photo_folder(train / "some", 4, (40, 40))
    photo_folder(tmp_path / "all" / "others", 3, (44, 44))
    shutil.copytree(train, tmp_path / "copy")
    (tmp_path / "link").symlink_to(train)
    (tmp_path / "two").mkdir()
    shutil.copy(train / "photo0.png", tmp_path / "two" / "renamed.png")
    (tmp_path / "two" / "linked.png").symlink_to(train / "photo1.png")
    training, held = used(train, val=tmp_path / val)
    assert not training & held and (len(training), len(held)) == counts


def test_a_large_folder_still_loses_copies_of_the_same_name(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(split, "_MOST_MEASURED", 3)
    training, held = used(photos, val=photo_folder(tmp_path / "val", 2))
    assert not training & held and len(training) == 4


def test_a_held_out_photo_has_no_copy_in_training(photos):
    shutil.copytree(photos, photos / "backup")
    training, held = used(photos)
    assert not training & held and len(training) == 5


def test_lamas_layout_serves_as_photos_and_as_masks(photos):
    for i in range(6):
        put(photos / f"photo{i}_mask001.png", left(8))
    made = feed(photos, mask_folder=photos)
    assert len(made.photos) == 5 and len(made.batches.masks.files) == 6
    assert made.batches[0][0].mask.float().mean() == 0.25


@pytest.mark.parametrize(
    ("mask", "settings", "outcome"),
    [
        (left(0), {}, "is empty"),
        (left(28), {}, "hides 88%.*invert_masks=true"),
        (left(28), {"invert_masks": True}, 4 / 32),
        (left(28), {"large_holes": True}, 28 / 32),
        (left(4), {"invert_masks": True}, "unset invert_masks"),
    ],
)
def test_a_folder_of_masks_must_make_sense(photos, tmp_path, mask, settings, outcome):
    put(tmp_path / "masks" / "0.png", mask)
    settings = settings | {"mask_folder": tmp_path / "masks"}
    if isinstance(outcome, str):
        with pytest.raises(uf.InputError, match=outcome):
            feed(photos, **settings)
    else:
        assert feed(photos, **settings).batches[0][0].mask.float().mean() == outcome


def test_a_stray_empty_mask_is_never_used(photos, tmp_path):
    for i, columns in enumerate([8, 0, 8]):
        put(tmp_path / "masks" / f"{i}.png", left(columns))
    batch, faults = feed(photos, mask_folder=tmp_path / "masks").batches[0]
    assert batch.mask.float().mean() == 0.25 and [Path(p).name for p in faults] == ["1.png"]


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_a_float_tiff_keeps_its_grey(tmp_path, white):
    put(tmp_path / "floats" / "a.tif", np.full((40, 40), 0.4 * white, np.float32))
    batch = feed(tmp_path / "floats", **{"augment.colour": 0}).batches[0][0]
    assert (batch.image == 102).all()


def test_enlarging_is_said(photos, caplog):
    feed(photos, size=48)
    assert "enlarged" not in caplog.text
    feed(photos, size=56)
    assert "5 of 5 photos are smaller than 56 px" in caplog.text


def test_a_batch_that_cannot_fit_is_never_built(photos, tmp_path, monkeypatch):
    real = batches.random_crop

    def small_only(path, size, *rest):
        assert size <= 256
        return real(path, size, *rest)

    monkeypatch.setattr(batches, "random_crop", small_only)
    with pytest.raises(uf.InputError, match="512 px x 2 needs at least"):
        uf.train(photos, tmp_path / "run", "tiny", **TOY | {"size": 512, "memory": 0.5})


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("train", {"mask_folder": ".", "masks": "lama"}),
        ("train", {"invert_masks": True}),
        ("train", {"size_cycle": 8}),
        ("train", {"warmup": 3, "max_warmup": 9}),
        ("train", {"preset": "tiny", "discriminator_lr": 0.1}),
        ("plan", {"preset": "tiny", "loss.r1": 5}),
        ("plan", {"preset": "tiny", "loss.feature_distance": "l1"}),
        ("train", {"preset": "lama", "model.adaclip": False}),
        ("train", {"model.mae": "other"}),
        ("plan", {"size_cycle": 8}),
        ("train-mae", {"loss.l1": 1}),
        ("train-mae", {"preset": "tiny"}),
    ],
)
def test_a_setting_with_no_effect_is_an_error(photos, tmp_path, command, settings):
    places = [] if command == "plan" else [photos, "--out", tmp_path / "run"]
    assert f"{list(settings)[-1]} has no effect" in uffc(command, *places, *as_flags(settings))


def test_a_flag_is_not_overruled_in_silence():
    assert "disagree" in uffc("plan", "--size", 64, "--set", "size=32")


@pytest.mark.parametrize("command", [uf.train, uf.train_mae])
def test_the_folder_and_the_device_are_checked_first(photos, tmp_path, command):
    put(tmp_path / "old" / "previews" / "00000004.jpg", picture(32, 32))
    (tmp_path / "odd" / "log.jsonl").mkdir(parents=True)
    for out, device, message in [
        (photos / "photo0.png" / "run", "cpu", "not a writable folder"),
        (tmp_path / "old", "cpu", "already holds previews/00000004.jpg"),
        (tmp_path / "odd", "cpu", "it is a folder"),
        (tmp_path / "run", "gpu", "cannot use device"),
        (tmp_path / "run", "meta", "cannot use device"),
    ]:
        with pytest.raises(uf.InputError, match=message):
            command(photos, out, init="absent.pt", device=device)

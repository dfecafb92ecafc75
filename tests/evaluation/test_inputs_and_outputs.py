"""Which files an evaluation scores, which it writes, and what it refuses first."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import uffc_fast as uf
from support import picture, small_model, uffc
from uffc_fast.evaluation import methods
from uffc_fast.evaluation.scorer import Scorer
from uffc_fast.metrics import tiles

MODEL = ("--model", "m.safetensors")
QUICK = (*MODEL, "--metric", "psnr", "--kind", "centre")
BLANK = {"blank": lambda photo, _: photo}
FOLDER = {"theirs": Path("theirs")}
ONE_LEVEL_OFF = 20 * np.log10(255)  # dB


@pytest.fixture(autouse=True)
def _workplace(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uf.save(small_model(), "m.safetensors")


@pytest.fixture
def _no_work(monkeypatch):
    monkeypatch.setattr(Scorer, "add", lambda *_: pytest.fail("scoring has begun"))


def put(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def left(columns):
    return np.tile(np.arange(56) < columns, (48, 1))


def row(folder, models=BLANK, **options):
    (table,) = uf.evaluate(folder, models, scores=["psnr"], **options)["tables"].values()
    (only,) = table.values()
    return only


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.usefixtures("_no_work")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--json", "m.safetensors"), "never overwritten"),
        (("--json", "other.bin"), "never overwritten"),
        (("--json", "photos/photo1.png"), "never overwritten"),
        (("--sheet", "link.png"), "never overwritten"),
        (("--json", "a.jpg", "--sheet", "a.jpg"), "two outputs"),
        (("--json", "."), "it is a folder"),
        (("--json", "other.bin/a.json"), "not a writable folder"),
        (("--sheet", "sheet"), "end it in .jpg"),
        (("--device", "meta"), "cannot use device"),
        (("--lpips", "other.bin"), "lpips has no effect"),
        (("--inception", "other.bin"), "inception has no effect"),
        (("--mae", "other.bin"), "--mae has no effect"),
        (("--invert",), "invert has no effect"),
        (("--masks", "link.png"), "kinds has no effect"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(options, message):
    shutil.copy("m.safetensors", "other.bin")
    Path("link.png").symlink_to("photos/photo1.png")
    before = files()
    assert message in uffc("evaluate", "photos", *QUICK, *options)
    assert files() == before


@pytest.mark.usefixtures("_no_work")
def test_python_does_not_draw_over_a_photo_either():
    with pytest.raises(uf.InputError, match="never overwritten"):
        row("photos", sheet="photos/photo0.png")


def test_a_sheet_whose_name_is_derived_replaces_nothing_unasked():
    put("a.jpg", picture(40, 40))
    Path("a.json").write_text("old")
    photo = Path("a.jpg").read_bytes()
    assert uffc("evaluate", "photos", *QUICK, "--json", "a.json") == 0
    assert Path("a.jpg").read_bytes() == photo and json.loads(Path("a.json").read_text())["tables"]
    assert uffc("evaluate", "photos", *QUICK, "--json", "a.json", "--overwrite") == 0
    assert Path("a.jpg").read_bytes() == Path("a-2.jpg").read_bytes()


def test_nor_does_it_ever_replace_a_photo_in_the_folder():
    put("photos/a.jpg", picture(40, 40))
    photo = Path("photos/a.jpg").read_bytes()
    assert uffc("evaluate", "photos", *QUICK, "--json", "photos/a.json", "--overwrite") == 0
    assert Path("photos/a.jpg").read_bytes() == photo and Path("photos/a-2.jpg").exists()


def test_masks_and_sheets_are_not_scored(monkeypatch, caplog):
    assert uffc("masks", "photos", "--out", "set", "--size", 32) == 0
    before = row("set", kinds=["mixed"], size=32)
    monkeypatch.chdir("set")
    assert uffc("evaluate", ".", "--model", "../m.safetensors", "--metric", "psnr") == 0
    assert row(".", kinds=["mixed"], size=32) == before and before["pairs"] == 6
    assert row(".", masks=".") == before
    assert "contact sheets: evaluation.jpg" in caplog.text
    assert (
        uffc("masks", ".", "--out", "../again") == 0 and len(list(Path("../again").iterdir())) == 6
    )


def test_an_empty_mask_is_skipped_and_its_photos_other_masks_are_not():
    put("set/a.png", picture(56, 48))
    put("set/a_mask002.png", left(8))
    alone = row("set", masks="set")
    put("set/a_mask001.png", left(0))
    report = uf.evaluate("set", BLANK, masks="set", scores=["psnr"])
    assert report["tables"]["blank"]["own masks"] == alone
    assert report["skipped"] == 1 and "a_mask001.png is empty" in report["notes"][0]
    with pytest.raises(uf.InputError, match="is empty"):
        row("photos", masks="set/a_mask001.png")


def test_masks_are_read_as_for_inpainting():
    put("white.png", left(8))
    put("black.png", ~left(8))
    put("half.png", left(8)[::2, ::2])
    expected = row("photos", masks="white.png")
    assert row("photos", masks="black.png", invert=True) == expected
    assert row("photos", masks="half.png") == expected
    with pytest.raises(uf.InputError, match=r"black\.png.*86%.*--invert.*--large-hole"):
        row("photos", masks="black.png")
    assert row("photos", masks="black.png", large_hole=True)["PSNR"] < expected["PSNR"] - 5


def test_a_photo_may_be_named_like_a_mask_and_a_stray_mask_is_named(caplog):
    for name in ("gas", "gas_mask"):
        put(f"gear/{name}.jpg", picture(56, 48))
        put(f"gear/holes/{name}.png", left(8))
    put("gear/holes/stray.png", left(8))
    assert row("gear", masks="gear/holes")["pairs"] == 2
    assert [
        message.rpartition(": ")[2] for message in caplog.messages if "Left out" in message
    ] == ["stray.png"]


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("theirs", "a_inpainted.png"),
        ("theirs", "A_inpainted.png"),
        ("theirs", "a_mask001.bmp"),
        ("theirs", "a_mask001_inpainted.png"),
        ("set", "a_inpainted.png"),
    ],
)
def test_the_result_is_scored_and_never_the_original(folder, name):
    photo = picture(56, 48)
    put("set/a.png", photo)
    put("set/a_mask001.png", left(8))
    shutil.copytree("set", "theirs")
    with pytest.raises(uf.InputError, match="the photo or the mask itself"):
        row("set", {"theirs": Path(folder)}, masks="set")
    put(f"{folder}/{name}", photo ^ 1)
    found = row("set", {"theirs": Path(folder)}, masks="set")
    assert found == {"pairs": 1, "PSNR": pytest.approx(ONE_LEVEL_OFF, abs=1e-3)}


def test_photos_with_one_stem_get_their_own_results():
    for seed, name in enumerate(["a.bmp", "a.png", "IMG.png", "img.png"]):
        put(f"set/{name}", picture(56, 48, seed))
    put("mask.png", left(8))
    assert uffc("inpaint", "set", "mask.png", *MODEL, "--out", "theirs") == 0
    expected = row("set", {"m": uf.load("m.safetensors")}, masks="mask.png")
    assert row("set", FOLDER, masks="mask.png") == expected
    Path("theirs/img.png_.png").unlink()
    with pytest.raises(uf.InputError, match=r"no result for img\.png"):
        row("set", FOLDER, masks="mask.png")


@pytest.mark.usefixtures("_no_work")
def test_a_missing_result_is_found_before_any_work():
    put("mask.png", left(8))
    for i in range(5):
        put(f"theirs/photo{i}.png", picture(56, 48, 9))
    with pytest.raises(uf.InputError, match="no result for photo5"):
        row("photos", FOLDER, masks="mask.png")


def test_a_function_must_return_bytes():
    with pytest.raises(uf.InputError, match="must return uint8"):
        row("photos", {"floats": lambda photo, _: photo / 255}, kinds=["centre"], size=32)


def test_enlarging_is_said():
    report = uf.evaluate("photos", BLANK, kinds=["centre"], size=64, scores=["psnr"])
    assert "6 of 6 photos are smaller than 64 px" in report["notes"][0]


def test_the_callers_model_stays_as_and_where_it_is():
    model = small_model().train()
    before = copy.deepcopy(model.state_dict())
    row("photos", {"m": model}, kinds=["centre"], precision="bfloat16", limit=1)
    torch.nn.utils.spectral_norm(model.decoder.head)
    model.decoder.head(torch.rand(1, 4, 8, 8))  # which leaves a weight that has a history
    elsewhere = methods._on_device(model, torch.device("meta"))
    assert all(tensor.is_meta for tensor in elsewhere.state_dict().values())
    assert all(module.training for module in model.modules())
    after = model.state_dict()
    after["decoder.head.weight"] = after["decoder.head.weight_orig"]
    torch.testing.assert_close({key: after[key] for key in before}, before, rtol=0, atol=0)


def test_no_whole_photo_is_held_as_floats(monkeypatch):
    sizes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                sizes.append(result.numel())
            return result

    monkeypatch.setattr(tiles, "TILE", 64)
    put("large/a.png", picture(300, 200))
    with Watching():
        uf.evaluate("large", BLANK, kinds=["full-size"], scores=["psnr", "ssim"])
    assert 0 < max(sizes) <= 3 * (64 + 10) ** 2


def test_a_strip_gets_a_sheet():
    put("strip/a.png", picture(20_000, 32))
    assert row("strip", kinds=["full-size"], sheet="sheet.png")["pairs"] == 1


def test_names_are_printed_safely(capsys):
    shutil.copy("m.safetensors", "\x1b[2J.pt")
    assert uffc("evaluate", "photos", *QUICK, "--model", "\x1b[2J.pt", "--sheet", "\x1b.png") == 0
    assert uffc("masks", "--out", "\x1b\udce9", "--count", 1) == 0
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and printed.count(r"\x1b") == 3


def test_masks_replace_only_what_they_may():
    assert uffc("masks", "photos", "--out", "set") == 0
    before = files()
    for options, message in [
        (("--out", "set"), "--overwrite"),
        (("--out", "m.safetensors"), "is a file"),
        (("--out", "photos", "--size", 32, "--overwrite"), "never overwritten"),
        (("--out", "new", "--count", 3), "no effect"),
    ]:
        assert message in uffc("masks", "photos", *options)
    assert files() == before
    assert uffc("masks", "photos", "--out", "set", "--seed", 1, "--overwrite") == 0
    assert files().keys() == before.keys() and files() != before

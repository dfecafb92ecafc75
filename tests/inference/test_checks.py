"""Nothing is overwritten, any name works, and a mistake is an error before the work."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import uffc_fast as uf
from support import photo_folder, picture, small_model, uffc
from uffc_fast.inference import demo
from uffc_fast.patches import planes
from uffc_fast.weights.lama import to_lama

PIXELS = picture(56, 48)
IMAGE = Image.fromarray(PIXELS)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_derived_name_is_replaced_only_with_overwrite(inpaint):
    IMAGE.save("a.jpg")
    IMAGE.rotate(180).save("a.png")
    assert inpaint("a.jpg") == 0
    first = Path("a_inpainted.png").read_bytes()
    assert "--overwrite" in inpaint("a.png") and Path("a_inpainted.png").read_bytes() == first
    assert inpaint("a.png", "--overwrite") == 0 and Path("a_inpainted.png").read_bytes() != first
    assert inpaint("a.jpg", "--out", "a_inpainted.png") == 0
    assert Path("a_inpainted.png").read_bytes() == first


def test_no_input_is_reached_through_a_folder_that_is_not_there_yet(inpaint, tmp_path):
    IMAGE.save("a.png")
    photo_folder(tmp_path / "in", 2)
    before = contents(tmp_path)
    assert "does not exist" in inpaint("a.png", "--out", "new/../a.png")
    assert "does not exist" in inpaint("in", "--out", "new/../in")
    assert contents(tmp_path) == before
    assert inpaint("a.png", "--out", "in/../b.png") == 0


def test_a_folder_is_checked_whole_before_any_result(inpaint, tmp_path):
    photo_folder(tmp_path / "in", 2)
    for folder in ("in/2024", "out", "elsewhere"):
        (tmp_path / folder).mkdir()
        IMAGE.save(f"{folder}/photo1.png")
    (tmp_path / "in" / "link").symlink_to(tmp_path / "elsewhere")
    before = contents(tmp_path)
    assert "--overwrite" in inpaint("in", "--out", "out")
    for folder in ("in/2024", "elsewhere"):
        assert "never overwritten" in inpaint("in", "--out", folder, "--overwrite")
    assert contents(tmp_path) == before


def test_a_model_is_not_replaced_whatever_its_name(inpaint, tmp_path):
    IMAGE.save("a.png")
    uf.save(small_model(), "weights.png")
    assert "a model or a checkpoint" in inpaint("a.png", "--out", "weights.png")


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_an_export_replaces_only_an_export(tmp_path, suffix):
    source, other, out = (tmp_path / f"{name}{suffix}" for name in ("a", "b", os.fsdecode(b"\xe9")))
    uf.save(small_model("lama"), source)
    uf.save(small_model(), other)
    torch.save({"state_dict": {"generator.a": torch.ones(1)}}, tmp_path / "training.pth")
    theirs = to_lama(small_model("lama"))
    torch.save(theirs, tmp_path / "theirs.pth")
    safetensors.torch.save_file(theirs, tmp_path / "theirs.safetensors")
    (tmp_path / "theirs.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch")  # a version and a producer
    before = contents(tmp_path)
    for target in before:
        assert "never overwritten" in uffc("export", source, target)
    assert contents(tmp_path) == before
    assert uffc("export", source, tmp_path / f"c{suffix}") == 0
    assert uffc("export", source, tmp_path / f"c{suffix}") == 0
    assert uffc("export", source, out) == 0
    assert uf.load(tmp_path / f"c{suffix}").config.unit == "ffc"


def test_the_demo_checks_its_sheet_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "inpaint", lambda _, photo, *args, **options: photo)
    IMAGE.save("demo.png")
    assert "--overwrite" in uffc("demo") and Image.open("demo.png").size == IMAGE.size
    assert "not a writable folder" in uffc("demo", "--out", "demo.png/a.png")
    assert uffc("demo", "--overwrite") == 0 and Image.open("demo.png").size != IMAGE.size


def test_odd_names_work_and_are_escaped(inpaint, tmp_path, capsys, caplog):
    name = os.fsdecode(b"caf\xe9\x1b[2J\n")
    IMAGE.save(f"{name}.jpg")
    assert inpaint(f"{name}.jpg", "--format", "jpg") == 0
    assert Path(f"{name}_inpainted.jpg").exists()
    assert capsys.readouterr().out == "caf\\xe9\\x1b[2J\\n_inpainted.jpg\n"
    assert inpaint(f"{name}.png").isprintable()

    folder = photo_folder(tmp_path / "in", 1)
    for left_out in (f"{name}.cr2", ".hidden.png", "stray_mask.png", ".DS_Store"):
        (folder / left_out).touch()
    (folder / "photo0_mask.png").write_bytes(Path("mask.png").read_bytes())
    assert inpaint("in", mask="in") == 0
    named = [line.split(": ")[1] for line in caplog.messages if line.startswith("Left out")]
    assert named == ["in/.hidden.png", "in/caf\\xe9\\x1b[2J\\n.cr2", "in/stray_mask.png"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--out", "b.png", "--format", "jpg"], "--format has no effect"),
        (["--mae", "somewhere"], "no effect"),
        (["--steps", "3"], "add fit"),
        (["--device", "meta"], "cannot use device"),
        (["--out", "x" * 300 + ".png"], "too long"),
        (["--invert"], "89% of the photo"),
    ],
)
def test_a_mistaken_option_is_one_line(inpaint, tmp_path, arguments, cause):
    IMAGE.save("a.png")
    before = contents(tmp_path)
    assert cause in inpaint("a.png", *arguments) and contents(tmp_path) == before


def test_format_serves_a_folder_that_is_not_there_yet(inpaint):
    IMAGE.save("a.png")
    assert inpaint("a.png", "--out", "new", "--format", "webp") == 0
    assert Image.open("new/a_inpainted.webp").format == "WEBP"


def test_a_missing_jpeglib_is_named_before_the_fill(inpaint, monkeypatch):
    IMAGE.save("a.jpg")
    monkeypatch.setitem(sys.modules, "jpeglib", None)
    assert inpaint("a.jpg") == 0
    monkeypatch.delattr(uf.Inpainter, "fill_settled")
    assert "pip install jpeglib" in inpaint("a.jpg", "--out", "b.jpg")


def test_a_plain_png_needs_no_further_codecs(inpaint):
    IMAGE.save("a.png")
    script = (
        "import sys; sys.modules.update(imagecodecs=None, jpeglib=None);"
        "from uffc_fast.cli import main; main()"
    )
    command = ["inpaint", "a.png", "mask.png", "--model", "model.safetensors"]
    environment = os.environ | {"PYTHONPATH": str(Path(uf.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script, *command], env=environment, check=True)
    changed = (np.array(Image.open("a_inpainted.png")) != PIXELS).any(2)
    assert np.array_equal(changed, np.array(Image.open("mask.png")))


def test_fitting_fills_in_the_precision_that_was_asked_for():
    model, hole = small_model(), np.zeros((48, 56), bool)
    hole[5:20, 10:30] = True
    types = []
    # The copy that is fitted keeps this hook, and its last call is the fill.
    model.register_forward_hook(lambda *_: types.append(torch.is_autocast_enabled("cpu")))
    uf.inpaint(model, PIXELS, hole, fit=True, steps=1, precision="float16")
    assert types[-1]


def test_options_with_no_effect_in_python():
    with pytest.raises(uf.InputError, match=r"give model\.to\('cpu'\)"):
        uf.Inpainter(small_model(), device="cpu")
    for option in ({"full": True}, {"precision": "float32"}):
        with pytest.raises(uf.InputError, match="no effect without a model or fit"):
            uf.Inpainter(None, **option)
    with pytest.raises(uf.InputError, match="cannot use device"):
        uf.Inpainter(None, device="gpu")


def test_a_hole_of_over_80_percent_needs_insisting_on():
    model, hole = small_model(), np.ones((48, 56), bool)
    hole[:9] = False
    with pytest.raises(uf.InputError, match=r"81%.*--invert.*--large-hole"):
        uf.inpaint(model, PIXELS, hole)
    changed = (uf.inpaint(model, PIXELS, hole, large_hole=True) != PIXELS).any(2)
    assert np.array_equal(changed, hole)


@pytest.mark.parametrize(("count", "images"), [(3, 2), (2, 3), (4, 1), (5, 2)])
def test_n_masks_for_m_images(count, images):
    model, batch = small_model(), torch.rand(images, 3, 32, 40)
    masks = torch.zeros(count, 32, 40)
    for index in range(count):
        masks[index, 4 * index + 2 : 4 * index + 5, 5:20] = 1
    for given in (masks, masks[:, None], masks.numpy()):
        with pytest.raises(uf.InputError, match=f"{count} masks for {images} image"):
            uf.inpaint(model, batch, given)
    with pytest.raises(uf.InputError, match=f"{count} masks for 1 image"):
        uf.inpaint(model, batch[0], masks)
    changed = (uf.inpaint(model, batch[:1].expand(count, -1, -1, -1), masks) != batch[0]).any(1)
    assert torch.equal(changed, masks.bool())
    in_colour = uf.inpaint(model, batch[0], masks[:1].expand(3, -1, -1))
    assert torch.equal(in_colour, uf.inpaint(model, batch[0], masks[0]))


def test_a_strip_is_not_enlarged_past_its_height(monkeypatch):
    sizes, interpolate = [], planes.F.interpolate

    def measured(*args, **options):
        result = interpolate(*args, **options)
        sizes.append(result.numel())
        return result

    monkeypatch.setattr(planes.F, "interpolate", measured)
    hole = np.zeros((1, 40_000), bool)
    hole[:, 10_000:30_000] = True
    uf.inpaint(small_model(), np.zeros(hole.shape, np.uint8), hole)
    assert max(sizes) < 2 * hole.size

"""The scripts that train and compare. Nothing here is timed."""

import json
import re
import runpy
import sys

import pytest

from bench import compare, conversion, curves
from support import TOY, photo_folder


def test_the_comparison_resumes(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "_score", lambda *_: {"PSNR 1x": 1.0})  # needs LPIPS's weights
    table = {
        "scales": {"small": {"settings": TOY | {"preset": "tiny"}, "scored": {}}},
        "variants": {"uffc": {"seeds": 2}, "ffc": {"settings": {"model.unit": "ffc"}}},
    }
    (tmp_path / "table.yaml").write_text(json.dumps(table))
    out = tmp_path / "out"
    arguments = [str(a) for a in (photos, photos, "--table", tmp_path / "table.yaml", "--out", out)]
    compare.main(arguments)
    done, first = (out / "uffc-0" / "model.safetensors").stat(), (out / "table.md").read_text()
    (out / "ffc-0" / "scores.json").unlink()
    compare.main(arguments)
    assert (out / "uffc-0" / "model.safetensors").stat().st_mtime_ns == done.st_mtime_ns
    assert (out / "table.md").read_text() == first and "| ffc | 1.00 |" in first
    assert (out / "curves.png").exists() and (out / "sheet.png").exists()


def test_conversion_is_scored_and_continued_with_either_unit(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "_score", lambda m, _: {"PSNR 1x": float(m.config.unit == "uffc")})
    start = {"settings": {}, "seeds": 1, "continued": {"adaclip_warmup": 2}}
    scored = [{"size": 32, "photos": 2, "precision": "float32"}]
    table = {"settings": TOY, "scored": scored, "starts": {"base": start}}
    (tmp_path / "table.yaml").write_text(json.dumps(table))
    val = photo_folder(tmp_path / "val", 2, size=(48, 40))
    conversion.main(
        [str(a) for a in (photos, val, "--table", tmp_path / "table.yaml", "--out", tmp_path)]
    )
    text = (tmp_path / "table.md").read_text()
    before, after = re.findall(r"\| base(?:, converted)? \| (.+) \|", text)[:2]
    assert before == after and "by seed: +1.0000" in text


def test_curves_agree(tmp_path):
    settings = [f"{key}={value}" for key, value in (TOY | {"steps": 5}).items()]
    assert curves.main(["--out", str(tmp_path), "--set", *settings]) == 0


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench.memory 33 1", "size must be a multiple of 8"),
        ("bench.commands --set steps=0", "steps must be"),
        ("bench.curves --set absent=1", "absent"),
    ],
)
def test_bad_input_ends_a_script_with_its_message(command, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", command.split())
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        runpy.run_module(sys.argv[0], run_name="__main__")

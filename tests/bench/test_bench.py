"""The benchmarks' own logic, and the counts that are promises. Nothing here is timed."""

import json

import pytest
import torch

from bench import compare, counts, curves, measure, modules
from bench.case import Case, Options
from support import TOY


@pytest.mark.parametrize("batch", [1, 16])
def test_launches(batch):
    pytest.importorskip("triton")
    launches = counts.unit_launches("triton", "bfloat16", batch, channels=8)
    assert 8 <= launches["forward"] <= 12 and 12 <= launches["backward"] <= 20


@pytest.mark.parametrize(("part", "mib"), [("unit", 1.5), ("generator", 120), ("resnet", 20)])
def test_bytes_saved_for_backward(part, mib):
    assert mib / 2 < counts.saved_by(part, "torch", "bfloat16") <= mib


def test_a_path_that_disagrees_is_not_timed():
    case = modules.unit(Options((), small=True), 1, 8, 8)
    assert set(measure.verify(case)) >= {"published", "stock eager", "torch"}
    right = case.paths["published"]
    for wrong in (lambda: 1.1 * right(), lambda: torch.nan * right()):
        with pytest.raises(measure.DisagreementError):
            measure.verify(Case({"published": right, "wrong": wrong}, case.tolerance))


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


def test_curves_agree(tmp_path):
    settings = [f"{key}={value}" for key, value in (TOY | {"steps": 5}).items()]
    assert curves.main(["--out", str(tmp_path), "--set", *settings]) == 0

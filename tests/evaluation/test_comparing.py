"""Models side by side: paired differences, scores for each photo, and the sheet's labels."""

import csv
import json

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import uffc_fast as uf
from support import small_model, uffc
from uffc_fast.evaluation import sheet
from uffc_fast.evaluation.paired import difference

FILLS = {
    "black": lambda photo, _: photo,
    "grey": lambda photo, hole: np.where(hole[..., None], np.uint8(128), photo),
}


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_differences_are_students_on_the_scores_of_each_photo(photos, tmp_path):
    options = {"kinds": ["mixed", "centre"], "size": 32, "scores": ["psnr", "ssim"]}
    report = uf.evaluate(photos, FILLS, per_photo=tmp_path / "each.csv", **options)
    lines = read(tmp_path / "each.csv")
    assert len(lines) == 6 * 2 * 2 and list(report["differences"]) == ["grey"]
    for kind in options["kinds"]:
        for metric in ("PSNR", "SSIM"):
            black, grey = (
                [float(r[metric]) for r in lines if (r["model"], r["masks"]) == (name, kind)]
                for name in FILLS
            )
            assert np.mean(grey) == pytest.approx(report["tables"]["grey"][kind][metric])
            low, high = stats.ttest_rel(grey, black).confidence_interval(0.95)
            expected = {"mean": np.mean(grey) - np.mean(black), "low": low, "high": high}
            assert report["differences"]["grey"][kind][metric] == pytest.approx(expected)
    assert float(lines[2]["hole"]) == pytest.approx(0.4, abs=0.03)  # `centre`


def test_more_masks_on_the_same_photos_do_not_narrow_the_interval():
    scores, baseline, photos = [1.0, 2.0, 4.0], [0.5, 2.5, 1.0], ["a", "b", "c"]
    once = difference(scores, baseline, photos)
    assert difference(scores * 5, baseline * 5, photos * 5) == pytest.approx(once)
    assert difference([1, 3], [0, 0], ["a", "a"]) == {"mean": 2, "low": None, "high": None}


def test_the_command_prints_models_side_by_side(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    uf.save(small_model("lama"), "a.safetensors")
    uf.save(small_model(), "b.safetensors")
    command = ["evaluate", photos, "--model", "a.safetensors", "--model", "b.safetensors"]
    command += ["--kind", "centre", "--metric", "psnr"]
    assert uffc(*command, "--json", "r.json", "--per-photo", "each.csv") == 0
    report, printed = json.loads((tmp_path / "r.json").read_text()), capsys.readouterr().out
    a, b = (table["centre"]["PSNR"] for table in report["tables"].values())
    gap = report["differences"]["b.safetensors"]["centre"]["PSNR"]
    row = next(line.split() for line in printed.splitlines() if line.startswith("centre"))
    reach = (gap["high"] - gap["low"]) / 2
    assert row[:7] == f"centre 6 {a:.2f} {b:.2f} {b - a:+.2f} +/- {reach:.2f}".split()
    assert (row[-1] == "*") == (gap["low"] * gap["high"] > 0)
    assert "(2) b.safetensors" in printed and len(read(tmp_path / "each.csv")) == 12

    assert "never overwritten" in uffc(*command, "--per-photo", "a.safetensors")
    assert "two outputs" in uffc(*command, "--per-photo", "r.json", "--json", "r.json")
    assert uffc(*command, "--limit", 1) == 0 and "+/-" not in capsys.readouterr().out


def test_names_stay_text_in_the_csv_file(photos, tmp_path):
    (photos / "photo0.png").rename(photos / '=SUM(1,2)\n".png')
    options = {"kinds": ["centre"], "size": 32, "scores": ["psnr"]}
    uf.evaluate(photos, {"@grey": FILLS["grey"]}, per_photo=tmp_path / "each.csv", **options)
    first = read(tmp_path / "each.csv")[0]
    assert (first["photo"], first["model"]) == ("'=SUM(1,2)\\n\".png", "'@grey")


def test_the_sheet_names_each_photo_mask_and_score(photos, tmp_path, monkeypatch):
    captions, tile = [], sheet.tile
    monkeypatch.setattr(
        sheet, "tile", lambda pixels, text: captions.append(text) or tile(pixels, text)
    )
    options = {"kinds": ["centre"], "size": 32, "scores": ["psnr"], "limit": 1}
    report = uf.evaluate(photos, FILLS, sheet=tmp_path / "sheet.png", **options)
    scores = [f"PSNR {table['centre']['PSNR']:.2f}" for table in report["tables"].values()]
    assert captions[:2] == scores and captions[2].startswith("centre, ")
    assert (photos / captions[3]).exists()
    under_first_tile = np.asarray(Image.open(tmp_path / "sheet.png"))[-16:, :256]
    assert under_first_tile.min() < 100 and np.median(under_first_tile) == 255

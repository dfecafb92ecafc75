"""Runs the manual's commands and snippets, with the networks and the runs made small."""

import dataclasses
import importlib.util
import re
import shlex
import sys
import types

import numpy as np
import pytest
from PIL import Image

import uffc_fast as uf
from support import ROOT, lamas_code, photo_folder, picture, publish_as_big_lama, small_model, uffc
from uffc_fast.evaluation import evaluate
from uffc_fast.export import files as export
from uffc_fast.inference import fit
from uffc_fast.models import config as models
from uffc_fast.serve import server
from uffc_fast.settings import updated
from uffc_fast.training import run
from uffc_fast.training.config import resolve
from uffc_fast.training.tasks import mae
from uffc_fast.weights import pretrained

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def small(tmp_path, monkeypatch, recipe, mae_folder):
    monkeypatch.chdir(tmp_path)
    for name in ("photos", "val"):
        photo_folder(tmp_path / name, 3)
    hole = np.zeros((48, 56), bool)
    hole[10:20, 10:30] = True
    Image.fromarray(picture(56, 48)).save("photo.jpg")
    (tmp_path / "masks").mkdir()
    for name in ("mask", *(f"masks/photo{i}" for i in range(3))):
        Image.fromarray(hole).save(f"{name}.png")
    uf.save(small_model(), "model.safetensors")
    export.export(small_model("lama"), tmp_path / "big-lama.pt")
    publish_as_big_lama(tmp_path / "big-lama.pt", tmp_path, monkeypatch)

    for name, model in models.PRESETS.items():
        priors = {
            "mae": mae_folder,
            "mae_width": 16,
            "prior_attention": min(model.prior_attention, 2),
        }
        monkeypatch.setitem(
            models.PRESETS, name, updated(model, {"width": 2, "blocks": 1} | priors)
        )
    toy = {k: v for k, v in recipe.items() if not k.startswith("model.")}
    settled, load_mae = resolve._settled, pretrained.load_mae

    def shrunk(base, given):
        more = {"min_size": 32} if given.get("min_size") else {}
        config = settled(base, given | toy | more | {"steps": 2})
        priors = {
            "model.mae_width": 16,
            "model.prior_attention": min(config.model.prior_attention, 2),
        }
        return updated(config, priors)

    resumed = resolve.resumed
    monkeypatch.setattr(resolve, "_settled", shrunk)
    monkeypatch.setattr(resolve, "resumed", lambda stored, *_: resumed(stored, {"steps": 3}))
    monkeypatch.setattr(mae, "RECIPE", dataclasses.replace(mae.RECIPE, steps=1, batch=1))
    monkeypatch.setattr(run, "load_mae", lambda _: load_mae(mae_folder))
    monkeypatch.setattr(fit.fit.__wrapped__, "__defaults__", (None,) * 4 + (fit.Recipe(steps=2),))
    listen = server.listen  # tests/serve runs it; here it binds only loopback, and stops at once
    monkeypatch.setattr(server, "listen", lambda *_: listen("127.0.0.1", 0))
    monkeypatch.setattr(server.uvicorn.Server, "run", lambda *_: None)
    monkeypatch.setattr(evaluate, "METRICS", ("psnr", "ssim"))
    touching = export._FORMATS["onnx"]._replace(write=lambda _, path: path.touch())
    monkeypatch.setitem(export._FORMATS, "onnx", touching)  # test_export.py runs the real one


def run_command(words):
    if words[0] == "uffc":
        assert uffc(*words[1:]) == 0, words
    elif words[0] == "torchrun":  # test_runs.py starts two ranks
        assert uffc(*words[words.index("uffc_fast") + 1 :]) == 0, words
    elif words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    elif words[:2] == ["python", "-m"]:
        assert importlib.util.find_spec(words[2])
    else:
        assert words[0] == "pip", words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, small, tmp_path, monkeypatch):
    text, names = page.read_text(encoding="utf-8"), {}
    if "saicinpainting" in text:
        modules = types.SimpleNamespace(ffc=lamas_code())
        monkeypatch.setitem(sys.modules, "saicinpainting.training.modules", modules)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
        elif language == "yaml":
            (tmp_path / code.split()[1]).write_text(code)  # named in its first line's comment
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_command(shlex.split(line, comments=True))
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_every_setting_is_in_the_manual():
    from uffc_fast.settings import _fields
    from uffc_fast.training.config import TrainConfig

    text = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    assert not [key for key in _fields(TrainConfig) if f"`{key}`" not in text]

"""Stopping without loss, and resuming with changes or from a damaged file."""

import json
import os
import shutil
import signal

import pytest
import torch
import yaml
from PIL import Image

import uffc_fast as uf
from support import ROOT, TOY, logged, photo_folder
from uffc_fast.console import Bar
from uffc_fast.errors import Interrupted
from uffc_fast.training import checkpoint, distributed
from uffc_fast.training.optimiser import Optimiser
from uffc_fast.weights import tensors


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def saved(run):
    return tensors.read(run / checkpoint.CHECKPOINT)


def contents(run):
    return {path: path.read_bytes() for path in run.glob("[!.]*.*")}


def during_step(monkeypatch, number, act):
    update_ema = Optimiser.update_ema

    def hooked(self, step):
        update_ema(self, step)
        if step + 1 == number:
            act()

    monkeypatch.setattr(Optimiser, "update_ema", hooked)


@pytest.fixture
def hangup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield lambda: [os.kill(os.getpid(), signal.SIGHUP) for _ in range(3)]
    signal.signal(signal.SIGHUP, previous)


def test_a_hangup_saves_and_the_rest_is_exact(photos, run, tmp_path, monkeypatch, hangup):
    settings = TOY | {"steps": 10, "warmup": None}
    uf.train(photos, tmp_path / "whole", "tiny", **settings)
    during_step(monkeypatch, 3, hangup)
    with pytest.raises(Interrupted, match="saved at step 3"):
        uf.train(photos, run, "tiny", **settings)
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    uf.train(photos, run, resume=True)
    torch.testing.assert_close(saved(run)[0], saved(tmp_path / "whole")[0], rtol=0, atol=0)


def test_nohup_is_obeyed(photos, run, monkeypatch, hangup):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    during_step(monkeypatch, 2, hangup)
    uf.train(photos, run, "tiny", **TOY)
    assert saved(run)[1]["step"] == 4


@pytest.mark.parametrize("lost", ["photos", "photos/more", "val"])
def test_a_folder_that_vanishes_stops_the_run_and_saves(photos, run, tmp_path, monkeypatch, lost):
    photo_folder(photos / "more", size=(40, 40))
    val = photo_folder(tmp_path / "val", 2, (44, 44))
    during_step(monkeypatch, 2, lambda: (tmp_path / lost).rename(tmp_path / "away"))
    with pytest.raises(uf.InputError, match="has vanished"):
        uf.train(photos, run, "tiny", **TOY | {"steps": 20, "val": val, "val_every": 3})
    header = saved(run)[1]
    assert 2 <= header["step"] == max(logged(run, "l1")) < 20 and not header["unreadable"]


def test_the_leader_saves_when_another_process_cannot_read(photos, run, monkeypatch):
    during_step(
        monkeypatch, 2, lambda: monkeypatch.setattr(distributed, "all_reduce_max", lambda _: 1000)
    )
    with pytest.raises(uf.TrainingError, match="another process"):
        uf.train(photos, run, "tiny", **TOY)
    assert saved(run)[1]["step"] == 2


def test_a_closed_pipe_saves(photos, run, monkeypatch):
    def closed(_):
        raise SystemExit(1)

    during_step(monkeypatch, 2, lambda: monkeypatch.setattr(Bar, "advance", closed))
    with pytest.raises(SystemExit):
        uf.train(photos, run, "tiny", **TOY)
    assert saved(run)[1]["step"] == 2


def overwrite(path, key, filler):
    content = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    start += json.loads(content[8:start])[key]["data_offsets"][0]
    content[start : start + 64] = filler * 64
    path.write_bytes(content)


def rewrite(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


DAMAGE = {
    "NaN": lambda path: overwrite(path, "adam.model.decoder.head.weight.exp_avg", b"\xff"),
    "zeros": lambda path: overwrite(path, "average.decoder.head.weight", b"\0"),
    "key": lambda path: rewrite(path, b'"best"', b'"bast"'),
    "step's key": lambda path: rewrite(path, b'"step":', b'"stop":'),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
}
ONLY_A_CHECKSUM_SHOWS = {
    "moments": lambda path: overwrite(path, "adam.model.decoder.head.weight.exp_avg", b"\0"),
    "step": lambda path: rewrite(path, b'"step":"4"', b'"step":"3"'),
    "version": lambda path: rewrite(path, b'"format_version":"2"', b'"format_version":"1"'),
}


@pytest.mark.parametrize("version", [1, 2])
def test_damage_is_found_before_anything_is_written(photos, run, version):
    if version == 1:
        shutil.copytree(ROOT / "tests" / "fixtures" / "format1" / "uffc", run)
    else:
        uf.train(photos, run, "tiny", **TOY)
    path = run / checkpoint.CHECKPOINT
    whole = path.read_bytes()
    for damage in (DAMAGE if version == 1 else DAMAGE | ONLY_A_CHECKSUM_SHOWS).values():
        path.write_bytes(whole)
        damage(path)
        before = contents(run)
        with pytest.raises(uf.InputError, match=r"damaged.*--init"):
            uf.train(photos, run, resume=True, steps=6)
        assert contents(run) == before


def test_a_model_keeps_the_format_that_0_1_0_reads(photos, run):
    uf.train(photos, run, "tiny", **TOY)
    assert tensors.read(run / checkpoint.MODEL)[1]["format_version"] == 1
    assert saved(run)[1]["format_version"] == 2


def test_names_need_not_be_utf8(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    photos, val = photo_folder(folder / "photos"), photo_folder(folder / "val", 2, (44, 44))
    uf.train(photos, folder / "run", "tiny", **TOY | {"steps": 1, "val": val})
    model = uf.train(photos, folder / "run", resume=True, config=folder / "run" / "config.yaml")
    torch.testing.assert_close(uf.load(folder / "run").state_dict(), model.state_dict())
    assert saved(folder / "run")[1]["config"]["val"] == str(val)


def test_null_takes_a_setting_away(photos, run, tmp_path):
    val = photo_folder(tmp_path / "val", 2, (44, 44))
    uf.train(photos, run, "tiny", **TOY | {"val": val, "memory": 64, "min_size": 32})
    uf.train(photos, run, resume=True, steps=5, val=None, memory="null", min_size=None)
    config = yaml.safe_load((run / checkpoint.CONFIG).read_bytes())
    assert config["val"] is config["memory"] is config["min_size"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": "m.safetensors"}, "give only one"),
        ({"steps": 3}, "at step 4 already"),
        ({"gentle_start": False}, "resuming cannot"),
    ],
)
def test_what_resuming_cannot_do_is_refused(photos, run, options, message):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format1" / "uffc", run)
    before = contents(run)
    with pytest.raises(uf.InputError, match=message):
        uf.train(photos, run, resume=True, **options)
    assert contents(run) == before


@pytest.mark.parametrize("change", ["folder", "files", "size", "masks", "moved"])
def test_the_best_score_belongs_to_one_validation_set(photos, run, tmp_path, monkeypatch, change):
    scores = iter([1.0, 2.0])
    monkeypatch.setattr(
        "uffc_fast.training.loop.validate", lambda *_: {"psnr": 0.0, "perceptual": next(scores)}
    )
    val = photo_folder(tmp_path / "val", 2, (44, 44))
    uf.train(photos, run, "tiny", **TOY | {"steps": 1, "val": val})
    if change == "files":
        Image.new("RGB", (44, 44)).save(val / "photo0.png")
    options = {
        "folder": {"val": photo_folder(tmp_path / "other", 2, (40, 40))},
        "files": {},
        "size": {"size": 40},
        "masks": {"masks": "centre"},
        "moved": {"val": shutil.copytree(val, tmp_path / "moved")},
    }
    uf.train(photos, run, resume=True, steps=2, **options[change])
    best = tensors.read(run / checkpoint.BEST)[0]
    replaced = all(torch.equal(best[k], t) for k, t in uf.load(run).state_dict().items())
    assert (saved(run)[1]["best"], replaced) == ((1, False) if change == "moved" else (2, True))


def test_the_last_score_is_the_one_shown(photos, run, capsys):
    uf.train(photos, run, "tiny", **TOY | {"val_every": 2})
    scores = logged(run, "val_psnr")
    assert f"{scores[2]:.2f}" != f"{scores[4]:.2f}"
    assert f"val {scores[4]:.2f} dB" in capsys.readouterr().err.splitlines()[-1]

"""What 0.1.0 stored opens whole, gives the same pictures, and resumes."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch
import yaml
from safetensors.torch import load_file

import uffc_fast as uf
from support import ROOT, error
from uffc_fast.training.config import resolve

FORMAT_1 = ROOT / "tests" / "fixtures" / "format1"
NOT_REPEATABLE = ("cpu_seconds", "images_per_second", "peak_gib")


@pytest.fixture(params=["uffc", "lama", "uffc-gan", "lama-gan"])
def stored(request, tmp_path):
    return shutil.copytree(FORMAT_1 / request.param, tmp_path / "run")


def distance_in_hole(model, stored, name):
    expected = load_file(stored / "expected.safetensors")
    with torch.no_grad():
        result = model.complete(expected["image"], expected["mask"])
    return error(result * expected["mask"], expected[name] * expected["mask"])


def logged(path, step):
    records = map(json.loads, path.read_text().splitlines())
    return next(record for record in records if record["step"] == step)


@pytest.mark.parametrize("file", ["model.safetensors", "checkpoint.safetensors"])
def test_it_gives_the_same_picture(stored, file):
    assert distance_in_hole(uf.load(stored / file), stored, "stored") < 1e-5


def test_every_setting_keeps_its_value(stored):
    config = resolve.from_scratch(resolve.requested(None, stored / "config.yaml", {}))
    found = json.loads(json.dumps(asdict(config)))
    written = yaml.safe_load((stored / "config.yaml").read_bytes())
    assert written.pop("format_version") == 1
    for key, value in written.items():
        if isinstance(value, dict):
            assert {name: found[key][name] for name in value} == value
        else:
            assert found[key] == value


def test_it_resumes_as_it_would_have(stored, photos):
    """The second new step's losses depend on the weights and on all of Adam's state."""
    # 0.1.0 kept the stored decay when a run was made longer.
    decay = yaml.safe_load((stored / "config.yaml").read_bytes())["decay_steps"]
    model = uf.train(photos, stored, resume=True, steps=6, decay_steps=decay)
    for step in (5, 6):
        expected, found = (
            logged(stored / "expected.jsonl", step),
            logged(stored / "log.jsonl", step),
        )
        for name in expected.keys() - NOT_REPEATABLE:
            assert found[name] == pytest.approx(expected[name], rel=1e-3), (step, name)
    assert distance_in_hole(model, stored, "resumed") < 1e-4
    assert distance_in_hole(model, stored, "stored") > 1e-4  # so that bound tells the two apart

"""From LaMa's units to UFFC ones: nothing is lost, and training goes on at matching rates."""

import re

import pytest
import torch

import uffc_fast as uf
from support import FIXTURES, TOY, error, small_model, uffc
from uffc_fast.data.batches import Batch
from uffc_fast.training import checkpoint, trainer
from uffc_fast.training.config import resolve
from uffc_fast.training.memory import Planner
from uffc_fast.training.tasks import networks
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.training.tasks.protocol import FASTEST
from uffc_fast.weights import tensors

LAMA = FIXTURES / "lama_tiny.weights.safetensors"
RUN = {key: value for key, value in TOY.items() if not key.startswith("model.")}


def lama(**overrides):
    """A model whose BatchNorms have weights and biases of both signs."""
    model = small_model("lama", **overrides)
    for name, parameter in model.named_parameters():
        if "norm." in name:
            parameter.data += torch.randn_like(parameter) / 2
    return model


def started(source, **given):
    config = resolve.fine_tuning({"preset": "tiny"} | given, source.config, False)
    return config, networks.build(config, networks.Networks(source))


def batch(height=32, width=32):
    return Batch(torch.rand(2, 3, height, width), (torch.rand(2, 1, height, width) > 0.7).float())


def fill(model, pictures):
    with torch.no_grad():
        return model.eval().predict(pictures.image, pictures.mask)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"blocks": 18}, {}),
        ({"equalize": True}, {"model.range_kernel": 1}),
        ({"unit": "inflated-ffc"}, {}),
        ({}, {"model.range_transform": False}),
        ({}, {"model.dynamic_skip": False}),
        ({}, {"model.adaclip": False}),
    ],
)
def test_the_converted_model_computes_the_same_at_any_size(old, new):
    source = lama(**old)
    model = started(source, **new)[1].generator
    assert model.config.unit == "uffc"
    for size in [(32, 32), (72, 104)]:
        pictures = batch(*size)
        assert error(fill(model, pictures), fill(source, pictures)) < 1e-5


def test_units_that_cannot_hold_lamas_start_anew_and_say_so(caplog):
    source = lama()
    model = started(source, **{"model.position_map": False})[1].generator
    assert "everything but the units" in caplog.text
    assert (model.config.unit_scale, model.config.adaclip_share) == (1, 1)
    assert torch.equal(model.blocks[0].first.expand.weight, source.blocks[0].first.expand.weight)


def longest_step(new, old):
    """Over the size of the row that it is in."""
    size = old.norm() if old.dim() == 1 else old.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    return float(((new.detach() - old).abs() / size).max())


def test_a_step_changes_the_layer_as_much_as_it_would_have_changed_lamas():
    source, pictures = small_model("lama"), batch()
    settings = RUN | {"lr": 1e-3, "loss.l1": 1e6, "clip": 1e9}  # gradients far above Adam's epsilon
    moved = {}
    for preset in ("tiny-lama", "tiny"):
        config, built = started(source, preset=preset, **settings)
        weights = dict(built.generator.blocks[0].first.named_parameters())
        before = {name: p.detach().clone() for name, p in weights.items() if p.dim() in (1, 4)}
        trainer.Trainer(Inpainting(config, torch.device("cpu"), built)).step(pictures, 0)
        moved[preset] = {name: longest_step(weights[name], old) for name, old in before.items()}
    theirs = moved["tiny-lama"]
    for name in ("reduce.norm.weight", "expand.weight"):
        assert moved["tiny"][name] == pytest.approx(theirs[name], rel=0.01)
    for name in ("unit.range_weight", "unit.inverse_weight"):  # of rows that differ in size
        assert moved["tiny"][name] == pytest.approx(theirs["unit.conv.weight"], rel=0.3)


def test_a_run_measures_the_conversion_and_its_file_fills_as_lamas(photos, tmp_path, caplog):
    uf.train(photos, tmp_path / "run", "tiny", init=LAMA, **RUN | {"steps": 1}, lr=0)
    before, after = re.search(r"([\d.]+) dB before, ([\d.]+) after", caplog.text).groups()
    assert before == after and "with all of AdaClip" in caplog.text
    model, pictures = uf.load(tmp_path / "run"), batch(48, 64)
    assert (model.config.unit, model.config.blocks, model.config.equalize) == ("uffc", 2, False)
    assert error(fill(model, pictures), fill(uf.load(LAMA), pictures)) < 1e-5


def test_easing_in_survives_a_stop_and_a_new_run(photos, tmp_path):
    settings = RUN | {"adaclip_warmup": 4, "decay_steps": 0}
    uf.train(photos, tmp_path / "whole", "tiny", init=LAMA, **settings | {"steps": 6})
    part = tmp_path / "part"
    trained = uf.train(photos, part, "tiny", init=LAMA, **settings | {"steps": 3})
    uf.train(photos, part, resume=True)  # which has nothing to do, and saves again
    pictures, stored = batch(), uf.load(part)
    assert stored.config.adaclip_share == 0.5
    assert torch.equal(fill(stored, pictures), fill(trained, pictures))

    again = uf.train(photos, tmp_path / "again", init=part, **settings | {"steps": 2})
    assert (again.config.adaclip_share, again.config.unit_scale) == (0.75, 0.1)

    assert uf.train(photos, part, resume=True, steps=6).config.adaclip_share == 1
    ours, theirs = (
        tensors.read(tmp_path / run / checkpoint.CHECKPOINT)[0] for run in ("part", "whole")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_easing_waits_for_the_generator_and_is_never_replayed(monkeypatch):
    gan = {"loss.adversarial": 1, "discriminator_warmup": 2, "adaclip_warmup": 2}
    config, built = started(lama(), **RUN | gan)
    replayed = []
    monkeypatch.setattr(trainer, "Graphed", lambda _: lambda *_, key: replayed.append(key) or {})
    learner = trainer.Trainer(Inpainting(config, torch.device("cpu"), built), graphs=True)
    seen = []
    for step in range(5):
        learner.step(batch(), step)
        seen.append((built.generator.blocks[0].second.unit.adaclip, len(replayed)))
    assert seen == [(0, 0), (0, 0), (0, 0), (0.5, 0), (1, 1)]


def test_the_plan_allows_for_easing_in():
    config, _ = started(lama(), **RUN)
    plain = resolve.fine_tuning(RUN, small_model(equalize=False).config, False)
    easing, steady = (Planner(c, "float32").predict(FASTEST, 64, 2).parts for c in (config, plain))
    assert easing["activations and gradients"] > steady["activations and gradients"]


@pytest.mark.parametrize(
    ("setting", "words"), [("adaclip_warmup=5", "no effect"), ("model.unit_scale=0.5", "recorded")]
)
def test_settings_of_conversion_are_refused_elsewhere(photos, tmp_path, setting, words):
    assert words in uffc("train", photos, "--out", tmp_path / "run", "--set", setting)

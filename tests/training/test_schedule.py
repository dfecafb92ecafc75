"""Schedules follow the run's length, unless the user set them."""

import math
from dataclasses import asdict

import pytest
import torch

import uffc_fast as uf
from support import TOY, logged, small_model
from uffc_fast.models.config import PRESETS
from uffc_fast.training.config import migration, resolve
from uffc_fast.training.config.schedule import length_warnings, scheduled

UNSET = {key: item for key, item in TOY.items() if key != "warmup"}


def numbers(config):
    known = scheduled(config)
    late = known.loss.self_perceptual_start
    return known.warmup, known.decay_steps, known.discriminator_warmup, late


def cosine(step, steps):
    return 0.02 + 0.98 * (1 + math.cos(math.pi * step / steps)) / 2


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"preset": "tiny"}, (50, 1200, 0, 600)),
        ({"preset": "tiny", "steps": 200}, (20, 200, 0, 100)),
        ({"preset": "tiny", "steps": 5000}, (50, 5000, 0, 2500)),
        ({"preset": "tiny", "steps": 200, "warmup": 7, "decay_steps": 900}, (7, 900, 0, 100)),
        ({"preset": "uffc", "steps": 200}, (0, 0, 0, 100)),
    ],
)
def test_from_scratch(given, expected):
    assert numbers(resolve.from_scratch(given)) == expected


@pytest.mark.parametrize(
    ("steps", "expected"), [(1, (0, 0, 0, 0)), (40, (4, 0, 4, 20)), (20_000, (100, 0, 500, 10_000))]
)
def test_fine_tuning(steps, expected):
    assert numbers(resolve.fine_tuning({"steps": steps}, PRESETS["lama"], False)) == expected


def test_a_longer_run_keeps_what_was_set_even_if_that_is_the_default():
    stored = asdict(resolve.from_scratch({"preset": "tiny", "decay_steps": 1200}))
    longer = resolve.resumed(stored, {"steps": 5000}, 1200)
    assert numbers(longer) == (50, 1200, 0, 2500)
    assert "From step 1200 on the rate stays at 2%" in length_warnings(longer)[0]
    freed = resolve.resumed(stored, {"steps": 5000, "decay_steps": None}, 1200)
    assert numbers(freed)[1] == 5000 and not length_warnings(freed)


@pytest.mark.parametrize(("step", "alone"), [(2, 500), (40, 4)])
def test_a_generator_that_has_begun_is_not_stopped_again(step, alone):
    stored = asdict(resolve.fine_tuning({"steps": 40}, PRESETS["lama"], False))
    assert numbers(resolve.resumed(stored, {"steps": 5000}, step))[2] == alone


def test_a_saved_config_follows_another_length(tmp_path):
    resolve.write_config(resolve.from_scratch({"preset": "tiny"}), tmp_path / "c.yaml")
    config = resolve.from_scratch(resolve.requested(None, tmp_path / "c.yaml", {"steps": 100}))
    assert numbers(config) == (10, 100, 0, 50)


@pytest.mark.parametrize(
    ("old", "steps", "expected"),
    [
        ({}, None, (50, 1200, 0, 100)),  # exact
        ({}, 200, (50, 1200, 0, 100)),
        ({}, 300, (30, 300, 0, 150)),
        ({"warmup": 100, "discriminator_warmup": 20}, 3000, (100, 3000, 300, 1500)),
        ({"warmup": 7, "decay_steps": 90, "loss.self_perceptual_start": 3}, 300, (7, 90, 0, 3)),
    ],
)
def test_format_1(old, steps, expected):
    stored = {"preset": "tiny", "steps": 200, "warmup": 50, "decay_steps": 1200}
    stored |= {"discriminator_warmup": 0, "loss.self_perceptual_start": 100} | old
    given = {"steps": steps} if steps else {}
    assert numbers(resolve.resumed(migration.from_version_1(stored, steps), given)) == expected


def test_format_1_still_follows_after_a_resume_to_its_own_end():
    stored = {"preset": "tiny", "steps": 1200, "warmup": 50, "decay_steps": 1200}
    finished = resolve.resumed(migration.from_version_1(stored, None), {})
    assert numbers(resolve.resumed(asdict(finished), {"steps": 5000}))[1] == 5000


def test_the_log_has_the_rate_that_adam_used(photos, tmp_path, monkeypatch):
    used, step = [], torch.optim.Adam.step

    def noting(adam):
        used.append(float(adam.param_groups[0]["lr"]))
        return step(adam)

    monkeypatch.setattr(torch.optim.Adam, "step", noting)
    uf.train(photos, tmp_path / "run", "tiny", **UNSET | {"steps": 10})
    uf.train(photos, tmp_path / "run", resume=True, steps=14)
    shares = [0.5, *(cosine(s, 10) for s in range(1, 10)), *(cosine(s, 14) for s in range(10, 14))]
    assert used == pytest.approx([7e-3 * share for share in shares])
    assert list(logged(tmp_path / "run", "lr").values()) == pytest.approx(used)


def test_a_short_fine_tune_reaches_its_rate(photos, tmp_path):
    uf.save(small_model(width=2), tmp_path / "m.safetensors")
    uf.train(photos, tmp_path / "run", init=tmp_path / "m.safetensors", **UNSET | {"steps": 10})
    assert logged(tmp_path / "run", "lr")[2] == pytest.approx(7e-4 * cosine(1, 10))

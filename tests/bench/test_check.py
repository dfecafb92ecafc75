"""The GPU check's plan for each size of card, and the commands on the kernels."""

import sys
import time

import pytest
from PIL import Image

from bench import check, commands, fixtures, jobs
from bench.jobs import Job, Room
from support import TOY, picture
from uffc_fast.ops.backends.cpu import CPU
from uffc_fast.training.config import resolve, unused


@pytest.mark.parametrize(("gib", "budgets"), [(3.8, 1), (5.8, 1), (7.75, 4), (14.6, 4), (79, 4)])
def test_the_check_never_asks_for_more_than_the_card_has(gib, budgets):
    waiting, skipped = check.proofs(gib, [])
    assert sum(job.name.startswith("memory") for job in waiting) == budgets
    assert sum(name.startswith("memory") for name in skipped) == 4 - budgets
    running = []
    while waiting:
        if job := jobs.startable(waiting, running, Room(gib - 0.3, 16)):
            assert job.after not in [other.name for other in running]
            waiting.remove(job)
            running.append(job)
            assert len(running) == 1 or sum(job.gib for job in running) <= gib
        else:
            running.pop(0)


def test_jobs_pass_fail_or_run_out_of_time(tmp_path):
    def python(name, code):
        return Job(name, [sys.executable, "-S", "-c", code])

    todo = [
        python("good", "import os; print(os.environ['WORD'])"),
        python("bad", "raise SystemExit(1)"),
        python("endless", "import time; time.sleep(600)"),
        python("late", ""),
    ]
    results = jobs.run(todo, Room(0, 1), tmp_path, time.monotonic() + 5, {"WORD": "3 passed in 1s"})
    states = [results[job.name].state for job in todo]
    assert states == ["passed", "FAILED", "out of time", "out of time"]
    assert "| good | passed | 3 passed |" in check.table(results, tmp_path)


@pytest.mark.parametrize("preset", ["uffc", "far", "uffc-far"])
def test_the_random_networks_suit_each_recipe(preset, tmp_path, monkeypatch):
    monkeypatch.setattr(fixtures, "Mae", lambda _: None)
    monkeypatch.setattr(fixtures, "save_mae", lambda *_: None)
    monkeypatch.setattr(fixtures, "resnet50_shapes", dict)
    config = resolve.from_scratch({"preset": preset})
    settings = fixtures.random_networks(config, tmp_path)
    assert ("model.mae" in settings) == config.model.has_priors
    unused.check(config, settings)


def compare(backend, photos, tmp_path):
    Image.fromarray(picture(32, 32)).save(photo := tmp_path / "photo.png")
    mask = commands._box_mask(photo, tmp_path / "mask.png")
    settings = TOY | {"preset": "tiny", "steps": 1, "batch": 1, "val_images": 1}
    return commands.compare([backend], settings, photos, photo, mask)[0]


def test_the_commands_agree_with_the_reference_on_the_kernels(backend, photos, tmp_path):
    record = compare(backend, photos, tmp_path)
    assert record["agrees"] and record["gap at the first step"] < 1e-5


@pytest.mark.parametrize("training", [True, False])
def test_a_wrong_primitive_fails_that(photos, tmp_path, monkeypatch, training):
    real = CPU.convolve

    def wrong(x, weight, *rest, **named):
        return real(x, weight, *rest, **named) * (-1 if weight.requires_grad == training else 1)

    monkeypatch.setattr(CPU, "convolve", wrong)
    assert not compare("torch", photos, tmp_path)["agrees"]

"""A run's share of a card, and what it does when the card is full all the same."""

import platform
import subprocess
import sys

import pytest
import torch
from stand_in import CARD, FULL_CARD, GIB, Card

import uffc_fast as uf
from support import ROOT, TOY
from uffc_fast.losses import pixels
from uffc_fast.ops.backends import availability
from uffc_fast.training import checkpoint, memory
from uffc_fast.training.config import resolve
from uffc_fast.training.memory import allocator
from uffc_fast.training.tasks import networks
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.weights import tensors


@pytest.mark.parametrize(
    ("card", "asked", "budget", "cap"),
    [
        ({"total": 24, "free": 23}, 8, 8, 7.3),
        ({"total": 7.75, "free": 7.6}, 8, 7.75, 7.05),  # sold as 8 GB
        ({"total": 7.75, "free": 6}, None, 6.35, 5.65),  # capped though nothing was asked
        ({"total": 7.75, "free": 2, "cached": 4}, None, 6.35, 5.65),
        ({"total": 7.75, "free": 2, "tensors": 4}, None, 2.35, 5.65),
        ({"total": 24, "free": 23, "fraction": 0.25}, None, 6.7, 6),  # the caller's own cap
    ],
)
def test_the_budget_is_what_the_card_has(monkeypatch, card, asked, budget, cap):
    card = Card(monkeypatch, **card)
    before = card.fraction, dict(card.settings)
    with pytest.raises(KeyboardInterrupt), allocator.limited(CARD, asked) as found:
        reachable = card.cap + allocator._OVERSHOOT / GIB
        assert (found.bytes / GIB, reachable) == pytest.approx((budget, cap))
        raise KeyboardInterrupt
    assert (card.fraction, card.settings) == before


@pytest.mark.parametrize("case", ["plain", "Windows", "old driver", "own", "own and expandable"])
def test_segments_expand_where_they_can_and_the_margin_is_wider_elsewhere(monkeypatch, case):
    card = Card(monkeypatch, total=8, free=7)
    monkeypatch.setattr(sys, "platform", "win32" if case == "Windows" else "linux")
    card.maps_memory = case != "old driver"
    own = {"own": "max_split_size_mb:64", "own and expandable": "expandable_segments:True"}
    card.configure(own.get(case, ""))
    expandable = case in ("plain", "own and expandable")
    with allocator.limited(CARD, None) as budget:
        assert card.settings["expandable_segments"] == expandable
        assert budget.margin == (allocator.MARGIN if expandable else allocator.FRAGMENTED_MARGIN)
    assert card.settings["PYTORCH_CUDA_ALLOC_CONF"] == own.get(case, "")


_FREED = """
import torch
from uffc_fast.training.memory import allocator

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096

torch.empty(30 << 20, dtype=torch.uint8)  # from now on glibc keeps blocks up to this size
with allocator.limited(torch.device("cpu"), 8):
    before = resident()
    blocks = [torch.ones(16 << 20, dtype=torch.uint8) for _ in range(16)]
    del blocks[:-1]
    print((resident() - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_under_a_budget_the_cpu_gives_freed_tensors_back():
    assert int(subprocess.check_output([sys.executable, "-c", _FREED], cwd=ROOT)) < 32


@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("preset", ["uffc", "uffc-far"])
def test_nothing_runs_on_the_kernels_before_it_is_on_the_card(
    recipe, priors, monkeypatch, backend, preset
):
    """Networks are loaded and planned on the CPU, which a kernel back end refuses."""
    given = {f"model.{key}": item for key, item in priors.items()} if "far" in preset else {}
    config = resolve.from_scratch(recipe | given | {"preset": preset, "backend": backend})
    monkeypatch.setattr(availability, "load", lambda *_: None)
    with uf.use_backend(backend):
        built = networks.build(config)
        plan = memory.Planner(config, "bfloat16").fit(8 * GIB)
    assert built.resnet is not None and plan.total < 8 * GIB


def failing(monkeypatch, owner, name, error, calls):
    """Make the calls of those numbers fail."""
    real, count = getattr(owner, name), iter(range(10**6))

    def wrapper(*args):
        if next(count) in calls:
            raise error
        return real(*args)

    monkeypatch.setattr(owner, name, wrapper)


def saved(run):
    return tensors.read(run / checkpoint.CHECKPOINT)


@pytest.mark.parametrize("error", FULL_CARD)
def test_a_full_card_causes_a_retreat_and_changes_nothing(photos, tmp_path, monkeypatch, error):
    uf.train(photos, tmp_path / "plain", "tiny", **TOY)
    failing(monkeypatch, pixels, "l1", error, {2})
    failing(monkeypatch, Inpainting, "complete", error, {1})
    uf.train(photos, tmp_path / "run", "tiny", **TOY)
    (ours, header), (plain, expected) = saved(tmp_path / "run"), saved(tmp_path / "plain")
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    assert header["best"] == expected["best"] is not None


@pytest.mark.parametrize("error", FULL_CARD)
def test_a_validation_that_cannot_fit_costs_no_checkpoint(
    photos, tmp_path, monkeypatch, caplog, error
):
    failing(monkeypatch, Inpainting, "complete", error, range(10**6))
    uf.train(photos, tmp_path / "run", "tiny", **TOY | {"val_every": 2})
    assert saved(tmp_path / "run")[1]["step"] == 4 and "No validation at step 2" in caplog.text


def test_a_step_that_cannot_fit_saves_those_before_it(photos, tmp_path, monkeypatch):
    failing(monkeypatch, pixels, "l1", torch.OutOfMemoryError("full"), range(3, 10**6))
    with pytest.raises(uf.TrainingError, match="lower --size"):
        uf.train(photos, tmp_path / "run", "tiny", **TOY)
    assert saved(tmp_path / "run")[1]["step"] == 3


def test_other_errors_are_not_taken_for_a_full_card(photos, tmp_path, monkeypatch):
    failing(monkeypatch, pixels, "l1", RuntimeError("an illegal memory access"), {0})
    with pytest.raises(RuntimeError, match="illegal"):
        uf.train(photos, tmp_path / "run", "tiny", **TOY)

"""float16 by default, for as long as it gives float32's pictures."""

import pytest
import torch

from support import DEVICE, GPU, error, small_model
from uffc_fast.inference import runner
from uffc_fast.inference.guard import Guarded
from uffc_fast.inference.runner import Runner
from uffc_fast.ops import backends


def holed(side=32):
    mask = torch.zeros(2, 1, side, side)
    mask[:, :, :4, :4] = 1
    return torch.rand(2, 3, side, side), mask


class Precisions:
    """`half` is off by `drift` in the last image's hole. `calls` says what ran."""

    def __init__(self, drift):
        self.drift = drift
        self.guarded = Guarded(self.full, self.half)

    def full(self, image, mask):
        self.calls += "f"
        return image

    def half(self, image, mask):
        self.calls += "h"
        return torch.cat((image[:-1], torch.where(mask > 0, image + self.drift, image)[-1:]))

    def run(self, side=32):
        """What ran, and whether the result was float32's."""
        self.calls, (image, mask) = "", holed(side)
        is_exact = torch.equal(self.guarded(image, mask), image)
        return self.calls, is_exact


def test_it_is_used_once_it_has_come_within_50_decibels_at_that_scale(monkeypatch):
    model = Precisions(drift=0.003)  # 50.5 dB
    assert [model.run() for _ in range(3)] == [("f", True), ("hf", True), ("h", False)]
    assert [model.run(side=128) for _ in range(2)] == [("hf", True), ("h", False)]
    monkeypatch.setattr(backends, "kernel_key", lambda: "other kernels")
    assert model.run() == ("hf", True)


@pytest.mark.parametrize("drift", [0.0033, torch.nan, torch.inf])  # 49.6 dB
def test_one_poor_hole_ends_it(drift):
    model = Precisions(drift)
    assert [model.run() for _ in range(3)] == [("f", True), ("hf", True), ("f", True)]


def test_a_picture_that_overflows_is_done_again():
    model = Precisions(drift=0.001)
    model.run(), model.run()
    model.drift = torch.nan
    assert model.run() == ("hf", True)
    model.drift = 0.001
    assert model.run() == ("h", False)


@pytest.mark.parametrize(("gain", "takes_half"), [(1, True), (1e6, False)])
def test_a_model_that_overflows_float16_still_fills(monkeypatch, gain, takes_half):
    if not GPU:
        monkeypatch.setattr(runner, "_gains_by_float16", lambda _: True)
    model = small_model("tiny-lama").to(DEVICE)
    with torch.no_grad():
        model.encoder.stages[0].norm.weight *= gain
        model.encoder.stages[1].conv.weight /= gain
    image, mask = holed()
    fill = Runner(model, pack=True)
    first, second, third = (fill(image, mask[:, 0] > 0) for _ in range(3))
    assert torch.equal(first, second) and error(third, first) < 1e-3
    assert torch.equal(third, first) != takes_half


def test_a_batch_is_filled_as_its_pictures_are():
    fill, (image, mask) = Runner(small_model().to(DEVICE), "float32", pack=True), holed(37)
    holes = mask[:, 0] > 0
    assert error(fill(image, holes), torch.stack([*map(fill, image, holes)])) < 1e-3

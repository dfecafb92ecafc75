"""Faults are planted in the package, and the benchmarks' check has to name them."""

import functools

import pytest
import torch

from bench.speed import agreement, case, inference, modules, steps
from bench.speed.case import Options, Shape
from uffc_fast.inference.runner import Runner
from uffc_fast.ops import backends, uffc
from uffc_fast.training.tasks.inpainting import Inpainting

_CASES = {
    "unit": (modules.unit, Shape(2, 8, 8)),
    "block": (modules.block, Shape(2, 8, 8)),
    "generator": (modules.generator, Shape(2, 32, 32)),
    "aggregation": (modules.aggregation, Shape(1, 32, 32)),
    "step": (functools.partial(steps.step, preset="uffc"), Shape(2, 32, 32)),
    "inference": (inference.inference, Shape(1, 64, 64)),
}
_CASES |= {
    name: (functools.partial(modules.primitive, name=name), Shape(2, 8, 8))
    for name in modules.PRIMITIVES
}
_UNIT_GRADIENTS = ["input 0", "position", "range_weight", "inverse_weight", "skip_logit"]


@functools.cache
def _calibrated(name, precision):
    make, shape = _CASES[name]
    torch.manual_seed(0)
    built = make(Options(precision, small=True), shape)
    with agreement.true_float32():
        exact = built.exact()
    return built, agreement.Yardstick(exact, built.rounded(), precision)


def _checker(name, precision="bfloat16", path="torch"):
    """Call it before planting a fault; what it returns names the wrong tensors."""
    built, yardstick = _calibrated(name, precision)

    def wrong():
        findings = yardstick.findings(built.paths[path]().results())
        return {f.tensor.removeprefix("scale of ") for f in findings if f.excess > 1}

    return wrong


def _spoil(monkeypatch, owner, name, change):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(right(*args, **kwargs)))


def _scaling(index, factor):
    return lambda results: [t * factor if i == index else t for i, t in enumerate(results)]


@pytest.mark.parametrize("name", _CASES)
def test_right_paths_pass(name):
    built, yardstick = _calibrated(name, "bfloat16")
    for path in built.paths:
        assert not _checker(name, path=path)(), path
    assert 2 * len(yardstick.blind_spots()) <= len(yardstick)  # or the run would fail


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("name", ["block", "inference"])
def test_right_paths_pass_in_other_precisions(name, precision):
    assert not _checker(name, precision)()


@pytest.mark.parametrize("factor", [torch.nan, 0.0, 1.3])
@pytest.mark.parametrize("index", range(len(_UNIT_GRADIENTS)))
def test_each_of_the_units_gradients_is_checked(monkeypatch, index, factor):
    wrong = _checker("unit")
    _spoil(monkeypatch, uffc, "_unit_backward", _scaling(index, factor))
    assert wrong() == {f"gradient of {_UNIT_GRADIENTS[index]}"}


@pytest.mark.parametrize("factor", [torch.nan, 0.0, 2.0])
@pytest.mark.parametrize("name", ["block", "generator", "step"])
def test_a_wrong_weight_gradient_shows_in_larger_cases(monkeypatch, name, factor):
    wrong = _checker(name)
    _spoil(monkeypatch, uffc, "_unit_backward", _scaling(3, factor))
    assert any(tensor.endswith("inverse_weight") for tensor in wrong())


def test_the_aggregations_gradient_is_checked(monkeypatch):
    wrong = _checker("aggregation")
    _spoil(monkeypatch, modules.ops, "aggregate", lambda out: 1.1 * out - 0.1 * out.detach())
    assert "gradient of input 0" in wrong()


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("convolve_backward", 1),
        ("convolve_backward", 2),
        ("batch_norm_relu", 2),
        ("convolve_with_signs", 1),
    ],
)
def test_a_primitives_later_results_are_checked(monkeypatch, name, index):
    wrong = _checker(name)
    _spoil(
        monkeypatch,
        backends.primitives(torch.empty(0, device=case.DEVICE), "torch"),
        name,
        _scaling(index, 0),
    )
    assert wrong() == {f"result {index}"}


def test_a_step_that_skips_r1_is_caught(monkeypatch):
    wrong = _checker("step")
    _spoil(monkeypatch, Inpainting, "phase", lambda phase: phase._replace(r1=False))
    assert {"r1", "gradient of discriminator.model1.0.weight"} <= wrong()


def test_a_wrong_loss_is_caught(monkeypatch):
    wrong = _checker("step")
    _spoil(monkeypatch, Inpainting, "backward", lambda t: t | {"resnet": 1.2 * t["resnet"]})
    assert wrong() == {"resnet"}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("paint", ["grey", "its own mean", "less contrast"])
def test_a_flat_hole_is_caught(monkeypatch, precision, paint):
    wrong, right = _checker("inference", precision), Runner.__call__

    def painted(runner, image, hole):
        picture = right(runner, image, hole)
        mean = picture[:, hole].mean(1)[:, None, None]
        fills = {"grey": 0.5, "its own mean": mean, "less contrast": picture.lerp(mean, 0.2)}
        return torch.where(hole, fills[paint], picture)

    monkeypatch.setattr(Runner, "__call__", painted)
    assert "the hole's detail" in wrong()


def test_a_changed_known_pixel_is_caught(monkeypatch):
    wrong = _checker("inference")
    _spoil(monkeypatch, Runner, "__call__", lambda picture: picture.bfloat16().float())
    assert wrong() == {"changed known pixels"}


@pytest.mark.parametrize("works", [True, False])
def test_a_graph_is_judged_by_what_its_replay_writes(monkeypatch, works):
    class Recorder:
        def __init__(self, device):
            pass

        def record(self, work):
            outputs = work()
            return lambda: works and outputs["x"].copy_(work()["x"]), outputs

    monkeypatch.setattr(case, "Recorder", Recorder)
    exact = {"x": torch.arange(20.0)}
    yardstick = agreement.Yardstick(exact, [exact], "float32")
    path = case.stateless(lambda: {"x": torch.arange(20.0)}, graphs=True)
    assert (yardstick.findings(path.results())[0].excess <= 1) == works


def test_a_broken_yardstick_passes_nothing():
    exact = {"x": torch.ones(20)}
    yardstick = agreement.Yardstick(exact, [exact, {"x": exact["x"] * torch.nan}], "float32")
    assert yardstick.findings(exact)[0].excess > 1


def test_draws_differ_and_leave_the_weights_as_they_were():
    weight = torch.randn(100, device=case.DEVICE)
    before = weight.clone()
    drawn = list(agreement.draws(lambda: {"w": weight.bfloat16()}, [weight], "bfloat16"))
    assert torch.equal(weight, before) and torch.equal(drawn[0]["w"], before.bfloat16())
    assert not torch.equal(drawn[1]["w"], drawn[2]["w"])

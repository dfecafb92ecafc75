"""When graphs are captured and what goes through them. test_gpu.py has the real ones."""

import pytest
import torch
from stand_in import Recorder

import uffc_fast as uf
from uffc_fast.data.batches import Batch
from uffc_fast.graphs import Graphed
from uffc_fast.ops.backends import auto, selection
from uffc_fast.training.config import resolve
from uffc_fast.training.tasks import networks
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.training.trainer import Trainer


@pytest.fixture(autouse=True)
def workload(monkeypatch):
    monkeypatch.setattr(auto, "_LONGEST_GAP", 0)
    monkeypatch.setattr(selection, "_workload", auto.Workload())
    return selection._workload


def test_graphed_steps_equal_eager_ones_with_pixels_that_are_not_valid(recipe, monkeypatch):
    config = resolve.from_scratch(recipe | {"preset": "tiny"})
    ours, plain = (
        Inpainting(config, torch.device("cpu"), networks.build(config)) for _ in range(2)
    )
    graphed, eager = Trainer(ours, graphs=True), Trainer(plain)
    recorder = Recorder(
        monkeypatch, [*graphed.optimiser.state().values(), graphed.optimiser.bad_steps]
    )
    for step in range(6):
        mask, valid = torch.rand(2, 2, 1, 32, 32) > 0.5
        batch = Batch(torch.rand(2, 3, 32, 32), mask, valid)
        torch.testing.assert_close(
            graphed.step(batch, step), eager.step(batch, step), rtol=0, atol=0
        )
    assert (recorder.captures, recorder.replays) == (1, 3)


def test_a_graph_is_captured_again_when_other_kernels_come_into_use(monkeypatch, workload):
    recorder, graphed = Recorder(monkeypatch), Graphed(lambda x, _: x + 1, patience=2)

    def replays_in_three_calls():
        before = recorder.replays
        assert [float(graphed(torch.tensor(float(i)))) for i in range(3)] == [1, 2, 3]
        return recorder.replays - before

    assert (replays_in_three_calls(), replays_in_three_calls()) == (1, 3)
    workload.seconds = auto.TRY_AFTER
    assert (replays_in_three_calls(), replays_in_three_calls()) == (1, 3)
    with uf.use_backend("reference"):
        assert replays_in_three_calls() == 1


def test_a_failed_capture_is_said_once_and_the_work_goes_on(monkeypatch, caplog):
    Recorder(monkeypatch).failure = RuntimeError("operation not permitted when capturing")
    graphed = Graphed(lambda x, _: x + 1, patience=0)
    assert [float(graphed(torch.tensor(float(i)))) for i in range(3)] == [1, 2, 3]
    assert caplog.text.count("without CUDA graphs") == 1

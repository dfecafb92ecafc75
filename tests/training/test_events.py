"""Our event files, as TensorBoard itself reads them."""

import math

import pytest

import uffc_fast as uf
from support import TOY, logged
from uffc_fast.training.events import EventWriter


def curve(folder, tag):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reading.EventAccumulator(str(folder)).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def write(folder, tag, points, purge_step=1):
    writer = EventWriter(folder, purge_step)
    for step, number in points:
        writer.add_scalar(tag, number, step)
    writer.close()


@pytest.mark.parametrize("tag", ["l1", "é" * 100], ids=["short", "long"])
def test_tensorboard_reads_what_was_written(tmp_path, tag):
    points = [(1, 0.5), (127, -2), (128, math.inf), (2**40, 0)]
    write(tmp_path, tag, [*points, (2**41, 1e300), (2**42, math.nan)])
    *read, too_large, (_, nan) = curve(tmp_path, tag)
    assert read == points and too_large == (2**41, math.inf) and math.isnan(nan)


def test_a_resumed_run_hides_what_came_after_its_checkpoint(tmp_path):
    write(tmp_path, "l1", [(1, 1), (2, 1), (3, 1)])
    write(tmp_path, "l1", [(2, 5)], purge_step=2)
    assert curve(tmp_path, "l1") == [(1, 1), (2, 5)]


def test_a_runs_events_equal_its_log(photos, tmp_path):
    run = tmp_path / "run"
    uf.train(photos, run, "tiny", **TOY)
    assert dict(curve(run / "tensorboard", "lr")) == pytest.approx(logged(run, "lr"))

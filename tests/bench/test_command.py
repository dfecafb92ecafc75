"""`python -m bench`, on stand-in cases and a stand-in clock and card."""

import functools
import gc
import logging
import weakref

import pytest
import torch

from bench.__main__ import main
from bench.speed import measure, report, run, suites
from bench.speed.case import Case, Options, Path, Shape

_RIGHT = {"output": torch.arange(20.0), "gradient": torch.ones(20)}


@pytest.fixture(autouse=True)
def _no_timing(monkeypatch):
    """A stand-in's call returns the seconds that it is to have taken."""
    monkeypatch.setattr(measure, "seconds", lambda call, repeats=1: call() or 1.0)
    monkeypatch.setattr(measure, "ceilings", lambda: {"float32": 1, run.HALF: 1, "bytes": 1})
    monkeypatch.setattr(measure, "watts", lambda call: None)


def _path(seconds, results=_RIGHT, **more):
    return lambda: Path(lambda: seconds, lambda: results, **({"graphs": False} | more))


def _entry(paths, title="unit", batch=16, exact=lambda shape: _RIGHT, rounded=_RIGHT):
    def make(options, shape):
        return Case(paths, exact=functools.partial(exact, shape), rounded=lambda: [rounded])

    return suites.Entry(title, make, Shape(batch, 8, 8), Options("float32"))


def _run(monkeypatch, out, entries, *arguments):
    monkeypatch.setattr(suites, "entries", lambda *_: entries)
    monkeypatch.setattr(report, "plot", lambda *_: None)
    return main(["--out", str(out), "--modes=", *arguments]), report.read(out)


def test_rows_charge_r1_its_share_and_take_the_best_stock(monkeypatch, tmp_path):
    paths = {
        "published": _path(8.0),
        "stock-eager": _path(5.0),
        "torch": _path(3.0),
        "auto": _path(1.0, r1_call=lambda: 17.0, r1_every=16),
        "stock-default": _path(4.0),
    }
    status, records = _run(monkeypatch, tmp_path, [_entry(paths)])
    assert status == 0 and "torch" in records[0]["versions"] and records[0]["device"]
    assert report.rows(records) == [
        ("unit 16x8x8 float32", 2000.0, 4000.0, 2.0, 4.0, "auto against stock-default")
    ]


def test_failures_are_named_and_stop_nothing_else(monkeypatch, tmp_path, capsys):
    def crash():
        logging.getLogger("uffc_fast").warning("about to go wrong")
        raise RuntimeError("no kernel image")

    paths = {
        "stock-eager": _path(2.0),
        "triton": crash,
        "auto": _path(1.0, _RIGHT | {"gradient": torch.full((20,), 1.5)}),
    }
    entries = [_entry(paths), _entry({"torch": _path(1.0)}, "block")]
    status, (bad, good) = _run(monkeypatch, tmp_path, entries)
    assert status == 1 and report.failed(bad) and not report.failed(good)
    (finding,) = bad["paths"]["auto"]["disagreements"]
    assert finding["tensor"] == "gradient" and finding["error"] == pytest.approx(0.5)
    row = report.rows([bad])[0]
    assert row.ours_ms == 1000 and row.times_stock is None and "FAILED: triton, auto" in row.note
    printed = capsys.readouterr().out
    for text in ("gradient: error 5.0e-01, stock's 0", "no kernel image", "about to go wrong"):
        assert text in printed


def test_a_check_that_zeros_would_pass_fails_the_run(monkeypatch, tmp_path):
    zeros = {name: 0 * tensor for name, tensor in _RIGHT.items()}
    entry = _entry({"torch": _path(1.0, zeros)}, rounded=zeros)
    status, (record,) = _run(monkeypatch, tmp_path, [entry])
    assert status == 1 and record["blind_spots"] == list(_RIGHT)


def test_cudnn_tries_its_algorithms_for_every_shape_that_is_timed(monkeypatch, tmp_path):
    seen = []

    def look():
        seen.append(torch.backends.cudnn.benchmark)
        return _RIGHT

    path = Path(lambda: look() and 1.0, look, graphs=False)
    case = Case({"torch": lambda: path}, lambda: _RIGHT, lambda: [look()], counted=lambda: path)
    entry = suites.Entry("unit", lambda *_: case, Shape(1, 8, 8), Options("float32"))
    assert _run(monkeypatch, tmp_path, [entry])[0] == 0
    assert seen and all(seen)


def test_a_path_is_checked_once_it_is_a_graph(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    calls = []

    def call():
        calls.append(None)
        if len(calls) > 8:
            torch.cuda.CUDAGraph.replay(None)

    late = Path(call, lambda: _RIGHT if len(calls) <= 8 else {}, graphs=True)
    entry = _entry({"auto": lambda: late, "torch": _path(1.0, graphs=True)})
    paths = _run(monkeypatch, tmp_path, [entry])[1][0]["paths"]
    assert paths["auto"]["graphed"] and len(paths["auto"]["disagreements"]) == 2
    assert "without its CUDA graph" in paths["torch"]["error"]


def test_a_small_card_gets_a_smaller_batch_and_one_path_at_a_time(monkeypatch, tmp_path):
    alive, batches = weakref.WeakSet(), []

    def exact(shape):
        batches.append(shape.batch)
        if shape.batch > 8:
            raise torch.OutOfMemoryError
        return _RIGHT

    def lonely():
        gc.collect()
        assert not alive
        alive.add(path := _path(1.0)())
        return path

    monkeypatch.setattr(measure.Peak, "bytes", lambda _: batches[-1])
    monkeypatch.setattr(measure, "room", lambda: 7)
    entry = _entry({"stock-eager": lonely, "auto": lonely}, exact=exact)
    status, (record,) = _run(monkeypatch, tmp_path, [entry])
    assert status == 0 and record["case"] == "unit 4x8x8 float32"
    assert record["order"] == "one after another" and record["batch_reduced_from"] == 16

    monkeypatch.setattr(measure, "room", lambda: 1)
    status, records = _run(monkeypatch, tmp_path / "tiny card", [entry])
    assert status == 0 and "does not fit" in report.rows(records)[0].note


def test_ones_own_shape_and_paths(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(measure, "seconds", lambda call, repeats=1: 1.0)
    arguments = ["unit", "-k", "not k1", "--shape", "3x5x7", "--channels", "4", "--modes="]
    arguments += ["--precision", "float32", "--paths", "stock-*,torch", "--torch-trace"]
    assert main([*arguments, "--out", str(tmp_path)]) == 0
    (record,) = report.read(tmp_path)
    assert record["case"] == "unit 3x5x7 4 channels float32" and record["tensors_checked"] == 6
    assert list(record["paths"]) == ["stock-eager", "torch"]
    assert (tmp_path / "speed.png").exists() and len(list(tmp_path.glob("*.trace.json"))) == 2
    assert "[1/1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "suites_listed"),
    [
        ("headline", {"unit", "step", "inference"}),
        ("unit or block", {"unit", "block"}),
        ("headline and not (unit or uffc)", {"inference"}),
    ],
)
def test_choosing(capsys, words, suites_listed):
    assert main(["--list", "-k", words]) == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} == suites_listed


@pytest.mark.parametrize(
    "arguments",
    [
        ["units"],
        ["-k", "unit or"],
        ["-k", "unit (block)"],
        ["-k", "absent"],
        ["--shape", "32"],
        ["--rounds", "0"],
        ["--modes", "fastest"],
    ],
)
def test_bad_arguments_are_refused(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["--list", *arguments])
    assert len(capsys.readouterr().err.splitlines()) == 2


def test_an_out_that_is_a_file_is_refused(tmp_path, capsys):
    (tmp_path / "taken").touch()
    with pytest.raises(SystemExit, match="2"):
        main(["loader", "--small", "--out", str(tmp_path / "taken")])
    assert "taken is not a writable folder" in capsys.readouterr().err


def test_a_shape_that_the_unit_refuses_gets_no_traceback(tmp_path, capsys):
    assert main(["unit", "--shape", "1x1x1", "--modes=", "--out", str(tmp_path)]) == 1
    printed = capsys.readouterr()
    assert "size >= (3, 4)" in printed.out and "Traceback" not in printed.err


def test_the_help_is_short(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert len(capsys.readouterr().out.splitlines()) < 50


def test_timing_nothing_is_a_failure(tmp_path, capsys):
    words = ["unit", "-k", "headline", "--small", "--modes=", "--paths=nope", f"--out={tmp_path}"]
    assert main(words) == 1 and "its paths are published" in capsys.readouterr().out

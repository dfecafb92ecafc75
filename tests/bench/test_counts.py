"""The counts that docs/cost.md states are promises, held to the digit."""

import pytest

from bench import counts
from bench.cost.tables import PAGE
from uffc_fast.ops import batchnorm, frozen

pytest.importorskip("triton")


def stated(backend, precision):
    """The manual's column for a back end, by the row's name."""
    (table,) = (
        block
        for block in PAGE.read_text(encoding="utf-8").split("\n\n")
        if block.startswith("| For one 256 px image")
    )
    header, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines())
    return {row[0]: row[header.index(f"`{backend}`, {precision}")] for row in rows}


def broken_promises(backend, precision="bfloat16"):
    found, promised = counts.column(backend, precision), stated(backend, precision)
    assert found.keys() == promised.keys()
    return {name: (found[name], promised[name]) for name in found if found[name] != promised[name]}


@pytest.mark.parametrize(("backend", "precision"), counts.COLUMNS)
def test_the_manual_states_the_counts(backend, precision):
    assert not broken_promises(backend, precision), "`python -m bench.counts` prints the new table"


@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_the_manual_states_the_launches_of_the_direct_products(backend):
    one = counts.unit_launches(backend, "bfloat16", batch=1)
    assert f"in {one['forward']} + {one['backward']} launches" in PAGE.read_text(encoding="utf-8")


def test_one_more_launch_is_caught(monkeypatch):
    forward = counts.uf.UnbiasedFourierUnit.forward
    monkeypatch.setattr(
        counts.uf.UnbiasedFourierUnit, "forward", lambda unit, x: forward(unit, x).clone()
    )
    assert set(broken_promises("triton")) == {
        "the unit's launches, forward + backward",
        "MiB that the unit moves, at batch 16",
    }


def test_more_memory_is_caught(monkeypatch):
    """The generator keeps its ReLUs' outputs, and the ResNet its activations, as stock does."""
    monkeypatch.setattr(batchnorm, "Origin", lambda *_: None)
    monkeypatch.setattr(frozen, "uses_reference", lambda: True)
    assert set(broken_promises("triton")) == {"by the generator", "by the frozen ResNet"}


def test_help_is_printed_in_place_of_the_counts(capsys):
    with pytest.raises(SystemExit, match="0"):
        counts.main(["--help"])
    assert capsys.readouterr().out.startswith("usage: python -m bench.counts")

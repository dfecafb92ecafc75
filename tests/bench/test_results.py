"""The manual's timings are the committed rows."""

import pytest

from bench.speed import report
from support import ROOT

RESULTS = ROOT / "bench" / "results"


@pytest.mark.parametrize("machine", ["h100", "zen5"])
def test_the_manual_quotes_the_committed_timings(machine):
    records = report.read(RESULTS / machine)
    assert records and all(record["device"] and record["versions"] for record in records)
    table, _, _legend = report.table(report.rows(records)).partition("\n\n")
    assert table in (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")

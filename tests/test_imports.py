"""Imports run one way, those inside functions too. pyproject.toml has the contracts."""

import subprocess
import sys

import pytest

from support import ROOT


def test_imports_run_one_way():
    pytest.importorskip("importlinter")
    # In a process of its own, since it reconfigures logging.
    code = (
        "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr

"""Writing a file whole or not at all."""

import signal
import subprocess
import sys

import pytest

from support import ROOT

KILLED_WHILE_WRITING = """
import pathlib, signal, sys
from uffc_fast.files import atomic_write

number = int(sys.argv[2])
signal.signal(number, signal.SIG_DFL)
with atomic_write(pathlib.Path(sys.argv[1])) as temporary:
    temporary.write_text("half")
    signal.raise_signal(number)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_write_that_is_terminated_leaves_nothing(tmp_path, number):
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path / "file", str(int(number))]
    assert subprocess.run(command, cwd=ROOT, check=False).returncode == 128 + number
    assert not list(tmp_path.iterdir())

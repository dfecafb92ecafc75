"""Reading ahead."""

import subprocess
import sys
import threading

import pytest

import uffc_fast as uf
from support import ROOT, TOY
from uffc_fast.data.batches import PhotoBatches
from uffc_fast.training import checkpoint
from uffc_fast.weights import tensors


def test_a_failed_worker_saves_the_run_and_leaves_nothing_running(photos, tmp_path, monkeypatch):
    real = PhotoBatches.__getitem__

    def read(self, step):
        if step == 3:
            raise OSError("No space left on device")
        return real(self, step)

    monkeypatch.setattr(PhotoBatches, "__getitem__", read)
    with pytest.raises(OSError, match="No space left"):
        uf.train(photos, tmp_path / "run", "tiny", **TOY | {"workers": 2, "steps": 10**6})
    assert tensors.read(tmp_path / "run" / checkpoint.CHECKPOINT)[1]["step"] == 3
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("loader")]


def test_a_script_needs_no_main_guard_where_processes_are_spawned(photos, tmp_path):
    settings = TOY | {"workers": 2}
    (tmp_path / "script.py").write_text(
        f"import multiprocessing, sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "multiprocessing.set_start_method('spawn', force=True)\n"
        "import uffc_fast as uf\n"
        f"uf.train('photos', 'run', 'tiny', **{settings})\n"
    )
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "script.py"], cwd=tmp_path, check=True
    )
    assert tensors.read(tmp_path / "run" / checkpoint.CHECKPOINT)[1]["step"] == TOY["steps"]

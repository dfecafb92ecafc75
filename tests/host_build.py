"""Builds csrc/ for the CPU. Builds are kept, by their sources' hash, for other test processes."""

import hashlib
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from filelock import FileLock

from support import ROOT


def build(flags="-O2"):
    sources = [ROOT / "CMakeLists.txt", *sorted((ROOT / "csrc").rglob("*.*"))]
    digest = hashlib.sha256(repr((flags, sys.version, [s.read_bytes() for s in sources])).encode())
    folder = ROOT / "build" / f"host-{digest.hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"), tempfile.TemporaryDirectory() as scratch:
        if not any(folder.glob("_cuda*")):
            options = {
                "UFFC_HOST": "ON",
                "CMAKE_CXX_FLAGS": flags,
                "CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder,
                "Python_EXECUTABLE": sys.executable,
                "pybind11_DIR": pybind11.get_cmake_dir(),
            }
            defines = [f"-D{name}={value}" for name, value in options.items()]
            subprocess.run(["cmake", "-S", ROOT, "-B", scratch, "-GNinja", *defines], check=True)
            subprocess.run(["cmake", "--build", scratch], check=True)
    return next(folder.glob("_cuda*"))


def load(path: Path):
    spec = importlib.util.spec_from_file_location("_cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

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


def build(flags="-O2", architecture=80):
    sources = [ROOT / "CMakeLists.txt", *sorted((ROOT / "csrc").rglob("*.*"))]
    recipe = (flags, architecture, sys.version, [source.read_bytes() for source in sources])
    digest = hashlib.sha256(repr(recipe).encode())
    folder = ROOT / "build" / f"host-{digest.hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"), tempfile.TemporaryDirectory() as scratch:
        if not any(folder.glob("_cuda*")):
            options = {
                "UFFC_HOST": architecture,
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
    # Named for its build, since pybind11 hands back any module that it has made under one name.
    spec = importlib.util.spec_from_file_location(f"{Path(path).parent.name}._cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

"""Builds the CUDA extension where nvcc exists, and the CPU's passes where a C++ compiler does.

Both are optional. UFFC_REQUIRE_CUDA=1 makes any failure of the first fatal.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

REQUIRED = os.environ.get("UFFC_REQUIRE_CUDA", "0") not in ("", "0")


def find_packages() -> list[str]:
    """Every folder of the package, and of kernels/, which an sdist holds without its symlink."""
    packages = []
    for name, folder in (("uffc_fast", "uffc_fast"), ("uffc_fast.kernels", "kernels")):
        inside = find_namespace_packages(folder, exclude=["*__pycache__"])
        packages += [name, *(f"{name}.{child}" for child in inside)]
    return sorted(set(packages))


def find_nvcc() -> str | None:
    """The path of nvcc: at CUDACXX if that is set, or else on the PATH or in CUDA_HOME."""
    if named := os.environ.get("CUDACXX"):
        return shutil.which(named)
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which("nvcc", path=str(Path(home, "bin")))


def cpu_extensions() -> list[Extension]:
    """csrc/cpu, once for each width of vector. The package loads the one that suits its CPU."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return []
    from pybind11.setup_helpers import Pybind11Extension

    return [
        Pybind11Extension(
            f"uffc_fast._cpu_{name}",
            ["csrc/cpu/module.cpp"],
            depends=sorted(map(str, Path("csrc/cpu").glob("*.h"))),
            define_macros=[("UFFC_MODULE", f"_cpu_{name}")],
            extra_compile_args=["-O3", "-w", "-fopenmp", "-mfma", flag],
            extra_link_args=["-fopenmp"],
            cxx_std=17,
            optional=True,
        )
        for name, flag in (("avx2", "-mavx2"), ("avx512", "-mavx512bf16"))
    ]


class CMakeBuild(build_ext):
    """Hands the CUDA extension to CMake."""

    def build_extension(self, ext: Extension) -> None:
        """Build `ext`. Raises `CompileError` if nvcc is missing or the build fails."""
        if ext.sources:
            return super().build_extension(ext)
        nvcc = find_nvcc()
        if nvcc is None:
            raise CompileError("nvcc is not on the PATH, in CUDA_HOME or at CUDACXX")
        import pybind11

        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CUDA_COMPILER": nvcc,
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": target.parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        if architectures := os.environ.get("UFFC_ARCHITECTURES"):
            settings["UFFC_ARCHITECTURES"] = architectures
        options = [f"-D{name}={setting}" for name, setting in settings.items()]
        # A fresh folder each time: CMake's cache would name the tools of an isolated build that
        # pip has since deleted.
        with tempfile.TemporaryDirectory() as folder:
            source = str(Path(__file__).resolve().parent)
            configure = ["cmake", "-S", source, "-B", folder, "-GNinja", *options]
            try:
                subprocess.run(configure, check=True)
                subprocess.run(["cmake", "--build", folder], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                raise CompileError(f"the CUDA extension did not build: {error}") from error


wanted = REQUIRED or find_nvcc() is not None
cuda = [Extension("uffc_fast._cuda", [], optional=not REQUIRED)] if wanted else []
setup(
    packages=find_packages(),
    ext_modules=cuda + cpu_extensions(),
    cmdclass={"build_ext": CMakeBuild},
)

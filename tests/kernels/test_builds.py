"""The kernels compiled for real cards, and the CUDA source under AddressSanitizer."""

import os
import subprocess
import sys

import pytest

from support import GPU, ROOT

pytestmark = pytest.mark.skipif(GPU, reason="stands in for a GPU")


@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 120])
def test_every_kernel_suits_the_card(architecture):
    pytest.importorskip("triton")
    result = subprocess.run(
        [sys.executable, "-m", "bench.resources", str(architecture)],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for name in ("_gather_product", "_weight_product", "_to_planes", "_backward", "_gate"):
        assert f"{name} bf16" in result.stdout


def test_cuda_source_under_address_sanitizer():
    import host_build

    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "UFFC_TEST_EXTENSION": str(host_build.build("-O1 -fsanitize=address")),
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    tests = ["tests/kernels/test_primitives.py", "-k", "test_convolution and cuda"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", *tests],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "9 passed" in result.stdout

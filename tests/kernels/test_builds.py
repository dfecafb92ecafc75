"""The kernels compiled for real cards, and the CUDA source under AddressSanitizer."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support import GPU, ROOT

pytestmark = pytest.mark.skipif(GPU, reason="stands in for a GPU")
every_card = pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 120])


@pytest.fixture
def resources():
    pytest.importorskip("triton")
    from bench import resources

    return resources


def run_resources(*args):
    return subprocess.run(
        [sys.executable, "-m", "bench.resources", *map(str, args)],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        check=False,
    )


def need_nvcc():
    if shutil.which("nvcc"):
        return
    reason = "the .cu files were not compiled: nvcc is not on the PATH"
    if os.environ.get("CI") == "true" or os.environ.get("UFFC_REQUIRE_CUDA", "0") not in ("", "0"):
        pytest.fail(reason)
    pytest.skip(reason)


@every_card
def test_every_triton_kernel_suits_the_card(resources, architecture):
    result = run_resources(architecture, "--only", "triton")
    assert result.returncode == 0, result.stdout + result.stderr
    half = "bf16" if architecture >= 80 else "fp16"
    for name in ("to_planes", "_backward", "_epilogue", "_reflect", "_from_image"):
        assert f" {name} {half}" in result.stdout
    for name in ("_gather_product", "_weight_product", "_linear_product"):
        assert (f" {name} {half}" in result.stdout) == (architecture >= 80)


@every_card
def test_every_cuda_kernel_suits_the_card(resources, architecture):
    need_nvcc()
    result = run_resources(architecture, "--only", "cuda")
    assert result.returncode == 0, result.stdout + result.stderr
    for kind in ("fp16", "bf16", "tf32", "fp32") if architecture >= 80 else ("fp16",):
        assert result.stdout.count(f"gather_product.cu {kind}") == 2  # the two tilings
        assert result.stdout.count(f"weight_product.cu {kind}") == 1


def test_the_command_does_not_pass_without_nvcc(resources, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["resources", "86"])
    monkeypatch.setattr(resources, "triton_usage", lambda *_: [])
    assert resources.main() == resources.INCOMPLETE != 0
    assert "NOT checked: nvcc" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("environment", "outcome"),
    [
        ({}, pytest.skip.Exception),
        ({"CI": "true"}, pytest.fail.Exception),
        ({"UFFC_REQUIRE_CUDA": "1"}, pytest.fail.Exception),
    ],
)
def test_the_test_does_not_pass_without_nvcc(monkeypatch, tmp_path, environment, outcome):
    bare = {"PATH": str(tmp_path), "CI": "", "UFFC_REQUIRE_CUDA": ""}
    for name, setting in (bare | environment).items():
        monkeypatch.setenv(name, setting)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="nvcc") as raised:
        test_every_cuda_kernel_suits_the_card(None, 86)
    assert raised.type is outcome


@pytest.mark.parametrize(
    ("loop", "faults"),
    [
        ("ld.global.nc.v4 mma.sync", []),
        ("mma.sync ld.global.nc.v4", ["no pipelining"]),
        ("mma.sync", ["no pipelining"]),
    ],
)
def test_sm75_must_load_before_it_multiplies(resources, loop, faults):
    ptx = f"ld.global.nc.v4 st.shared.v4 bar.sync {loop}"
    assert resources.Usage("weight_product.cu fp16", 128, 0, 32768, ptx).faults(75) == faults


@pytest.mark.parametrize(
    ("architecture", "file", "least"), [(80, "test_primitives.py", 13), (75, "test_sm75.py", 15)]
)
def test_cuda_source_under_address_sanitizer(architecture, file, least):
    import host_build

    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "UFFC_TEST_EXTENSION": str(host_build.build("-O1 -fsanitize=address", architecture)),
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    tests = [f"tests/kernels/{file}", "-k", "(test_convolution or test_epilogues) and cuda"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", *tests],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= least

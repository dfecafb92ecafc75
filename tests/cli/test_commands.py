import os
import subprocess
import sys
import tarfile
import zipfile

import pytest

import uffc_fast as uf
from support import ROOT, TOY, as_flags, uffc


def test_help_does_not_import_torch():
    code = "import sys, uffc_fast.cli; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_version(capsys):
    assert uffc("--version") == 0
    assert capsys.readouterr().out == f"uffc {uf.__version__}\n"


def test_dir_shows_the_public_names_and_nothing_else():
    assert dir(uf) == sorted(uf.__all__)
    assert {"inpaint", "load"} <= set(dir(uf))
    assert all(callable(getattr(uf, name)) for name in dir(uf))


def test_doctor_says_what_is_in_use(capsys):
    assert uffc("doctor", "--device", "cpu") == 0
    assert "uses torch, since no kernel runs natively" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--preset", "tinny"], "did you mean 'tiny'"),
        (["--set", "lr"], "key=value"),
        (["--set", "out=x"], "unknown setting 'out'"),
        (["--config", "absent.yaml"], "No such file"),
        (["--init", "absent.ckpt"], "no such file"),
        (["--device", "gpu"], "cannot use device"),
        (["--preset", "tiny", "--set", "loss.l1=0"], "nothing to train on"),
        (["--preset", "tiny", "--val", "absent"], "absent is not a folder"),
    ],
)
def test_bad_input_is_one_line(photos, tmp_path, arguments, message):
    result = uffc("train", photos, "--out", tmp_path / "run", *arguments)
    assert result.startswith("Error: ") and message in result


def test_plan_prints_parts_that_add_up(capsys):
    assert uffc("plan", "--preset", "tiny", "--size", 512, "--batch", 2) == 0
    *parts, total = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[3:])
    assert len(parts) == 6 and sum(parts) == pytest.approx(total, abs=0.03)


def test_a_wheel_from_the_sdist_works_outside_the_checkout_with_no_nvcc(photos, tmp_path):
    environment = os.environ | {
        "CUDACXX": "no-such-nvcc",
        "UFFC_REQUIRE_CUDA": "0",
        "PYTHONPATH": "",
    }

    def python(*arguments, folder=tmp_path, **more):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=environment | more,
            capture_output=True,
            text=True,
            check=False,
        )

    assert python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT).returncode == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    ours = {p.relative_to(ROOT) for p in (ROOT / "uffc_fast").rglob("*.py")}
    ours |= {"uffc_fast" / p.relative_to(ROOT) for p in (ROOT / "kernels").rglob("*.py")}
    assert {p.relative_to(tmp_path / "site") for p in (tmp_path / "site").rglob("*.py")} == ours
    assert (tmp_path / "site" / "uffc_fast" / "inference" / "bricks.png").exists()
    page = "uffc_fast/serve/page"
    assert {p.name for p in (tmp_path / "site" / page).iterdir()} == {
        p.name for p in (ROOT / page).iterdir()
    }
    code = "from uffc_fast import cli; assert 'site/' in cli.__file__; cli.main()"
    flags = as_flags(TOY | {"preset": "tiny"})
    assert (
        python("-c", code, "train", photos, "--out", "run", *flags, PYTHONPATH="site").returncode
        == 0
    )

    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    source = next((tmp_path / "source").iterdir())
    assert (source / "csrc" / "gather_product.cu").exists() and (source / "CMakeLists.txt").exists()
    required = python("setup.py", "build_ext", folder=source, UFFC_REQUIRE_CUDA="1")
    assert required.returncode != 0 and "nvcc is not on the PATH" in required.stderr

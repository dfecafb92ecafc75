"""What a plain `pip install` can do, with every other package out of reach."""

import importlib.metadata
import json
import os
import subprocess
import sys
import tomllib

import numpy as np
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

from support import ROOT, TOY, as_flags, picture

SCRIPT = """
import importlib, json, pathlib, sys

hidden, commands = json.loads(sys.argv[1])
sys.modules.update({name: None for name in hidden if name not in sys.modules})

import uffc_fast
from uffc_fast.cli import main

for command in commands:
    assert "imagecodecs" not in sys.modules, f"imported before {command}"
    try:
        main(command)
    except SystemExit as stop:
        assert stop.code == 0, (command, stop.code)
try:
    main(["serve"])
except SystemExit as stop:
    assert "`serve` extra" in stop.code

package = pathlib.Path(uffc_fast.__file__).parent
for path in set(package.rglob("[!_]*.py")) - set(package.glob("serve/*")):
    importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
"""


def plain_install():
    """The distributions that `pip install uffc-fast` brings."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pending = [(line, "") for line in project["dependencies"]]
    seen = set()
    while pending:
        line, parents_extra = pending.pop()
        requirement = Requirement(line)
        if requirement.marker and not requirement.marker.evaluate({"extra": parents_extra}):
            continue
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                pending += [(child, extra) for child in importlib.metadata.requires(name) or ()]
    return {"uffc-fast"} | {name for name, _ in seen}


def modules_outside(distributions):
    return [
        module
        for module, owners in importlib.metadata.packages_distributions().items()
        if module not in sys.stdlib_module_names
        and distributions.isdisjoint(map(canonicalize_name, owners))
    ]


def test_a_plain_install_runs_every_command_that_names_no_extra(photos, tmp_path):
    plain = plain_install()
    assert not plain & {"scikit-image", "tensorboard", "grpcio", "torchvision"}
    hidden = modules_outside(plain)
    assert "pytest" in hidden

    hole = np.zeros((48, 56), bool)
    hole[10:20, 10:30] = True
    Image.fromarray(hole).save(tmp_path / "mask.png")
    for name in ("a.png", "b.jpg", "c.tif"):
        Image.fromarray(picture(56, 48)).save(tmp_path / name)
    commands = [
        "doctor --device cpu",
        "demo --steps 1",
        f"train photos --out run --preset tiny {' '.join(as_flags(TOY))}",
        "plan --preset tiny",
        "inpaint a.png mask.png --model run",
        "inpaint b.jpg mask.png --model run --out filled.jpg",
        "evaluate photos --model run --size 32 --metric psnr --metric ssim",
        "masks photos --out masked --size 32",
        "inpaint c.tif mask.png --model run --out filled.tif",  # last: tifffile takes imagecodecs
    ]
    arguments = json.dumps([hidden, [command.split() for command in commands]])
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, "-c", SCRIPT, arguments], cwd=tmp_path, env=environment, check=True
    )
    assert (tmp_path / "demo.png").exists()
    assert any((tmp_path / "run" / "tensorboard").glob("events.out.tfevents.*"))

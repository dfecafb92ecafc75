"""Helpers shared by the tests."""

import contextlib
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import uffc_fast as uf

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")


def vectors(name):
    return load_file(FIXTURES / f"{name}.safetensors")


def error(ours, theirs):
    """RMS of the difference over the RMS of `theirs`; NaN if either is not finite."""
    assert ours.shape == theirs.shape
    ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
    return 0.0 if torch.equal(ours, theirs) else float((ours - theirs).norm() / theirs.norm())


def assert_all_close(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    errors = {key: error(ours[key], theirs[key]) for key in theirs}
    assert not {key: e for key, e in errors.items() if not e <= tolerance}


def statistics(module):
    """Copies of BatchNorm's running means and variances."""
    return {name: b.clone() for name, b in module.named_buffers() if "running_" in name}


def differentiate(module, x, grad, backend, autocast=None):
    """The output, every gradient and every statistic after one pass on a back end."""
    x = x.detach().requires_grad_()
    module.zero_grad()
    precision = torch.autocast(x.device.type, autocast) if autocast else contextlib.nullcontext()
    with uf.use_backend(backend), precision:
        out = module(x)
    out.backward(grad.to(out))
    grads = {name: p.grad.clone() for name, p in module.named_parameters()}
    return {"out": out.detach(), "x": x.grad, **grads, **statistics(module)}


def picture(width, height, seed=0):
    """Coloured waves with a little grain, as uint8 [H, W, 3]."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    waves = [np.sin(x * a + y * b + c) for a, b, c in rng.uniform(0.05, 0.4, (3, 3))]
    grain = rng.normal(0, 4, (height, width, 3))
    return (128 + 90 * np.stack(waves, axis=2) + grain).clip(0, 255).astype(np.uint8)


def photo_folder(folder, count=6, size=(56, 48)):
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(count):
        Image.fromarray(picture(*size, seed=i)).save(folder / f"photo{i}.png")
    return folder


def small_model(preset="tiny", **overrides):
    """A narrow generator whose BatchNorm statistics are not the trivial ones."""
    torch.manual_seed(0)
    model = uf.create_model(preset, **{"width": 4, "blocks": 1, "size": 32, **overrides})
    with torch.no_grad():
        for _ in range(3):
            model(torch.rand(2, 3, 32, 32), (torch.rand(2, 1, 32, 32) > 0.7).float())
    return model.eval()


TOY = {  # the smallest run that still has every moving part
    "size": 32,
    "batch": 2,
    "steps": 4,
    "warmup": 0,
    "precision": "float32",
    "device": "cpu",
    "val_images": 2,
    "log_every": 1,
    "model.width": 2,
    "model.blocks": 1,
    "discriminator_width": 2,
}


def as_flags(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def uffc(*args):
    """Run the command in this process; return its exit status, or the message that it died with."""
    from uffc_fast.cli import main

    try:
        main([str(arg) for arg in args])
    except SystemExit as stop:
        return stop.code


def two_ranks(photos, out, settings):
    """Train in two processes, and return what each of them saw."""
    (out / "settings.json").write_text(json.dumps(settings))
    command = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    script = ROOT / "tests" / "training" / "two_ranks.py"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [sys.executable, "-m", *command, script, photos, out], env=environment, check=True
    )
    return [torch.load(out / f"rank{rank}.pt") for rank in (0, 1)]


def publish_as_big_lama(file, folder, monkeypatch, url=None):
    """Let the name `big-lama` stand for `file`, and return its place in a cache under `folder`."""
    from uffc_fast.weights.published import MODELS

    content = file.read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    model = MODELS["big-lama"]._replace(size=len(content), sha256=digest)
    monkeypatch.setitem(MODELS, "big-lama", model)
    monkeypatch.setenv(model.url_variable, url or file.as_uri())
    monkeypatch.setenv("TORCH_HOME", str(folder / "torch"))
    return folder / "torch" / "hub" / "checkpoints" / model.file


def lamas_code():
    """spandrel's copy of LaMa's `ffc` module, loaded anew so that a test may change it."""
    spec = pytest.importorskip("spandrel.architectures.LaMa.__arch.LaMa").__spec__
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.FFCResNetGenerator.forward = lambda self, x: self.model(x)  # LaMa's takes one tensor
    return module


def from_hub(load, name):
    try:
        return load(name)
    except uf.InputError as error:
        pytest.skip(str(error))


def logged(run, name):
    """Each step's value of `name` in a run's log."""
    records = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    return {record["step"]: record[name] for record in records if name in record}

import collections
import json
import os
import shutil
import sys
import types
import typing
import zipfile

import pytest
import safetensors.torch
import torch

import uffc_fast as uf
from support import FIXTURES, error, small_model, vectors
from uffc_fast.models.discriminator import Discriminator
from uffc_fast.weights import tensors
from uffc_fast.weights.lama import to_lama
from uffc_fast.weights.models import discriminator_from


def lama(prefix=""):
    return {prefix + key: tensor for key, tensor in vectors("lama_tiny.weights").items()}


def assert_is_lama_tiny(source):
    io = vectors("lama_tiny.io")
    model = uf.load(source)
    assert (model.config.unit, model.config.equalize, model.config.precision) == (
        "ffc",
        False,
        "float32",
    )
    assert error(model(io["image"], io["mask"]), io["out_eval"]) < 1e-5


@pytest.mark.parametrize(
    "overrides", [{}, {"unit": "spatial"}, {"range_transform": False, "equalize": False}]
)
def test_round_trip(tmp_path, overrides):
    model = small_model(**overrides)
    uf.save(model, tmp_path / "model.safetensors")
    loaded = uf.load(tmp_path)
    assert loaded.config == model.config and not loaded.training
    torch.testing.assert_close(
        loaded.state_dict(), model.state_dict(), rtol=0, atol=0, check_stride=True
    )


def test_a_later_format_is_refused(tmp_path):
    safetensors.torch.save_file(
        {}, tmp_path / "m.safetensors", {"format": "uffc-fast", "format_version": "3"}
    )
    with pytest.raises(uf.InputError, match=r"format version 3, .* upgrade"):
        uf.load(tmp_path / "m.safetensors")


def write_lightning_checkpoint(path, monkeypatch, critic):
    """With the foreign classes, the cycles and the Python 2 spellings of the published one."""
    classes = {}
    for module, names in {
        "omegaconf.dictconfig": ["DictConfig"],
        "omegaconf.listconfig": ["ListConfig"],
        "omegaconf.nodes": ["AnyNode"],
        "omegaconf.base": ["Metadata", "ContainerMetadata"],
        "pytorch_lightning.callbacks.model_checkpoint": ["ModelCheckpoint"],
    }.items():
        parts = module.split(".")
        for name in (".".join(parts[: i + 1]) for i in range(len(parts))):
            monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        for name in names:
            classes[name] = type(name, (), {"__module__": module})
            setattr(sys.modules[module], name, classes[name])
    config, items, node, meta, inner = (classes[name]() for name in list(classes)[:5])
    inner.__dict__ = {
        "ref_type": typing.Any,
        "types": (dict, list, int),
        "cache": collections.defaultdict(dict),
    }
    node.__dict__ = {"_val": 3, "_parent": items, "_metadata": meta}
    items.__dict__ = {"_content": [node], "_parent": config}
    config.__dict__ = {"_content": {"a": items}, "_metadata": inner}
    state = collections.OrderedDict(lama("generator.") | critic.state_dict(prefix="discriminator."))
    state["discriminator.model1.1.running_mean"] = torch.zeros(4)
    state._metadata = {"": {"version": 1}}
    path.parent.mkdir(parents=True)
    torch.save(
        {
            "state_dict": state,
            "hyper_parameters": config,
            "callbacks": {classes["ModelCheckpoint"]: {"best": torch.tensor(1.0)}},
            "optimizer_states": [{"state": {0: {"exp_avg": torch.zeros(3)}}}],
        },
        path,
    )
    monkeypatch.undo()


def test_lightning_checkpoint_and_its_folder(tmp_path, monkeypatch):
    path, critic = tmp_path / "big-lama" / "models" / "best.ckpt", Discriminator(2)
    write_lightning_checkpoint(path, monkeypatch, critic)
    for source in (path, path.parents[1], tmp_path):
        assert_is_lama_tiny(source)
    torch.testing.assert_close(
        discriminator_from(tensors.read(path)[0], path).state_dict(), critic.state_dict()
    )


def test_lamas_zip_file_loads_as_it_is(tmp_path, monkeypatch):
    path = tmp_path / "unpacked" / "big-lama" / "models" / "best.ckpt"
    write_lightning_checkpoint(path, monkeypatch, Discriminator(2))
    release = tmp_path / "downloads" / "big-lama.zip"
    shutil.make_archive(release.with_suffix(""), "zip", path.parents[2])
    for source in (release, release.parent):
        assert_is_lama_tiny(source)
    assert discriminator_from(tensors.read(release)[0], release).width == 2
    assert list(release.parent.iterdir()) == [release]

    with zipfile.ZipFile(release, "a") as archive:
        archive.write(path, "lama-regular/models/best.ckpt")
    with pytest.raises(uf.InputError, match="holds 2 models"):
        uf.load(release)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("prefix", ["model.generator.", "generator."])
def test_torchscript(tmp_path, prefix):
    class Root(torch.nn.Module):
        def forward(self, x):
            return x + 1

    root = Root()
    for key, tensor in lama(prefix).items():
        owner, (*path, leaf) = root, key.split(".")
        for name in path:
            if name not in owner._modules:
                owner.add_module(name, torch.nn.Module())
            owner = owner._modules[name]
        if leaf in ("weight", "bias"):
            owner.register_parameter(leaf, torch.nn.Parameter(tensor))
        else:
            owner.register_buffer(leaf, tensor)
    torch.jit.trace(root, torch.zeros(1)).save(tmp_path / "big-lama.pt")
    assert_is_lama_tiny(tmp_path / "big-lama.pt")


@pytest.mark.parametrize("prefix", ["", "module.generator."])
def test_plain_state_dicts(tmp_path, prefix):
    assert_is_lama_tiny(lama(prefix))
    safetensors.torch.save_file(lama(prefix), tmp_path / "a.safetensors")
    torch.save({"gen_state_dict": lama(prefix)}, tmp_path / "b.ckpt")
    torch.save(lama(prefix), tmp_path / "c.pth", _use_new_zipfile_serialization=False)
    for path in tmp_path.iterdir():
        assert_is_lama_tiny(path)


def test_a_repository_by_name(tmp_path, monkeypatch):
    import huggingface_hub as hub

    torch.save(lama(), tmp_path / "big-lama.pt")
    monkeypatch.setattr(hub, "list_repo_files", lambda _: ["README.md", "big-lama.pt"])
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, name: str(tmp_path / name))
    assert_is_lama_tiny("someone/big-lama")
    monkeypatch.setattr(hub, "list_repo_files", lambda _: 1 / 0)
    with pytest.raises(uf.InputError, match=r"Download https://huggingface\.co/someone/big-lama"):
        uf.load("someone/big-lama")


@pytest.mark.parametrize("archive", [True, False])
def test_loading_runs_nothing(tmp_path, archive):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": Payload()}, tmp_path / "bad.ckpt", _use_new_zipfile_serialization=archive)
    with pytest.raises(uf.InputError):
        uf.load(tmp_path / "bad.ckpt")
    assert not (tmp_path / "ran").exists()


def test_damaged_and_foreign_files_are_named(tmp_path):
    torch.save(lama(), tmp_path / "whole.pt")
    cases = {
        "truncated or damaged": (tmp_path / "whole.pt").read_bytes()[:50_000],
        "truncated or": (FIXTURES / "lama_tiny.weights.safetensors").read_bytes()[:100_000],
        "is empty": b"",
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
        "not a safetensors": b"<!DOCTYPE html>",
        "not a LaMa or UFFC generator": (FIXTURES / "gan_losses.safetensors").read_bytes(),
    }
    for cause, content in cases.items():
        (tmp_path / "model.pt").write_bytes(content)
        with pytest.raises(uf.InputError, match=cause):
            uf.load(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("model.8.bias"), "8.bias is missing"),
        (lambda state: state.update({"model.5.gate": torch.zeros(1)}), "5.gate is unexpected"),
        (lambda state: state.update({"model.8.bias": torch.zeros(1)}), r"8.bias is \[1\]"),
        (lambda state: state["model.8.bias"].fill_(torch.nan), "not finite"),
    ],
)
def test_loading_is_strict(change, cause):
    state = lama()
    change(state)
    with pytest.raises(uf.InputError, match=cause):
        uf.load(state)


def test_big_lama_equals_spandrel_and_goes_back_to_it(tmp_path):
    spandrel = pytest.importorskip("spandrel")
    from spandrel.architectures.LaMa import LaMa

    peer, image, mask = LaMa(in_nc=4), torch.rand(1, 3, 64, 88), torch.rand(1, 1, 64, 88).round()
    for module in peer.modules():
        module.momentum = 0.7
    with torch.no_grad():
        peer(image, mask)
        model = uf.load(peer.state_dict())
        assert sum(p.numel() for p in model.parameters()) == 50_975_875
        assert error(model.complete(image, mask), peer.eval()(image, mask)) < 1e-5
        shapes = {
            key.removeprefix("generator."): list(t.shape) for key, t in to_lama(model).items()
        }
        assert shapes == json.loads((FIXTURES / "big_lama_keys.json").read_text())

        from uffc_fast.export.files import export

        for name in ("out.safetensors", "out.pth"):
            export(model, tmp_path / name)
            loaded = spandrel.ModelLoader().load_from_file(tmp_path / name).model.eval()
            assert torch.equal(loaded(image, mask), peer(image, mask))

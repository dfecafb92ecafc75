"""Naming the device, and saying why a card that is there cannot be used."""

import numpy as np
import pytest
import torch
from PIL import Image

import uffc_fast as uf
from support import TOY, as_flags, small_model, uffc
from uffc_fast import cards
from uffc_fast.hardware import pick_device


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(driver=None, cuda="13.0", capability=None, on_the_bus=False):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
        if driver:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho 'GeForce RTX 3060, {driver}'")
            (tmp_path / "nvidia-smi").chmod(0o755)
        (tmp_path / "slot").mkdir()
        (tmp_path / "slot" / "vendor").write_text("0x10de\n" if on_the_bus else "0x8086\n")
        (tmp_path / "slot" / "class").write_text("0x030000\n")
        monkeypatch.setattr(cards, "_PCI_DEVICES", tmp_path)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GeForce GTX 1080")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])

    cards.fault.cache_clear()
    yield set_up
    cards.fault.cache_clear()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"driver": "581.15", "cuda": None}, "built without CUDA.*RTX 3060.*install a CUDA build"),
        ({"driver": "550.54.15"}, "has driver 550.54.15.*needs 580 or later"),
        ({"driver": "580.1"}, "cannot start CUDA 13.0"),
        ({"on_the_bus": True}, "no driver answers"),
        ({"capability": (6, 1)}, "GTX 1080 is sm_61.*needs sm_75"),
    ],
)
def test_an_idle_card_is_explained(machine, setting, message):
    machine(**setting)
    assert pick_device().type == "cpu"
    with pytest.raises(uf.InputError, match=message):
        pick_device("cuda")


@pytest.mark.parametrize("setting", [{}, {"capability": (8, 6)}])
def test_no_card_and_a_working_one_are_no_fault(machine, setting):
    machine(**setting)
    assert cards.fault() is None


def test_a_card_hidden_on_purpose_is_no_fault(machine, monkeypatch):
    machine(driver="580.1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cards.fault() is None


@pytest.mark.parametrize("command", ["train", "inpaint", "evaluate"])
def test_commands_name_their_device(command, machine, photos, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    uf.save(small_model(), "model.safetensors")
    Image.fromarray(np.eye(48, 56, dtype=bool)).save("mask.png")
    arguments = {
        "train": ["photos", "--out", "run", *as_flags(TOY | {"preset": "tiny", "device": "auto"})],
        "inpaint": ["photos/photo0.png", "mask.png", "--model", "model.safetensors"],
        "evaluate": [
            "photos",
            "--model",
            "model.safetensors",
            "--metric",
            "psnr",
            "--kind",
            "lama",
        ],
    }
    machine(driver="550.54.15")
    assert uffc(command, *arguments[command]) == 0
    assert caplog.text.count("Device: CPU (") == caplog.text.count("needs 580 or later") == 1

"""Files in LaMa's key layout, each marked as ours."""

import zipfile
from pathlib import Path

import safetensors.torch
import torch

from uffc_fast.export import PRODUCER
from uffc_fast.models.generator import Generator
from uffc_fast.weights.lama import to_lama


def write_safetensors(model: Generator, path: Path) -> None:
    """Raises `InputError` if the layout cannot hold `model`."""
    metadata = {"format": "pt", "producer": PRODUCER}
    path.write_bytes(safetensors.torch.save(to_lama(model), metadata))


def safetensors_producer(path: Path) -> str | None:
    """Who wrote a safetensors file, if it says."""
    with safetensors.safe_open(path, "pt") as file:
        return (file.metadata() or {}).get("producer")


def write_pytorch(model: Generator, path: Path) -> None:
    """Raises `InputError` if the layout cannot hold `model`."""
    with path.open("wb") as file:  # PyTorch takes only names that are UTF-8
        torch.save(to_lama(model), file)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = PRODUCER.encode()


def pytorch_producer(path: Path) -> str | None:
    """Who wrote a PyTorch file, if it says."""
    with zipfile.ZipFile(path) as archive:
        return archive.comment.decode() or None

"""Saving and loading generators."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from uffc_fast.errors import InputError
from uffc_fast.models.config import ModelConfig
from uffc_fast.models.discriminator import Discriminator
from uffc_fast.models.generator import Generator
from uffc_fast.settings import updated
from uffc_fast.weights import tensors
from uffc_fast.weights.lama import from_lama
from uffc_fast.weights.sources import locate

AVERAGE = "average."  # where a checkpoint keeps the weights that a model file would hold
_DISCRIMINATOR = "model0.0.weight"


def save(model: Generator, path: str | os.PathLike[str]) -> None:
    """Write a safetensors file with the architecture and the format version in its metadata."""
    tensors.write(Path(path), model.state_dict(), {"architecture": asdict(model.config)})


def generator_from(state: tensors.State, header: Mapping[str, Any], source: object) -> Generator:
    if not header:
        return from_lama(state, source).eval()
    if not isinstance(header.get("architecture"), dict):
        raise InputError(f"{source} holds no generator")
    with torch.device("meta"):
        model = Generator(updated(ModelConfig(), header["architecture"]))
    tensors.fill(model, tensors.under(state, AVERAGE) if "step" in header else state, source)
    return model.eval()


def discriminator_from(state: tensors.State, source: object) -> Discriminator | None:
    """The discriminator of one of our checkpoints or of LaMa's, if it has one."""
    first = next((k for k in state if f".{k}".endswith(f".discriminator.{_DISCRIMINATOR}")), None)
    if first is None:
        return None
    with torch.device("meta"):
        network = Discriminator(len(state[first]))
    own = tensors.under(state, first.removesuffix(_DISCRIMINATOR))
    tensors.fill(network, {k: t for k, t in own.items() if k.endswith(("weight", "bias"))}, source)
    return network


def load(source: str | os.PathLike[str] | Mapping[str, Tensor]) -> Generator:
    """A generator, on the CPU and in evaluation mode. Nothing in the file is run.

    `source` is a file, a folder, a Hugging Face repository's name or a state dict. Besides our
    models and checkpoints it may hold weights in LaMa's key layout, with either unit.
    """
    if isinstance(source, Mapping):
        return generator_from(tensors.flattened(source), {}, "the state dict")
    path = locate(source)
    return generator_from(*tensors.read(path), path)

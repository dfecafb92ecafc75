"""Creating, saving and loading generators."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from uffc_fast.errors import InputError
from uffc_fast.hardware import pick_device
from uffc_fast.models import config as configs
from uffc_fast.models.config import ModelConfig
from uffc_fast.models.discriminator import Discriminator
from uffc_fast.models.generator import Generator
from uffc_fast.models.layers import COUNTER
from uffc_fast.models.mae import Mae
from uffc_fast.settings import updated
from uffc_fast.weights import tensors
from uffc_fast.weights.lama import from_lama
from uffc_fast.weights.parts import generator_part, prefixes_of
from uffc_fast.weights.pretrained import load_mae
from uffc_fast.weights.sources import locate_model
from uffc_fast.weights.state_dicts import (
    FIRST_KEY,
    architecture,
    inferred_architecture,
    new_generator,
)

_DISCRIMINATOR = "model0.0.weight"


def save(model: Generator, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path` as safetensors, with its architecture in the metadata.

    Raises:
        OSError: the file cannot be written. One that was there stays as it was.
    """
    # A layer that replaced one of ours, such as SyncBatchNorm, would add its batch counter.
    state = {key: t for key, t in model.state_dict().items() if not key.endswith(COUNTER)}
    tensors.write(Path(path), state, {"architecture": architecture(model.config)})


def _without_export_parts(state: tensors.State) -> tensors.State:
    """Our TorchScript files wrap each unit, and hold the batch counters and any MAE as well."""
    return {
        key.replace(".unit.unit.", ".unit."): tensor
        for key, tensor in state.items()
        if not key.startswith("mae.") and not key.endswith(COUNTER)
    }


def generator_from(state: tensors.State, header: tensors.Header, source: object) -> Generator:
    """The generator in what `tensors.read` returned, in evaluation mode and without its MAE.

    Raises:
        InputError: there is none, or it is not whole. The message names `source`.
    """
    if tensors.VERSION in header:  # a file of our own
        if not isinstance(header.get("architecture"), dict):
            raise InputError(f"{source} holds no generator")
        own = tensors.under(state, tensors.AVERAGE) if "step" in header else state
    elif prefixes_of(state, FIRST_KEY):
        state = _without_export_parts(state) if header else state
        own = generator_part(state, FIRST_KEY, source)
    else:
        return from_lama(state, source).eval()

    if header:
        config = updated(ModelConfig(), header["architecture"])
    else:
        config = inferred_architecture(own, source)
    with torch.device("meta"):
        model = new_generator(config)
    tensors.fill(model, own, source)
    return model.eval()


def discriminator_from(state: tensors.State, source: object) -> Discriminator | None:
    """The discriminator in `state`, from one of our checkpoints or LaMa's. None if it has none.

    Raises:
        InputError: it is not whole. The message names `source`.
    """
    first = next((k for k in state if f".{k}".endswith(f".discriminator.{_DISCRIMINATOR}")), None)
    if first is None:
        return None
    with torch.device("meta"):
        network = Discriminator(len(state[first]))
    own = tensors.under(state, first.removesuffix(_DISCRIMINATOR))
    parameters = {key: tensor for key, tensor in own.items() if key.endswith(("weight", "bias"))}
    tensors.fill(network, parameters, source)
    return network


def attach_mae(model: Generator, mae: Mae | None = None, source: str | None = None) -> None:
    """Give a model with priors its MAE: any one if the model is new, else the very same.

    Args:
        model: the generator. Its config then records the MAE's digest.
        mae: the MAE, if it is loaded already.
        source: where to load it from; by default, where the model's config says.

    Raises:
        InputError: the MAE cannot be loaded, or the model was trained with another.
    """
    config = model.config
    source = source or config.mae
    try:
        mae = mae or load_mae(source)
    except InputError as error:
        raise InputError(f"this model needs its MAE, which --mae can point to: {error}") from error
    if config.mae_digest not in ("", mae.digest):
        raise InputError(
            f"this model was trained with the MAE {config.mae} (weights {config.mae_digest}), "
            f"and {source} is another ({mae.digest})"
        )
    model.attach(mae)
    model.config = replace(config, mae_digest=mae.digest)


def create_model(preset: str = "uffc", **overrides: object) -> Generator:
    """A generator with random weights, in training mode.

    Args:
        preset: the architecture's name, such as `uffc`, `big-lama` or `tiny`.
        **overrides: fields of `ModelConfig`, such as `width` and `blocks`.

    Raises:
        InputError: the preset or a field is unknown, a value is out of range, or the model has
            priors and its MAE cannot be loaded.
    """
    model = new_generator(updated(configs.preset(preset), overrides))
    if model.config.has_priors:
        attach_mae(model)
    return model


def load(
    source: str | os.PathLike[str] | Mapping[str, Tensor],
    mae: str | None = None,
    device: torch.device | str = "cpu",
) -> Generator:
    """A generator in evaluation mode. Nothing in the file is run.

    Args:
        source: `"big-lama"`, which is fetched once; or a file, a folder, a Hugging Face
            repository's name or a state dict. Besides our models, checkpoints and state dicts it
            may hold weights in LaMa's key layout, with either unit.
        mae: where a model with priors finds its MAE, if that has moved.
        device: where to put the model, such as `cuda`.

    Raises:
        InputError: `source` is missing or damaged, or has parts that would be dropped; or there is
            no such device.
    """
    chosen = pick_device(str(device))
    if isinstance(source, Mapping):
        state, header = tensors.unpack(source)
        model = generator_from(state, header, source="the state dict")
    else:
        path = locate_model(source)
        state, header = tensors.read(path)
        model = generator_from(state, header, source=path)
    if model.config.has_priors:
        attach_mae(model, source=mae)
    return model.to(chosen)

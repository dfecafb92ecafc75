"""The networks that a recipe needs: new, fetched, or carried over from a file."""

import logging

import torch

from uffc_fast.errors import InputError
from uffc_fast.models.discriminator import Discriminator
from uffc_fast.models.generator import Generator
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.gentle import start_gently
from uffc_fast.training.inpainting import Networks
from uffc_fast.weights import tensors
from uffc_fast.weights.models import attach_mae
from uffc_fast.weights.pretrained import load_mae, load_resnet
from uffc_fast.weights.state_dicts import new_generator

_log = logging.getLogger("uffc_fast")


def _carry_over(source: Generator, model: Generator) -> None:
    """Everything but units of another kind, and priors that the source lacks."""
    new_units = (source.config.unit, source.config.range_kernel) != (
        model.config.unit,
        model.config.range_kernel,
    )

    def shared(generator: Generator) -> tensors.State:
        return {
            key: tensor
            for key, tensor in generator.state_dict().items()
            if not (new_units and ".unit." in key)
            and (source.config.has_priors or not key.startswith("priors."))
        }

    tensors.check_shapes(shared(model), shared(source), "the --init file, with these settings,")
    model.load_state_dict(shared(source), strict=False)
    if new_units:
        _log.warning(
            "Carried over everything but the units: the file's are %s; these are %s, and new.",
            *(source.config.unit, model.config.unit),
        )


def build(config: TrainConfig, start: Networks | None = None) -> Networks:
    """The networks for `config`, with the weights of `start` if it is given.

    Raises `InputError` if pretrained weights cannot be had, or `start` does not fit.
    """
    loss = config.loss
    try:
        resnet = load_resnet(loss.resnet_weights) if loss.resnet else None
        mae = load_mae(loss.mae_weights) if loss.mae else None
    except InputError as error:
        raise InputError(
            f"the recipe's perceptual losses need pretrained weights: {error}. They are set by "
            "loss.resnet_weights and loss.mae_weights; the preset `tiny` needs none"
        ) from error
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        generator = new_generator(config.model)
        critic = Discriminator(config.discriminator_width) if loss.needs_discriminator else None
    if config.gentle_start:
        start_gently(generator)
    if start is not None:
        _carry_over(start.generator, generator)
        critic = critic and (start.discriminator or critic)
    if config.model.has_priors:
        attach_mae(generator, mae if config.model.mae == loss.mae_weights else None)
    return Networks(generator, critic, resnet, mae)

"""The networks that an inpainting recipe needs: new, fetched, or carried over from a file."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from uffc_fast.errors import InputError
from uffc_fast.models.blocks import FourierBlock, SpatialBlock
from uffc_fast.models.discriminator import Discriminator
from uffc_fast.models.generator import Generator
from uffc_fast.models.mae import Mae
from uffc_fast.models.resnet import FrozenResNet
from uffc_fast.models.units import UnbiasedFourierUnit
from uffc_fast.training.config import TrainConfig
from uffc_fast.weights import tensors
from uffc_fast.weights.conversion import can_convert, converted_state
from uffc_fast.weights.models import attach_mae
from uffc_fast.weights.pretrained import load_mae, load_resnet
from uffc_fast.weights.state_dicts import new_generator

_log = logging.getLogger("uffc_fast")

_RESIDUAL_SCALE = 0.1


class Networks(NamedTuple):
    """The generator, and whichever other networks the losses need."""

    generator: Generator
    discriminator: Discriminator | None = None
    resnet: FrozenResNet | None = None
    mae: Mae | None = None


def _unit_weights(model: Generator) -> list[Tensor]:
    return [p for name, p in model.named_parameters() if ".unit." in name and p.dim() == 4]


def spectral_3x3(model: Generator) -> list[Tensor]:
    """The weights of the 3x3 convolutions in the Fourier units of `model`."""
    return [weight for weight in _unit_weights(model) if weight.shape[-1] == 3]


def outer_taps(device: torch.device) -> Tensor:
    """[3, 3] on `device`: 0 at the centre and 1 round it."""
    return (torch.arange(9, device=device) != 4).float().view(3, 3)


@torch.no_grad()
def _initialise_as_pointwise(model: Generator) -> None:
    """The setting `gentle_start`: spectral 3x3 convolutions begin as 1x1 ones, residuals small.

    Mixing neighbouring frequencies multiplies the image by a fixed pattern, and a bias across the
    spectrum adds a spike at one pixel. Neither follows a texture, so both start at zero.
    docs/findings.md has the measurements.
    """
    for weight in spectral_3x3(model):
        centre = 1 - outer_taps(weight.device)
        weight.mul_(3 * centre)  # which keeps the whole variance
    for weight in _unit_weights(model):
        weight[:, len(weight) :] = 0  # the position map's channel, where there is one
    for block in model.blocks:
        if isinstance(block, FourierBlock):
            block.second.local_norm.weight.mul_(_RESIDUAL_SCALE)
            block.second.global_norm.weight.mul_(_RESIDUAL_SCALE)
        elif isinstance(block, SpatialBlock):
            block.second.norm.weight.mul_(_RESIDUAL_SCALE)


def set_adaclip_share(model: Generator, share: float) -> None:
    """Give every unit of `model` that `share` of AdaClip, and record it in the model's config."""
    model.config = replace(model.config, adaclip_share=share)
    for unit in model.modules():
        if isinstance(unit, UnbiasedFourierUnit):
            unit.adaclip = model.config.adaclip and share


def _carry_over(source: Generator, model: Generator) -> None:
    """Everything but units that cannot be converted, and priors that the source lacks."""
    old, new = source.config, model.config
    is_converted = can_convert(old, new)
    has_new_units = not is_converted and not new.has_units_of(old)

    def shared(state: tensors.State) -> tensors.State:
        return {
            key: tensor
            for key, tensor in state.items()
            if not (has_new_units and ".unit." in key)
            and (old.has_priors or not key.startswith("priors."))
        }

    state = shared(converted_state(source, new) if is_converted else source.state_dict())
    tensors.check_shapes(shared(model.state_dict()), state, "the --init file, with these settings,")
    model.load_state_dict(state, strict=False)
    if has_new_units:
        _log.warning(
            "Carried over everything but the units: the file's are %s; these are %s, and new.",
            old.unit,
            new.unit,
        )


def build(config: TrainConfig, start: Networks | None = None) -> Networks:
    """The networks for `config`, on the CPU.

    Args:
        config: its `seed` decides the new weights.
        start: networks whose weights are carried over.

    Raises:
        InputError: pretrained weights cannot be had, or `start` does not fit.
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

    discriminator = None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        generator = new_generator(config.model)
        if loss.needs_discriminator:
            discriminator = Discriminator(config.discriminator_width)
    if config.gentle_start:
        _initialise_as_pointwise(generator)
    if start is not None:
        _carry_over(start.generator, generator)
        if loss.needs_discriminator and start.discriminator is not None:
            discriminator = start.discriminator
    if config.model.has_priors:
        attach_mae(generator, mae if config.model.mae == loss.mae_weights else None)
    return Networks(generator, discriminator, resnet, mae)

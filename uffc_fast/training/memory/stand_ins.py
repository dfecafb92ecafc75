"""Random stand-ins for the pretrained networks, so that measuring a config fetches nothing."""

import math
from dataclasses import replace

from uffc_fast.models.discriminator import Discriminator
from uffc_fast.models.generator import Generator
from uffc_fast.models.mae import Mae, MaeConfig
from uffc_fast.models.resnet import FrozenResNet, resnet50_shapes
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.tasks.networks import Networks


def stand_in_networks(config: TrainConfig) -> Networks:
    """Networks of the default shapes. The frozen ones are random: fit to measure, not to train."""
    # Any share of AdaClip between none and all takes the same memory, which is more than theirs.
    share = 0.5 if config.model.adaclip_share < 1 else 1.0
    loss, generator = config.loss, Generator(replace(config.model, adaclip_share=share))
    width, layers = config.model.mae_width, max(8, config.model.prior_attention)
    shape = MaeConfig(
        decoder_hidden_size=width,
        decoder_num_attention_heads=math.gcd(width, 16),
        decoder_num_hidden_layers=layers,
    )
    mae = Mae(shape).requires_grad_(False) if loss.mae or config.model.has_priors else None
    generator.frozen.mae = mae if config.model.has_priors else None
    return Networks(
        generator,
        Discriminator(config.discriminator_width) if loss.needs_discriminator else None,
        FrozenResNet(resnet50_shapes()) if loss.resnet else None,
        mae,
    )

"""The memory plan of a config, with stand-ins for the pretrained networks: nothing is fetched."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from uffc_fast.models.discriminator import Discriminator
from uffc_fast.models.generator import Generator
from uffc_fast.models.mae import Mae, MaeConfig
from uffc_fast.models.resnet import FrozenResNet, resnet50_shapes
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.inpainting import Inpainting, Networks
from uffc_fast.training.memory.allocator import MARGIN
from uffc_fast.training.memory.planner import Planner


def stand_in_networks(config: TrainConfig) -> Networks:
    """Networks of the default shapes. The frozen ones are random: fit to measure, not to train."""
    loss, generator = config.loss, Generator(config.model)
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


class _Rehearsal(Inpainting):
    def slices(self, count: int, length: int) -> Iterator[tuple[slice, float]]:
        """Equal runs take equal memory, except that a second split finds gradients in place."""
        return itertools.islice(super().slices(count, length), min(self.savings.splits, 2))


def planner_for(config: TrainConfig, precision: str, margin: float = MARGIN) -> Planner:
    settled = replace(config, precision=precision)  # type: ignore[arg-type]

    def make() -> _Rehearsal:
        networks = stand_in_networks(config)
        if networks.mae is not None:
            networks.mae.drops_hidden_tokens = False  # a fake mask has no patches to count
        return _Rehearsal(settled, torch.device("meta"), networks)

    return Planner(config, make, margin)

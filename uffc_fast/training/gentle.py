"""An initialisation and a rate under which the spectral 3x3 convolutions learn as fast as 1x1 ones.

Mixing neighbouring frequencies multiplies the image by a fixed pattern, and a bias across the
spectrum adds a spike at one pixel. Neither follows a texture, so both start at zero, and the outer
taps grow slowly. docs/findings.md has the measurements.
"""

import torch
from torch import Tensor

from uffc_fast.models.blocks import FourierBlock, SpatialBlock
from uffc_fast.models.generator import Generator

_RESIDUAL_SCALE = 0.1


def _unit_weights(model: Generator) -> list[Tensor]:
    return [p for name, p in model.named_parameters() if ".unit." in name and p.dim() == 4]


def spectral_3x3(model: Generator) -> list[Tensor]:
    """The weights of the units' 3x3 convolutions."""
    return [weight for weight in _unit_weights(model) if weight.shape[-1] == 3]


def outer_taps(device: torch.device) -> Tensor:
    """[3, 3]: 0 at the centre and 1 round it."""
    return (torch.arange(9, device=device) != 4).float().view(3, 3)


@torch.no_grad()
def start_gently(model: Generator) -> None:
    """Change a new model's weights, in place, to that initialisation."""
    for weight in spectral_3x3(model):
        weight.mul_(3 * (1 - outer_taps(weight.device)))  # the centre keeps the whole variance
    for weight in _unit_weights(model):
        weight[:, len(weight) :] = 0  # the position map's channel, where there is one
    for block in model.blocks:
        if isinstance(block, FourierBlock):
            block.second.local_norm.weight.mul_(_RESIDUAL_SCALE)
            block.second.global_norm.weight.mul_(_RESIDUAL_SCALE)
        elif isinstance(block, SpatialBlock):
            block.second.norm.weight.mul_(_RESIDUAL_SCALE)

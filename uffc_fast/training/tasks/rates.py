"""The weights of a generator that learn at another rate than the run's.

Adam moves every element about as far, whatever its size. So a weight that was multiplied by some
factor when LaMa's units became UFFC ones needs its rate multiplied by the same.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from uffc_fast.models.blocks import FourierLayer
from uffc_fast.models.generator import Generator
from uffc_fast.training.tasks.networks import outer_taps, spectral_3x3
from uffc_fast.training.tasks.protocol import Damping
from uffc_fast.weights.conversion import expand_scale


def _row_norms(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=(1, 2, 3), keepdim=True)


def _of_converted(model: Generator, tap_rates: Tensor) -> Iterator[Damping]:
    scale = model.config.unit_scale
    for layer in model.modules():
        if not isinstance(layer, FourierLayer):
            continue
        for weight, rate in (
            (layer.reduce.norm.weight, scale),
            (layer.reduce.norm.bias, scale),
            (layer.expand.weight, expand_scale(model.config)),
        ):
            yield Damping(weight, undone=tap_rates.new_tensor(1 - rate))

        # Folding BatchNorm rescaled each row, and no file says by how much. The convolution before
        # the unit has as many inputs and was trained alike, so its rows stand for what these were.
        unfolded = _row_norms(layer.reduce.conv.weight).mean()
        for weight in (p for p in layer.unit.parameters() if p.dim() == 4):
            rates = tap_rates.new_ones(weight.shape[1:])
            if weight.shape[-1] == 3:
                rates *= tap_rates
            rates[-1] *= scale  # the position map's channel, which is added to a scaled spectrum
            row_rates = _row_norms(weight[:, :-1]) / unfolded
            yield Damping(weight, undone=1 - rates, undone_by_row=1 - row_rates)


@torch.no_grad()
def damping(model: Generator, outer_tap_rate: float, device: torch.device) -> list[Damping]:
    """Each weight of `model`, which is on `device`, that needs a rate of its own."""
    undone = outer_taps(device) * (1 - outer_tap_rate)
    if model.config.unit_scale != 1:
        return list(_of_converted(model, tap_rates=1 - undone))
    return [Damping(weight, undone) for weight in spectral_3x3(model) if outer_tap_rate != 1]

"""Terms that compare the features of a network that they do not train.

Each takes the prediction `y` and the target `t`, both [B, 3, H, W], and returns a scalar.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.models.generator import Encoder
from uffc_fast.models.mae import Mae, normalise
from uffc_fast.models.resnet import FrozenResNet
from uffc_fast.ops import Comparison, squared_distance
from uffc_fast.ops.tensors import compute_dtype, nchw


def _summed(features: Callable[[Tensor], Sequence[Tensor]], y: Tensor, t: Tensor) -> Tensor:
    with torch.no_grad():
        targets = list(features(t))
    ours = list(features(y))
    distances = []
    while ours:  # each pair is freed as soon as it has been compared
        distances.append(squared_distance(ours.pop(), targets.pop()))
    return torch.stack(distances).sum()


def _summed_in_step(comparisons: Sequence[Comparison], y: Tensor, t: Tensor) -> Tensor:
    """`_summed` for a network that compares its own features, which takes fewer passes."""
    distances = []
    for compare in comparisons:
        y, t, distance = compare(y, t)
        distances.append(distance)
    return torch.stack(distances).sum()


def resnet(y: Tensor, t: Tensor, network: FrozenResNet) -> Tensor:
    """The squared distances between the four stages' features, summed."""
    with torch.autocast(y.device.type, enabled=False):  # its weights are in the compute type
        t, y = (network.stem_features(normalise(image)) for image in (t.detach(), y))
        return network.scale * _summed_in_step(network.comparisons(), y, t)


def mae_depths(network: Mae) -> list[int]:
    """A quarter, a half and three quarters of the encoder's depth."""
    return sorted({max(1, network.config.num_hidden_layers * i // 4) for i in (1, 2, 3)})


def mae(y: Tensor, t: Tensor, network: Mae) -> Tensor:
    """The squared distances between the features at `mae_depths`, summed."""
    depths = mae_depths(network)
    with torch.autocast(y.device.type, enabled=False):
        return _summed(lambda image: network.features(image, depths), y, t)


def _with_no_hole(image: Tensor) -> Tensor:
    """It is written channels-last at once, as the stem takes it."""
    return nchw(F.pad(image.permute(0, 2, 3, 1), (0, 1)))


def self_perceptual(y: Tensor, t: Tensor, encoder: Encoder) -> Tensor:
    """With the encoder's stored BatchNorm statistics, and no gradient for its weights."""
    dtype = compute_dtype(y)
    if comparisons := encoder.frozen(dtype):
        with torch.autocast(y.device.type, enabled=False):
            y, t = (_with_no_hole(image.to(dtype)) for image in (y, t))
            return _summed_in_step(comparisons, y, t)
    frozen = {name: p.detach() for name, p in encoder.named_parameters()}
    no_hole = torch.zeros_like(t[:, :1])
    modes = {module: module.training for module in encoder.modules()}
    encoder.eval()
    try:
        return _summed(lambda x: torch.func.functional_call(encoder, frozen, (x, no_hole)), y, t)
    finally:
        for module, training in modes.items():
            module.training = training

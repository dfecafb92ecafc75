"""Terms that compare the features of a network that they do not train.

Each takes the prediction `y` and the target `t`, both [B, 3, H, W], and returns a scalar.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from uffc_fast.models.generator import Encoder
from uffc_fast.models.mae import Mae, normalise
from uffc_fast.models.resnet import FrozenResNet
from uffc_fast.ops.dispatch import Context, first_order, uses_reference
from uffc_fast.ops.tensors import accumulation_dtype, compute_dtype


class _MeanSquare(torch.autograd.Function):
    """Sums in float32 but keeps its input as it is; `mse_loss` would keep two float32 copies."""

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        dtype = accumulation_dtype(x.dtype)
        if x.is_cuda and not uses_reference():  # there a norm widens as it reads, with no copy
            return torch.linalg.vector_norm(x, dtype=dtype).square() / x.numel()
        return x.to(dtype, copy=True).square_().mean()

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return x * (grad * (2 / x.numel()))


def squared_distance(a: Tensor, b: Tensor) -> Tensor:
    """The mean squared difference, in float32 or wider."""
    return _MeanSquare.apply(a - b)


def _summed(features: Callable[[Tensor], Sequence[Tensor]], y: Tensor, t: Tensor) -> Tensor:
    with torch.no_grad():
        targets = list(features(t))
    ours = list(features(y))
    distances = []
    while ours:  # each pair is freed as soon as it has been compared
        distances.append(squared_distance(ours.pop(), targets.pop()))
    return torch.stack(distances).sum()


def resnet(y: Tensor, t: Tensor, network: FrozenResNet) -> Tensor:
    """The squared distances between the four stages' features, summed."""
    with torch.autocast(y.device.type, enabled=False):  # its weights are in the compute type
        return network.scale * _summed(lambda image: network(normalise(image)), y, t)


def mae(y: Tensor, t: Tensor, network: Mae) -> Tensor:
    """At a quarter, a half and three quarters of the encoder's depth."""
    depths = sorted({max(1, len(network.layers) * i // 4) for i in (1, 2, 3)})
    with torch.autocast(y.device.type, enabled=False):
        return _summed(lambda image: network.features(image, depths), y, t)


def self_perceptual(y: Tensor, t: Tensor, encoder: Encoder) -> Tensor:
    """With the encoder's stored BatchNorm statistics, and no gradient for its weights."""
    if features := encoder.frozen(compute_dtype(y)):
        with torch.autocast(y.device.type, enabled=False):
            return _summed(features, y, t)
    frozen = {name: p.detach() for name, p in encoder.named_parameters()}
    no_hole = torch.zeros_like(t[:, :1])
    modes = {module: module.training for module in encoder.modules()}
    encoder.eval()
    try:
        return _summed(lambda x: torch.func.functional_call(encoder, frozen, (x, no_hole)), y, t)
    finally:
        for module, training in modes.items():
            module.training = training

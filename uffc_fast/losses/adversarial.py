"""LaMa's GAN terms, from the discriminator's logits and features."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops import squared_distance
from uffc_fast.ops.tensors import accumulation_dtype, upcast


def _softplus(logits: Tensor) -> Tensor:
    return F.softplus(upcast(logits))


def _absolute_distance(a: Tensor, b: Tensor) -> Tensor:
    return (a - b.detach()).abs().mean(dtype=accumulation_dtype(a.dtype))


def generator_loss(fake_logits: Tensor) -> Tensor:
    """The non-saturating loss: low where the discriminator takes the fakes for real."""
    return _softplus(-fake_logits).mean()


def feature_matching(fake: Sequence[Tensor], real: Iterable[Tensor], squared: bool) -> Tensor:
    """The mean distance, `squared` or absolute, between the discriminator's activations."""
    distance = squared_distance if squared else _absolute_distance
    distances = [distance(a, b) for a, b in zip(fake, real, strict=True)]
    return torch.stack(distances).mean()


def real_loss(real_logits: Tensor) -> Tensor:
    """The real images' half of `discriminator_loss`."""
    return _softplus(-real_logits).mean()


def fake_loss(fake_logits: Tensor, mask: Tensor) -> Tensor:
    """The other half. Only the patches in the hole count as fake."""
    hole = F.interpolate(mask, fake_logits.shape[2:], mode="nearest")
    return (hole * _softplus(fake_logits) + (1 - hole) * _softplus(-fake_logits)).mean()


def discriminator_loss(real_logits: Tensor, fake_logits: Tensor, mask: Tensor) -> Tensor:
    """Low where the discriminator tells the real patches from the fake ones."""
    return real_loss(real_logits) + fake_loss(fake_logits, mask)


def r1(real_logits: Tensor, real: Tensor) -> Tensor:
    """The squared norm of the gradient of `real_logits` at each image of `real`, averaged."""
    (grad,) = torch.autograd.grad(
        real_logits, real, torch.ones_like(real_logits), create_graph=True
    )
    return grad.square().flatten(1).sum(1).mean()

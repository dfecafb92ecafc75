"""LaMa's GAN terms, from the discriminator's logits and features."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.losses.perceptual import squared_distance
from uffc_fast.ops.primitives import wide


def _softplus(logits: Tensor) -> Tensor:
    return F.softplus(logits.to(wide(logits.dtype)))


def generator_loss(fake_logits: Tensor) -> Tensor:
    return _softplus(-fake_logits).mean()


def feature_matching(fake: Sequence[Tensor], real: Sequence[Tensor], squared: bool) -> Tensor:
    distances = [
        squared_distance(a, b.detach())
        if squared
        else (a - b.detach()).abs().mean(dtype=wide(a.dtype))
        for a, b in zip(fake, real, strict=True)
    ]
    return torch.stack(distances).mean()


def discriminator_loss(real_logits: Tensor, fake_logits: Tensor, mask: Tensor) -> Tensor:
    """Only the patches in the hole count as fake."""
    hole = F.interpolate(mask, fake_logits.shape[2:], mode="nearest")
    fake = hole * _softplus(fake_logits) + (1 - hole) * _softplus(-fake_logits)
    return (_softplus(-real_logits) + fake).mean()


def r1(real_logits: Tensor, real: Tensor) -> Tensor:
    (grad,) = torch.autograd.grad(
        real_logits, real, torch.ones_like(real_logits), create_graph=True
    )
    return grad.square().flatten(1).sum(1).mean()

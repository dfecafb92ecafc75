"""Statistical equalization (Chu et al., ICCV 2023)."""

import torch
from torch import Tensor

from uffc_fast.ops.tensors import accumulation_dtype

_EPS = 1e-6


def equalize(output: Tensor, image: Tensor, mask: Tensor) -> Tensor:
    """Give each channel of `output` the mean and deviation that `image` has on known pixels."""
    dtype = accumulation_dtype(output.dtype)
    known = 1 - mask.to(dtype)
    # With no pixel known both means are 0 and both variances _EPS, so nothing changes.
    weights = known / known.sum((2, 3), keepdim=True).clamp_min(_EPS)

    def centre(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean = (x * weights).sum((2, 3), keepdim=True)
        centred = x - mean
        return centred, mean, (centred * centred * weights).sum((2, 3), keepdim=True) + _EPS

    centred, _, variance = centre(output.to(dtype))
    _, target_mean, target_variance = centre(image.to(dtype))
    return centred * torch.sqrt(target_variance / variance) + target_mean

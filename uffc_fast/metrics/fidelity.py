"""Scores that need no network.

Each takes a result `y` and its target `t`, both [B, 3, H, W] as bytes or in [0, 1], and gives one
value an image.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from uffc_fast.metrics.tiles import tiles

_MAX_PSNR = 100.0  # for identical pictures, so that a mean stays finite
_WINDOW = 11


def _mean(maps: Iterable[Tensor]) -> Tensor:
    """For each image, over all the values in the [B, C, h, w] `maps` of its tiles."""
    sums = []
    count = 0
    for part in maps:
        sums.append(part.sum((1, 2, 3)))
        count += part[0].numel()
    return torch.stack(sums).sum(0) / count


def psnr(y: Tensor, t: Tensor) -> Tensor:
    """The peak signal-to-noise ratio in dB, 100 at most."""
    error = _mean((a - b).square() for a, b in tiles(y, t))
    return (-10 * error.log10()).clamp_max(_MAX_PSNR)


def _similarity(y: Tensor, t: Tensor) -> Tensor:
    window = torch.exp(-((torch.arange(float(_WINDOW)) - _WINDOW // 2) ** 2) / (2 * 1.5**2))
    taps = (window / window.sum()).tolist()

    def blur(x: Tensor) -> Tensor:
        # Shifted sums: a convolution could run in tf32, which the variances cannot bear.
        for dim in (2, 3):
            length = x.shape[dim] - _WINDOW + 1
            total = taps[0] * x.narrow(dim, 0, length)
            for i in range(1, _WINDOW):
                total.add_(x.narrow(dim, i, length), alpha=taps[i])
            x = total
        return x

    a, b = blur(y), blur(t)
    product, squares = a * b, a * a + b * b
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (blur(y * t) - product) + 0.03**2) / (blur(y * y + t * t) - squares + 0.03**2)
    return luminance * structure


def ssim(y: Tensor, t: Tensor) -> Tensor:
    """Wang et al. (2004): an 11x11 Gaussian window of deviation 1.5, each channel by itself."""
    return _mean(_similarity(a, b) for a, b in tiles(y, t, overlap=_WINDOW - 1))

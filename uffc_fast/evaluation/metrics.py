"""Scores that need no network. Each takes [B, 3, H, W] in [0, 1] and gives one value an image."""

import torch
from torch import Tensor

_MAX_PSNR = 100.0  # for identical pictures, so that a mean stays finite


def psnr(y: Tensor, t: Tensor) -> Tensor:
    return (-10 * (y - t).square().mean((1, 2, 3)).log10()).clamp_max(_MAX_PSNR)


def ssim(y: Tensor, t: Tensor) -> Tensor:
    """Wang et al. (2004): an 11x11 Gaussian window of deviation 1.5, each channel by itself."""
    window = torch.exp(-((torch.arange(11.0) - 5) ** 2) / (2 * 1.5**2))
    taps = (window / window.sum()).tolist()

    def blur(x: Tensor) -> Tensor:
        # Shifted sums: a convolution could run in tf32, which the variances cannot bear.
        for dim in (2, 3):
            length = x.shape[dim] - 10
            total = taps[0] * x.narrow(dim, 0, length)
            for i in range(1, 11):
                total.add_(x.narrow(dim, i, length), alpha=taps[i])
            x = total
        return x

    a, b = blur(y), blur(t)
    product, squares = a * b, a * a + b * b
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (blur(y * t) - product) + 0.03**2) / (blur(y * y + t * t) - squares + 0.03**2)
    return (luminance * structure).mean((1, 2, 3))

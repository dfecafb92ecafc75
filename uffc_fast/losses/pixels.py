"""Terms that compare the images themselves.

Each takes the prediction `y` and the target `t`, both [B, 3, H, W], and returns a scalar.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def l1(y: Tensor, t: Tensor) -> Tensor:
    """The mean absolute difference."""
    return (y - t).abs().mean()


def l1_known(y: Tensor, t: Tensor, mask: Tensor) -> Tensor:
    """`l1`, with the pixels where `mask` is 1 counted as right."""
    return ((1 - mask) * (y - t).abs()).mean()


def frequency(y: Tensor, t: Tensor) -> Tensor:
    """The mean magnitude of the orthonormal FFT of the difference."""
    height, width = y.shape[2:]
    by_column = torch.fft.rfft2(y - t).abs().sum((0, 1, 2))
    # The columns that a real FFT leaves out mirror these.
    total = by_column.sum() + by_column[1 : (width + 1) // 2].sum()
    return total / (y.numel() * math.sqrt(height * width))


def wavelet(y: Tensor, t: Tensor) -> Tensor:
    """RMS of the detail bands of an orthonormal one-level Haar transform of the difference."""
    blocks = (y - t).unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    # The three bands have the energy of what each block's mean leaves, in three values for four.
    detail = blocks - blocks.mean((3, 5), keepdim=True)
    # Unlike a square root, a norm has a finite gradient at zero.
    return torch.linalg.vector_norm(detail) / math.sqrt(0.75 * detail.numel())


def _opponent(image: Tensor) -> Tensor:
    red, green, blue = image.unbind(1)
    return torch.stack((red + green + blue, red - green, red + green - 2 * blue), dim=1) / 2


def grain(y: Tensor, t: Tensor) -> Tensor:
    """How far local contrast differs, in two directions at three scales. It is not in the papers.

    Blur scores badly and a texture that is merely shifted scores well, with no network to fetch.
    Brightness and hue are judged apart, or coloured speckle would pass for grey grain.
    """
    y, t, distances = _opponent(y), _opponent(t), []
    for _ in range(3):
        for dim in (2, 3):
            a, b = (F.avg_pool2d(x.diff(dim=dim).abs(), 4, 2) for x in (y, t))
            distances.append(l1(a, b))
        y, t = F.avg_pool2d(y, 2), F.avg_pool2d(t, 2)
    return torch.stack(distances).mean()

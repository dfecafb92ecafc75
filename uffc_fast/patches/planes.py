"""Reducing, enlarging and interpolating tensors whose first two dimensions are a picture's."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 1e-12  # keeps a weighted mean of nothing at zero


def _as_image(x: Tensor, operation: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply to [H, W, ...] an operation on [1, C, H, W]."""
    result = operation(x.reshape(1, *x.shape[:2], -1).permute(0, 3, 1, 2))[0].permute(1, 2, 0)
    return result.reshape(*result.shape[:2], *x.shape[2:])


def pooled(x: Tensor, factor: int) -> Tensor:
    """The means of squares of `factor` pixels a side. Those at the far edges may be cut short."""
    return _as_image(x, lambda image: F.avg_pool2d(image, factor, ceil_mode=True))


def enlarged(x: Tensor, factor: int, shape: Sequence[int], mode: str = "bilinear") -> Tensor:
    """The way back from `pooled`, to the height and width in `shape`."""
    # A side shorter than the factor became one pixel, and need only get its length back.
    factors = [float(min(factor, side)) for side in shape[:2]]
    large = _as_image(x, lambda image: F.interpolate(image, scale_factor=factors, mode=mode))
    return large[: shape[0], : shape[1]]


def halved(x: Tensor) -> Tensor:
    """Half of even sides, through [1, 3, 3, 1] / 8, which aliases less than `pooled` does.

    What lies beyond the edge counts as zero.
    """
    for _ in range(2):
        even, odd = x[0::2], x[1::2]
        x = (even + odd).mul_(3)
        x[1:] += odd[:-1]
        x[:-1] += even[1:]
        x = x.transpose(0, 1)
    return x.div_(64)


def blurred(x: Tensor, times: int = 1) -> Tensor:
    """The mean of the 3x3 pixels round each, with the edge repeated, `times` over."""
    for dim in (0, 1) * times:
        side = x.shape[dim]
        wide = torch.cat([x.narrow(dim, 0, 1), x, x.narrow(dim, side - 1, 1)], dim)
        x = (wide.narrow(dim, 0, side) + wide.narrow(dim, 2, side)).add_(x)
    return x.div_(9**times)


def largest_near(x: Tensor) -> Tensor:
    """The largest of the 3x3 values round each of [H, W], wrapping round at the edges."""
    for dim in (0, 1):
        x = x.roll(1, dim).maximum(x.roll(-1, dim)).maximum(x)
    return x


def membrane(values: Tensor, weight: Tensor) -> Tensor:
    """`values` where `weight` is 1, and a smooth surface stretched between them where it is 0.

    It is push-pull interpolation (Gortler et al., SIGGRAPH 1996), with two of Jacobi's sweeps at
    each scale to bring it near the harmonic one.
    """
    fixed = values * weight
    if max(values.shape[:2]) <= 2:
        surface = fixed.sum((0, 1)) / weight.sum((0, 1)).clamp_min(TINY)
        return torch.addcmul(fixed, surface, 1 - weight)
    share, free = pooled(weight, 2), 1 - weight
    coarse = membrane(pooled(fixed, 2) / share.clamp_min(TINY), (4 * share).clamp_max(1))
    surface = enlarged(coarse, 2, values.shape)
    for _ in range(2):
        surface = blurred(torch.addcmul(fixed, surface, free))
    return torch.addcmul(fixed, surface, free)


def any_within(area: Tensor, size: int) -> Tensor:
    """Whether each square of `size`, a power of two, holds any of `area`; by its top left pixel."""
    for step in (2**power for power in range(size.bit_length() - 1)):
        area = area[step:] | area[:-step]
        area = area[:, step:] | area[:, :-step]
    return area

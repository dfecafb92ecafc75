"""Layouts and number types, which the operations and every back end share."""

import math

import torch
from torch import Tensor


def nhwc(x: Tensor) -> Tensor:
    """[B, C, H, W] as contiguous [B, H, W, C]. It is a view if `x` is channels-last."""
    return x.permute(0, 2, 3, 1).contiguous()


def nchw(x: Tensor) -> Tensor:
    """[B, H, W, C] viewed as channels-last [B, C, H, W]."""
    return x.permute(0, 3, 1, 2)


def joined(image: Tensor, more: Tensor | None) -> Tensor:
    """`image`, with the channels of any `more` after its own."""
    return image if more is None else torch.cat((image, more), dim=-1)


def by_taps(weight: Tensor) -> Tensor:
    """[N, K, k, k] as contiguous [N, k * k, K]."""
    return nhwc(weight).flatten(1, 2)


def from_taps(taps: Tensor) -> Tensor:
    """The inverse of `by_taps`, as a view."""
    side = math.isqrt(taps.shape[1])
    return nchw(taps.unflatten(1, (side, side)))


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type for FFTs, statistics and sums of `dtype`: float32, unless it is wider."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def upcast(x: Tensor) -> Tensor:
    """`x` in its accumulation type. It is `x` itself if that is its type already."""
    return x.to(accumulation_dtype(x.dtype))


def scaled(x: Tensor, factor: Tensor, addend: Tensor | None = None) -> Tensor:
    """addend + x times the number `factor`, in the type of `x`.

    A card would first round a number to that type, and in float16 a small one loses its digits.
    """
    factor, out = factor.view(1) if x.is_cuda else factor, torch.empty_like(x)
    if addend is None:
        return torch.mul(x, factor, out=out)
    return torch.addcmul(addend, x, factor, out=out)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type that a stock convolution of `x` would run in, given autocast's state."""
    if x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def allows_tf32(x: Tensor) -> bool:
    """Whether float32 products of `x` may use tf32, by PyTorch's setting for convolutions."""
    return x.is_cuda and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def spectrum_divisor(dtype: torch.dtype, height: int, width: int) -> float:
    """What the spectrum of a `height` x `width` image is divided by, to be stored in `dtype`.

    The DC bin is the mean times sqrt(HW), which overflows float16 on a large bright image.
    Divided by this, it is at most 32 times the mean.
    """
    if dtype != torch.float16:
        return 1.0
    return max(1.0, math.sqrt(height * width) / 32)

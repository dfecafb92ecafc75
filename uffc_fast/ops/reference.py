"""The published steps, literally, in plain PyTorch: the oracle and the baseline.

Under autocast only the convolutions run in half precision. Nothing here is tuned.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast.ops.backends.protocol import CLIP_MARGIN
from uffc_fast.ops.tensors import accumulation_dtype, upcast


class UnitWeights(NamedTuple):
    """The parameters of an unbiased unit of C channels. An ablation leaves one out."""

    position: Tensor | None  # [H, W // 2 + 1]
    range_weight: Tensor  # [2C, 2C + 1, k, k]; without a position map, [2C, 2C, k, k]
    inverse_weight: Tensor | None  # the same, 3x3
    skip_logit: Tensor | None  # a scalar


def hermitian(pairs: Tensor, width: int) -> Tensor:
    """[B, C, 2, H, W // 2 + 1] with its outer columns projected, as the CPU's inverse FFT takes it.

    cuFFT's result is undefined otherwise.
    """
    projected = pairs.to(accumulation_dtype(pairs.dtype), copy=True)
    for column in (0, -1) if width % 2 == 0 else (0,):
        values = upcast(pairs[..., column])
        real, imaginary = values.flip(-1).roll(1, -1).unbind(2)
        projected[..., column] = (values + torch.stack((real, -imaginary), dim=2)) / 2
    return projected


class Fourier:
    """The steps of a unit that not every runtime has. An exporter replaces them."""

    def spectrum(self, x: Tensor) -> Tensor:
        """[B, C, H, W] -> [B, 2C, H, W // 2 + 1], real and imaginary parts interleaved."""
        bins = torch.fft.rfft2(upcast(x), norm="ortho")
        return torch.stack((bins.real, bins.imag), dim=2).flatten(1, 2)

    def image(self, spectrum: Tensor, height: int, width: int) -> Tensor:
        """The inverse of `spectrum`."""
        pairs = spectrum.unflatten(1, (-1, 2))
        pairs = upcast(pairs) if pairs.is_cpu else hermitian(pairs, width)
        bins = torch.complex(pairs[:, :, 0], pairs[:, :, 1])
        return torch.fft.irfft2(bins, s=(height, width), norm="ortho")

    def roll_rows(self, x: Tensor, shift: int) -> Tensor:
        """`x` rolled along its last axis but one."""
        return torch.roll(x, (shift,), (-2,))  # a trace fixes a shift that is not in a list


_FFT = Fourier()


def _convolve(spectrum: Tensor, position: Tensor | None, weight: Tensor, dilation: int) -> Tensor:
    """Reflect-padded, with the position map as one more channel."""
    if position is not None:
        plane = position.to(spectrum.dtype).expand(spectrum.shape[0], 1, -1, -1)
        spectrum = torch.cat((spectrum, plane), dim=1)
    if pad := weight.shape[-1] // 2 * dilation:
        spectrum = F.pad(spectrum, (pad,) * 4, mode="reflect")
    return F.conv2d(spectrum, weight, dilation=dilation)


def adaclip(z: Tensor, x: Tensor, share: float) -> Tensor:
    """`z` with the mean of `x`, clipped to a little more than its range; or `share` of the way."""
    x, dims = x.to(z.dtype), (1, 2, 3)
    shifted = z - z.mean(dims, keepdim=True) + x.mean(dims, keepdim=True)
    low = x.detach().amin(dims, keepdim=True) - CLIP_MARGIN
    high = x.detach().amax(dims, keepdim=True) + CLIP_MARGIN
    clipped = shifted.clamp(low, high)
    return clipped if share == 1 else z + share * (clipped - z)


def unbiased_unit(x: Tensor, weights: UnitWeights, clip: float, fourier: Fourier = _FFT) -> Tensor:
    """UFFC's unit on [B, C, H, W]. The position map is already of that size."""
    _, _, height, width = x.shape
    position = weights.position
    spectrum = fourier.spectrum(x)
    y = F.relu(_convolve(spectrum, position, weights.range_weight, dilation=1))
    if weights.inverse_weight is not None:
        y = fourier.roll_rows(y, height // 2)
        if position is not None:
            position = fourier.roll_rows(position, height // 2)
        y = _convolve(y, position, weights.inverse_weight, dilation=2)
        y = fourier.roll_rows(y, -(height // 2))
    if weights.skip_logit is not None:
        skip = torch.sigmoid(weights.skip_logit)
        y = skip * spectrum + (1 - skip) * y.to(spectrum.dtype)
    z = fourier.image(y, height, width)
    if clip:
        z = adaclip(z, x, share=clip)
    return z.to(x.dtype)


def norm_relu(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """ReLU(norm(x))."""
    return F.relu(norm(x))


def ffc_unit(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, fourier: Fourier = _FFT) -> Tensor:
    """LaMa's unit on [B, C, H, W]."""
    _, _, height, width = x.shape
    y = norm_relu(conv(fourier.spectrum(x)), norm)
    return fourier.image(y, height, width).to(x.dtype)


def _replicated(x: Tensor, count: int, dim: int) -> Tensor:
    """Not by `F.pad`, whose gradient Inductor gives the wrong strides beside a convolution."""
    first, last = x.narrow(dim, 0, 1), x.narrow(dim, -1, 1)
    return torch.cat([first] * count + [x] + [last] * count, dim)


def aggregate(x: Tensor, attention: Tensor) -> Tensor:
    """FAR's prior attention as published: the patches are a transposed convolution's filters."""
    batch, channels, height, width = x.shape
    grid = round(attention.shape[1] ** 0.5)
    rows, columns = height // grid, width // grid
    padded = _replicated(_replicated(x, rows // 2, dim=2), columns // 2, dim=3)
    patches = F.unfold(padded, (2 * rows, 2 * columns), stride=(rows, columns))
    filters = patches.transpose(1, 2).reshape(-1, channels, 2 * rows, 2 * columns)
    weights = attention.to(x.dtype).transpose(1, 2).reshape(1, -1, grid, grid)
    out = F.conv_transpose2d(
        weights, filters, stride=(rows, columns), padding=(rows // 2, columns // 2), groups=batch
    )
    return out.reshape(x.shape) / 4

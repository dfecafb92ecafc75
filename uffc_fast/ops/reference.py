"""The published steps, literally, in plain PyTorch: the oracle and the baseline.

Under autocast only the convolutions run in half precision. Nothing here is tuned.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast.ops import portable
from uffc_fast.ops.primitives import CLIP_MARGIN, Window, wide


def convolve(x: Tensor, weight: Tensor, window: Window) -> Tensor:
    pad = window.padding(weight)
    if pad:
        x = F.pad(x, (pad,) * 4, mode="reflect")
    return F.conv2d(x, weight, stride=window.stride, dilation=window.dilation)


def norm_relu(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    return F.relu(norm(x))


def _spectrum(x: Tensor) -> Tensor:
    """[B, C, H, W] -> [B, 2C, H, W // 2 + 1], real and imaginary parts interleaved."""
    if portable.is_exporting():
        return portable.spectrum(x)
    s = torch.fft.rfft2(x.to(wide(x.dtype)), norm="ortho")
    return torch.stack((s.real, s.imag), dim=2).flatten(1, 2)


def hermitian(pairs: Tensor, width: int) -> Tensor:
    """[B, C, 2, H, W // 2 + 1] with its outer columns projected, as the CPU's inverse FFT takes it.

    cuFFT's result is undefined otherwise.
    """
    projected = pairs.to(wide(pairs.dtype), copy=True)
    for column in (0, -1) if width % 2 == 0 else (0,):
        values = pairs[..., column].to(projected.dtype)
        real, imaginary = values.flip(-1).roll(1, -1).unbind(2)
        projected[..., column] = (values + torch.stack((real, -imaginary), dim=2)) / 2
    return projected


def _image(spectrum: Tensor, size: torch.Size) -> Tensor:
    if portable.is_exporting():
        return portable.image(spectrum, size)
    pairs = spectrum.unflatten(1, (-1, 2))
    pairs = pairs.to(wide(pairs.dtype)) if pairs.is_cpu else hermitian(pairs, size[1])
    return torch.fft.irfft2(torch.complex(pairs[:, :, 0], pairs[:, :, 1]), s=size, norm="ortho")


def _append(spectrum: Tensor, position: Tensor | None) -> Tensor:
    if position is None:
        return spectrum
    plane = position.to(spectrum.dtype).expand(spectrum.shape[0], 1, -1, -1)
    return torch.cat((spectrum, plane), dim=1)


def unbiased_unit(
    x: Tensor,
    position: Tensor | None,
    range_weight: Tensor,
    inverse_weight: Tensor | None,
    skip_logit: Tensor | None,
    clip: bool,
) -> Tensor:
    s = _spectrum(x)
    y = F.relu(convolve(_append(s, position), range_weight, Window()))
    if inverse_weight is not None:
        half, roll = (
            x.shape[-2] // 2,
            portable.roll if portable.is_exporting() else torch.roll,
        )
        rolled = None if position is None else roll(position, half, -2)
        y = convolve(_append(roll(y, half, -2), rolled), inverse_weight, Window(dilation=2))
        y = roll(y, -half, -2)
    if skip_logit is not None:
        skip = torch.sigmoid(skip_logit)
        y = skip * s + (1 - skip) * y.to(s.dtype)
    z = _image(y, x.shape[-2:])
    if clip:
        image, dims = x.to(z.dtype), (1, 2, 3)
        z = z - z.mean(dims, keepdim=True) + image.mean(dims, keepdim=True)
        low = image.detach().amin(dims, keepdim=True) - CLIP_MARGIN
        high = image.detach().amax(dims, keepdim=True) + CLIP_MARGIN
        z = z.clamp(low, high)
    return z.to(x.dtype)


def ffc_unit(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
    y = norm_relu(conv(_spectrum(x)), norm)
    return _image(y, x.shape[-2:]).to(x.dtype)


def aggregate(x: Tensor, attention: Tensor) -> Tensor:
    """FAR's prior attention as published: the patches are a transposed convolution's filters."""
    batch, channels, height, width = x.shape
    grid = round(attention.shape[1] ** 0.5)
    rows, columns = height // grid, width // grid
    padded = F.pad(x, (columns // 2, columns // 2, rows // 2, rows // 2), mode="replicate")
    cut = F.unfold(padded, (2 * rows, 2 * columns), stride=(rows, columns))
    filters = cut.transpose(1, 2).reshape(-1, channels, 2 * rows, 2 * columns)
    weights = attention.to(x.dtype).transpose(1, 2).reshape(1, -1, grid, grid)
    out = F.conv_transpose2d(
        weights, filters, stride=(rows, columns), padding=(rows // 2, columns // 2), groups=batch
    )
    return out.reshape(x.shape) / 4

"""The real FFTs in the primitives' layouts, in float32 or wider."""

import torch
from torch import Tensor

from uffc_fast.ops.tensors import accumulation_dtype, upcast


def _paired_columns(spectrum: Tensor, width: int) -> Tensor:
    """Those that also stand for their conjugates: all but the first and an even width's last."""
    return spectrum[:, :, 1 : (width + 1) // 2]


def forward(x: Tensor, scale: float = 1, adjoint: bool = False) -> Tensor:
    """`Primitives.spectrum`, before it is rounded to its type."""
    bins = torch.fft.rfft2(upcast(x), dim=(1, 2), norm="ortho")
    spectrum = torch.view_as_real(bins.contiguous()).flatten(3)
    if adjoint:
        _paired_columns(spectrum, width=x.shape[2]).mul_(2)
    return spectrum if scale == 1 else spectrum.mul_(scale)


def inverse(spectrum: Tensor, width: int, scale: float = 1, adjoint: bool = False) -> Tensor:
    """`Primitives.image`, before it is rounded to its type."""
    spectrum = spectrum.to(accumulation_dtype(spectrum.dtype), copy=True)
    if adjoint:
        _paired_columns(spectrum, width).mul_(0.5)
    if scale != 1:
        spectrum.mul_(scale)
    bins = torch.view_as_complex(spectrum.unflatten(3, (-1, 2)))
    if not bins.is_cpu:  # the CPU's FFT ignores the non-Hermitian part by itself
        project_hermitian(bins, width)
    size = (bins.shape[1], width)
    return torch.fft.irfft2(bins, s=size, dim=(1, 2), norm="ortho").contiguous()


def project_hermitian(z: Tensor, width: int) -> None:
    """In the first column, and the last for even `width`: z[r] <- (z[r] + conj(z[-r])) / 2."""
    outer = z[:, :, :: width // 2] if width % 2 == 0 else z[:, :, :1]
    mirrored = outer.flip(1).roll(1, 1)
    outer.add_(mirrored.conj()).mul_(0.5)


def dc_bins(spectrum: Tensor) -> Tensor:
    """[B, C]: a view of the real part of each channel's bin of frequency zero."""
    return spectrum[:, 0, 0, ::2]

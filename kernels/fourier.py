"""The Fourier primitives: a pass of ours, cuFFT, and another pass of ours.

Two real channels go through one complex FFT. That is the same arithmetic as two real FFTs, and it
avoids both faults of the real inverse: PyTorch clones its input, and cuFFT leaves its result
undefined unless that input is Hermitian. `planes` has the passes on the image's side, and `spectra`
those on the spectrum's. `Primitives` says what each function takes and returns.
"""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from uffc_fast.kernels import planes, spectra
from uffc_fast.kernels.launch import Kernel, tile

_POSITIONS = 64  # in a tile
_IMAGE_CHANNELS, _SPECTRUM_CHANNELS = 64, 32  # the most in a tile; a spectrum's have two parts


class _Size(NamedTuple):
    """An image's shape, and the launches that cover it and its spectrum."""

    batch: int
    height: int
    width: int
    channels: int

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def bins(self) -> int:
        return self.height * (self.width // 2 + 1)

    def _tiles(self, positions: int, most_channels: int) -> tuple[int, int]:
        across = tile(self.channels, most_channels)
        return triton.cdiv(positions, _POSITIONS), triton.cdiv(self.channels, across)

    def _launch(self, kernel: Kernel, positions: int, most: int, **arguments: object) -> None:
        down, across = self._tiles(positions, most)
        kernel[self.batch * down, across](
            **arguments, C=self.channels, BP=_POSITIONS, BC=tile(self.channels, most), num_warps=8
        )

    def over_image(self, kernel: Kernel, **arguments: object) -> None:
        self._launch(kernel, self.pixels, _IMAGE_CHANNELS, pixels=self.pixels, **arguments)

    def over_spectrum(self, kernel: Kernel, scale: float, **arguments: object) -> None:
        """`scale` multiplies the orthonormal transform."""
        sizes = {"height": self.height, "width": self.width, "scale": self.normalised(scale)}
        self._launch(kernel, self.bins, _SPECTRUM_CHANNELS, **sizes, **arguments)

    def normalised(self, scale: float) -> float:
        return scale / math.sqrt(self.pixels)

    def new_planes(self, like: Tensor) -> Tensor:
        pairs = (self.channels + 1) // 2
        return like.new_empty(self.batch, pairs, self.height, self.width, 2, dtype=torch.float32)

    def new_spectrum(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        columns = self.width // 2 + 1
        return like.new_empty(self.batch, self.height, columns, 2 * self.channels, dtype=dtype)

    def new_partials(self, like: Tensor) -> Tensor:
        """Three slots for each program of `over_image`."""
        count = math.prod(self._tiles(self.pixels, _IMAGE_CHANNELS))
        return like.new_empty(self.batch, count, 3, dtype=torch.float32)


def _fft(pairs: Tensor) -> Tensor:
    return torch.view_as_real(torch.fft.fft2(torch.view_as_complex(pairs)).contiguous())


def _inverse_planes(spectrum: Tensor, size: _Size, scale: float, adjoint: bool) -> Tensor:
    pairs = size.new_planes(spectrum)
    paired = 0.5 if adjoint else 1.0
    size.over_spectrum(spectra.tangle, scale, spectrum=spectrum, planes=pairs, paired=paired)
    # With this `norm` the inverse has no scaling pass.
    pairs = torch.fft.ifft2(torch.view_as_complex(pairs), norm="forward")
    return torch.view_as_real(pairs.contiguous())


def spectrum(x: Tensor, dtype: torch.dtype, scale: float, adjoint: bool = False) -> Tensor:
    """The real FFT of an image."""
    size = _Size(*x.shape)
    pairs = size.new_planes(x)
    size.over_image(planes.to_planes, x=x, planes=pairs)
    pairs = _fft(pairs)
    out = size.new_spectrum(x, dtype)
    paired = 2.0 if adjoint else 1.0
    size.over_spectrum(spectra.untangle, scale, planes=pairs, spectrum=out, paired=paired)
    return out


def spectrum_and_range(x: Tensor, dtype: torch.dtype, scale: float) -> tuple[Tensor, Tensor]:
    """The real FFT of an image, and its mean, minimum and maximum."""
    size = _Size(*x.shape)
    pairs, partials = size.new_planes(x), size.new_partials(x)
    size.over_image(planes.to_planes_with_range, x=x, planes=pairs, partials=partials)
    pairs = _fft(pairs)
    out, ranges = size.new_spectrum(x, dtype), partials.new_empty(size.batch, 3)
    size.over_spectrum(
        spectra.untangle_with_range,
        scale,
        planes=pairs,
        spectrum=out,
        partials=partials,
        count=partials.shape[1],
        ranges=ranges,
    )
    return out, ranges


def skip_clip_backward(
    grad: Tensor, delta: Tensor, logit: Tensor, clip: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of the spectrum that `skip_clip` took, and the sums for the other gradients."""
    size = _Size(*grad.shape)
    pairs, partials = size.new_planes(grad), size.new_partials(grad)
    size.over_image(
        planes.to_planes_unclipped, grad=grad, delta=delta, planes=pairs, partials=partials
    )
    pairs = _fft(pairs)
    out, sums = size.new_spectrum(grad, delta.dtype), partials.new_empty(size.batch, 2)
    size.over_spectrum(
        spectra.untangle_gradient,
        scale=1,
        planes=pairs,
        spectrum=out,
        partials=partials,
        count=partials.shape[1],
        sums=sums,
        logit=logit,
        CLIP=clip,
    )
    return out, sums


def image(
    spectrum: Tensor,
    width: int,
    dtype: torch.dtype,
    scale: float,
    adjoint: bool = False,
    addend: Tensor | None = None,
) -> Tensor:
    """The inverse real FFT, plus any `addend`."""
    batch, height, _, parts = spectrum.shape
    size = _Size(batch, height, width, channels=parts // 2)
    pairs = _inverse_planes(spectrum, size, scale, adjoint)
    out = spectrum.new_empty(size, dtype=dtype)
    size.over_image(planes.from_planes, planes=pairs, out=out, addend=addend)
    return out


def skip_clip(
    y: Tensor,
    x: Tensor,
    ranges: Tensor | None,
    logit: Tensor,
    scale: float,
    keep_delta: bool,
    residual: bool,
    margin: float,
) -> tuple[Tensor, Tensor | None]:
    """The inverse FFT of `y`, the dynamic skip, and AdaClip to `margin` beyond `ranges`."""
    size = _Size(*x.shape)
    pairs = _inverse_planes(y, size, scale, adjoint=False)
    out = torch.empty_like(x)
    delta = torch.empty_like(x, dtype=y.dtype) if keep_delta else None
    size.over_image(
        planes.from_planes_skip_clip,
        planes=pairs,
        out=out,
        delta=delta,
        x=x,
        ranges=ranges,
        logit=logit,
        spectrum=y,
        bins=size.bins,
        scale=size.normalised(scale),
        margin=margin,
        CLIP=ranges is not None,
        KEEP_DELTA=keep_delta,
        RESIDUAL=residual,
        ALL_CHANNELS=triton.next_power_of_2(size.channels),
    )
    return out, delta


def spectrum_and_skip_backward(
    grad_spectrum: Tensor,
    grad: Tensor,
    delta: Tensor,
    sums: Tensor,
    logit: Tensor,
    residual: bool = False,
) -> Tensor:
    """The gradient of the unit's input."""
    size = _Size(*grad.shape)
    pairs = _inverse_planes(grad_spectrum, size, scale=1, adjoint=True)
    out = torch.empty_like(grad)
    size.over_image(
        planes.from_planes_input_gradient,
        planes=pairs,
        out=out,
        grad=grad,
        delta=delta,
        sums=sums,
        logit=logit,
        RESIDUAL=residual,
    )
    return out

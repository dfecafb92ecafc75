"""The Fourier primitives: a pass of ours, cuFFT, and another pass of ours.

Two real channels go through one complex FFT. That is the same arithmetic as two real FFTs, and it
avoids both faults of the real inverse: PyTorch clones its input, and cuFFT leaves its result
undefined unless that input is Hermitian. `planes` has the passes on the image's side, and `spectra`
those on the spectrum's.

Each function is first told whether it `may_multiply`. If so, the two passes transform a small plane
in bfloat16 by themselves, with `tables`. `Primitives` says what else they take, and return.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from uffc_fast.kernels import planes, spectra, tables
from uffc_fast.kernels.launch import Kernel, tile

_POSITIONS = 64  # in a tile, round cuFFT
_IMAGE_CHANNELS, _SPECTRUM_CHANNELS = 64, 32  # the most in a tile; a spectrum's have two parts


class _Between(NamedTuple):
    """What one pass hands to the other. The fields are the kernels' keywords."""

    planes: Tensor
    units: Tensor | None = None


class _Tiling(NamedTuple):
    """How one image, or its spectrum, is shared out."""

    programs: int  # over the positions
    blocks: int  # of channels
    positions: int  # in a tile
    channels: int


class _Transform(NamedTuple):
    """An image's shape, and the launches that cover it and its spectrum."""

    batch: int
    height: int
    width: int
    channels: int
    by_tables: bool
    inverse: bool

    @property
    def bins(self) -> int:
        return self.height * (self.width // 2 + 1)

    @property
    def lines(self) -> int:
        """Of an image, as `planes` counts them."""
        return self.height if self.by_tables else 1

    def _tiling(self, lines: int, positions: int, most_channels: int) -> _Tiling:
        down = tables.STEP if self.by_tables else _POSITIONS
        across = tile(self.channels, most_channels)
        programs = lines * triton.cdiv(positions // lines, down)
        return _Tiling(programs, triton.cdiv(self.channels, across), down, across)

    @property
    def _image_tiling(self) -> _Tiling:
        return self._tiling(self.lines, self.height * self.width, _IMAGE_CHANNELS)

    def _launch(self, kernel: Kernel, tiling: _Tiling, **arguments: object) -> None:
        programs, blocks, down, across = tiling
        if self.by_tables:  # its loops have at most four steps
            arguments["num_stages"] = 2
        kernel[self.batch * programs, blocks](**arguments, C=self.channels, BP=down, BC=across)

    def over_image(self, kernel: Kernel, between: _Between, **arguments: object) -> None:
        device, length = between.planes.device, self.height * self.width // self.lines
        table = tables.for_rows(self.width, self.inverse, device) if self.by_tables else None
        arguments |= between._asdict()
        self._launch(
            kernel,
            self._image_tiling,
            table=table,
            length=length,
            num_warps=4 if self.by_tables else 8,
            **arguments,
        )

    def over_spectrum(
        self, kernel: Kernel, between: _Between, scale: float, **arguments: object
    ) -> None:
        """`scale` multiplies the orthonormal transform."""
        table, tiling = None, self._tiling(1, self.bins, _SPECTRUM_CHANNELS)
        if self.by_tables:  # with the image's channels, since they share their units
            table = tables.for_columns(self.height, self.inverse, between.planes.device)
            tiling = self._tiling(self.width // 2 + 1, self.bins, _IMAGE_CHANNELS)
        sizes = {"height": self.height, "width": self.width, "scale": self.normalised(scale)}
        self._launch(
            kernel, tiling, table=table, **between._asdict(), **sizes, num_warps=8, **arguments
        )

    def normalised(self, scale: float) -> float:
        return scale / math.sqrt(self.height * self.width)

    def new_between(self, like: Tensor) -> _Between:
        if not self.by_tables:
            shape = (self.batch, (self.channels + 1) // 2, self.height, self.width, 2)
            return _Between(like.new_empty(shape, dtype=torch.float32))
        return _Between(
            like.new_empty(self[:4], dtype=torch.float16),
            like.new_empty(*self[:3], self._image_tiling.blocks, dtype=torch.float32),
        )

    def new_spectrum(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        columns = self.width // 2 + 1
        return like.new_empty(self.batch, self.height, columns, 2 * self.channels, dtype=dtype)

    def new_partials(self, like: Tensor) -> Tensor:
        """Three slots for each program of `over_image`."""
        programs, blocks, *_ = self._image_tiling
        return like.new_empty(self.batch, programs * blocks, 3, dtype=torch.float32)

    def _through_cufft(self, between: _Between) -> _Between:
        if self.by_tables:
            return between
        pairs = torch.view_as_complex(between.planes)
        # With this `norm` the inverse has no scaling pass.
        pairs = torch.fft.ifft2(pairs, norm="forward") if self.inverse else torch.fft.fft2(pairs)
        return _Between(torch.view_as_real(pairs.contiguous()))

    def from_image(self, kernel: Kernel, like: Tensor, **arguments: object) -> _Between:
        """All of a forward transform but its last pass."""
        between = self.new_between(like)
        self.over_image(kernel, between, **arguments)
        return self._through_cufft(between)

    def from_spectrum(self, spectrum: Tensor, scale: float, adjoint: bool) -> _Between:
        """All of an inverse transform but its last pass."""
        between, paired = self.new_between(spectrum), 0.5 if adjoint else 1.0
        self.over_spectrum(spectra.tangle, between, scale, spectrum=spectrum, paired=paired)
        return self._through_cufft(between)


def _transform(
    may_multiply: bool, shape: Sequence[int], *dtypes: torch.dtype, inverse: bool
) -> _Transform:
    """For an image of `shape`. The tables' error suits no type but bfloat16."""
    batch, height, width, channels = shape
    suits = set(dtypes) == {torch.bfloat16} and max(height, width) <= tables.LONGEST_SIDE
    return _Transform(batch, height, width, channels, may_multiply and suits, inverse)


def spectrum(
    may_multiply: bool, x: Tensor, dtype: torch.dtype, scale: float, adjoint: bool = False
) -> Tensor:
    """The real FFT of an image."""
    transform = _transform(may_multiply, x.shape, x.dtype, dtype, inverse=False)
    between = transform.from_image(planes.to_planes, x, x=x)
    out, paired = transform.new_spectrum(x, dtype), 2.0 if adjoint else 1.0
    transform.over_spectrum(spectra.untangle, between, scale, spectrum=out, paired=paired)
    return out


def spectrum_and_range(
    may_multiply: bool, x: Tensor, dtype: torch.dtype, scale: float
) -> tuple[Tensor, Tensor]:
    """The real FFT of an image, and its mean, minimum and maximum."""
    transform = _transform(may_multiply, x.shape, x.dtype, dtype, inverse=False)
    partials = transform.new_partials(x)
    between = transform.from_image(planes.to_planes_with_range, x, x=x, partials=partials)
    out, ranges = transform.new_spectrum(x, dtype), partials.new_empty(len(x), 3)
    transform.over_spectrum(
        spectra.untangle_with_range,
        between,
        scale,
        spectrum=out,
        partials=partials,
        count=partials.shape[1],
        ranges=ranges,
    )
    return out, ranges


def skip_clip_backward(
    may_multiply: bool, grad: Tensor, delta: Tensor, logit: Tensor, clip: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of the spectrum that `skip_clip` took, and the sums for the other gradients."""
    transform = _transform(may_multiply, grad.shape, grad.dtype, delta.dtype, inverse=False)
    partials = transform.new_partials(grad)
    between = transform.from_image(
        planes.to_planes_unclipped, grad, grad=grad, delta=delta, partials=partials
    )
    out, sums = transform.new_spectrum(grad, delta.dtype), partials.new_empty(len(grad), 2)
    transform.over_spectrum(
        spectra.untangle_gradient,
        between,
        scale=1,
        spectrum=out,
        partials=partials,
        count=partials.shape[1],
        sums=sums,
        logit=logit,
        CLIP=clip,
    )
    return out, sums


def image(
    may_multiply: bool,
    spectrum: Tensor,
    width: int,
    dtype: torch.dtype,
    scale: float,
    adjoint: bool = False,
    addend: Tensor | None = None,
) -> Tensor:
    """The inverse real FFT, plus any `addend`."""
    batch, height, _, parts = spectrum.shape
    shape = (batch, height, width, parts // 2)
    transform = _transform(may_multiply, shape, dtype, spectrum.dtype, inverse=True)
    between = transform.from_spectrum(spectrum, scale, adjoint)
    out = spectrum.new_empty(shape, dtype=dtype)
    transform.over_image(planes.from_planes, between, out=out, addend=addend)
    return out


def skip_clip(
    may_multiply: bool,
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
    transform = _transform(may_multiply, x.shape, x.dtype, y.dtype, inverse=True)
    between = transform.from_spectrum(y, scale, adjoint=False)
    out = torch.empty_like(x)
    delta = torch.empty_like(x, dtype=y.dtype) if keep_delta else None
    transform.over_image(
        planes.from_planes_skip_clip,
        between,
        out=out,
        delta=delta,
        x=x,
        ranges=ranges,
        logit=logit,
        dc_bins=y[:, 0, 0],
        lines=transform.lines,
        bins=transform.bins,
        scale=transform.normalised(scale),
        margin=margin,
        CLIP=ranges is not None,
        KEEP_DELTA=keep_delta,
        RESIDUAL=residual,
        ALL_CHANNELS=triton.next_power_of_2(transform.channels),
    )
    return out, delta


def spectrum_and_skip_backward(
    may_multiply: bool,
    grad_spectrum: Tensor,
    grad: Tensor,
    delta: Tensor,
    sums: Tensor,
    logit: Tensor,
    residual: bool = False,
) -> Tensor:
    """The gradient of the unit's input."""
    transform = _transform(may_multiply, grad.shape, grad.dtype, grad_spectrum.dtype, inverse=True)
    between = transform.from_spectrum(grad_spectrum, scale=1, adjoint=True)
    out = torch.empty_like(grad)
    transform.over_image(
        planes.from_planes_input_gradient,
        between,
        out=out,
        grad=grad,
        delta=delta,
        sums=sums,
        logit=logit,
        lines=transform.lines,
        RESIDUAL=residual,
    )
    return out

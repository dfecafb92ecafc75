"""What a back end provides.

Primitives are pure functions with no autograd, and every implementation takes and returns the
same formats, so any call can go to any back end:

- an image is contiguous [B, H, W, C];
- a spectrum is contiguous [B, H, W // 2 + 1, 2C], real and imaginary parts interleaved;
- a weight has PyTorch's shape and any floating type. With a position map it has one more input
  channel than the tensor that it is applied to.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

CLIP_MARGIN = 0.5


def nhwc(x: Tensor) -> Tensor:
    """The primitives' layout; a view if `x` is channels-last."""
    return x.permute(0, 2, 3, 1).contiguous()


def nchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type for FFTs and statistics: float32, unless the input is wider."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def allows_tf32(x: Tensor) -> bool:
    """Float32 products follow PyTorch's setting for convolutions."""
    return x.is_cuda and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


class Window(NamedTuple):
    """Where a reflect-padded convolution reads."""

    dilation: int = 1
    rolled: bool = False  # as if the rows were rolled by H // 2 before, and back after
    stride: int = 1
    transposed: bool = False  # twice the size: 3x3 or 4x4, stride 2, zero padding 1

    def padding(self, weight: Tensor) -> int:
        return weight.shape[-1] // 2 * self.dilation

    def roll(self, height: int) -> int:
        return height // 2 if self.rolled else 0


class Norm(NamedTuple):
    """A BatchNorm with its statistics settled. `var` is the population variance."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    var: Tensor
    eps: float


class Primitives(Protocol):
    def spectrum(self, x: Tensor, dtype: torch.dtype, scale: float, inner: float) -> Tensor:
        """`scale` times the orthonormal real FFT.

        Columns that stand for a conjugate pair are also multiplied by `inner`: 2 makes this the
        adjoint of `image`.
        """

    def image(
        self, spectrum: Tensor, width: int, dtype: torch.dtype, scale: float, inner: float
    ) -> Tensor:
        """The inverse transform of the Hermitian part. `inner` = 0.5 is `spectrum`'s adjoint."""

    def spectrum_and_range(
        self, x: Tensor, dtype: torch.dtype, scale: float
    ) -> tuple[Tensor, Tensor]:
        """`spectrum`, and each image's mean, minimum and maximum as [B, 3]."""

    def skip_clip(
        self, y: Tensor, x: Tensor, stats: Tensor | None, logit: Tensor, scale: float, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Inverse FFT of `y`, dynamic skip and, given `stats`, AdaClip.

        With `keep` it also returns the *change*, out - x in `y`'s type, NaN where clipped. That
        one tensor gives the backward pass both the clip's gate and the logit's gradient.
        """

    def skip_clip_backward(
        self, grad: Tensor, change: Tensor, logit: Tensor, clip: bool
    ) -> tuple[Tensor, Tensor]:
        """The gradient of `y` at scale 1, and [B, 2] sums.

        The sums are the mean of the gated gradient (0 without `clip`), and each image's share of
        the logit's gradient.
        """

    def input_gradient(
        self, grad_spectrum: Tensor, grad: Tensor, change: Tensor, sums: Tensor, logit: Tensor
    ) -> Tensor:
        """The unit's input gradient: through the spectrum, the skip and the mean."""

    def convolve(
        self, x: Tensor, weight: Tensor, position: Tensor | None, window: Window, relu: bool
    ) -> Tensor:
        """Convolve `x`, with the [H, W] map `position` as an extra channel, in `x`'s type."""

    def convolve_backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        window: Window,
        gated: bool,
        input_grad: bool,
        weight_grad: bool = True,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Gradients of `x`, `weight` and `position`. `gated` says that `x` came from a ReLU.

        The first is None without `input_grad`, and the others without `weight_grad`.
        """

    def batch_norm_relu(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`norm_relu` with the batch's own mean and variance, which it returns too."""

    def norm_relu(self, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        """residual + ReLU(BatchNorm(x))."""

    def norm_relu_backward(
        self, grad: Tensor, x: Tensor, norm: Norm, batch: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gradients of `x`, weight and bias. `batch` says that the statistics came from `x`."""

    def relu_signs(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """ReLU(x + residual), and where it is positive, eight elements a byte, lowest bit first.

        The number of elements is a multiple of 8.
        """

    def gate(self, grad: Tensor, signs: Tensor) -> Tensor:
        """The backward pass of `relu_signs`."""

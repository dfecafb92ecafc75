"""What a back end provides.

Primitives are pure functions with no autograd. Every implementation takes and returns the same
formats, so any call can go to any back end:

- an *image* is contiguous [B, H, W, C];
- a *spectrum* is contiguous [B, H, W // 2 + 1, 2C], real and imaginary parts interleaved;
- a weight has PyTorch's shape and any floating type. With a position map it has one more input
  channel than the tensor that it is applied to.

The first argument of each is a tensor on the device that the call runs on.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from uffc_fast.kernels.problem import Epilogue

CLIP_MARGIN = 0.5  # how far AdaClip lets the unit's output pass its input's range
PLAIN = Epilogue()  # of a convolution with nothing folded in


class Geometry(NamedTuple):
    """Where a convolution reads. It is padded by half its kernel's reach."""

    dilation: int = 1
    rolled: bool = False  # as if the rows were rolled by H // 2 before, and back after
    stride: int = 1
    transposed: bool = False  # twice the size: 3x3 or 4x4, stride 2, zero padding 1
    zero_padded: bool = False  # or else reflected

    def padding(self, weight: Tensor) -> int:
        """How many pixels are added on each side, for a kernel of `weight`'s size."""
        return weight.shape[-1] // 2 * self.dilation

    def reflection(self, weight: Tensor) -> int:
        """How many of those pixels are reflected ones."""
        return 0 if self.transposed or self.zero_padded else self.padding(weight)

    def output_shape(self, x: Tensor, weight: Tensor) -> tuple[int, int, int, int]:
        """The shape of the convolution of the image `x`."""
        batch, height, width, _ = x.shape
        if self.transposed:
            return batch, 2 * height, 2 * width, weight.shape[1]
        spare = 2 * self.padding(weight) - self.dilation * (weight.shape[-1] - 1) - 1
        height, width = ((size + spare) // self.stride + 1 for size in (height, width))
        return batch, height, width, weight.shape[0]

    def roll(self, height: int) -> int:
        """By how many rows an image of that `height` is rolled."""
        return height // 2 if self.rolled else 0


class NormParams(NamedTuple):
    """A BatchNorm whose statistics are known, and its ReLU. `var` is the population variance."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    var: Tensor
    eps: float
    leak: float = 0.0  # the ReLU's slope below zero


class ConvolutionGrads(NamedTuple):
    """The gradients of a convolution's operands. One that was not asked for is None."""

    x: Tensor | None
    weight: Tensor | None = None
    position: Tensor | None = None


class Primitives(Protocol):
    """The operations that the fast path is composed from."""

    def spectrum(
        self, x: Tensor, dtype: torch.dtype, scale: float, adjoint: bool = False
    ) -> Tensor:
        """`scale` times the orthonormal real FFT of the image `x`, in `dtype`.

        With `adjoint` it is the adjoint of `image`: the columns that stand for a conjugate pair
        are doubled.
        """

    def image(
        self,
        spectrum: Tensor,
        width: int,
        dtype: torch.dtype,
        scale: float,
        adjoint: bool = False,
        addend: Tensor | None = None,
    ) -> Tensor:
        """`scale` times the inverse FFT of `spectrum`'s Hermitian part, plus `addend`, in `dtype`.

        With `adjoint` it is the adjoint of `spectrum`: the columns that stand for a conjugate pair
        are halved.
        """

    def spectrum_and_range(
        self, x: Tensor, dtype: torch.dtype, scale: float
    ) -> tuple[Tensor, Tensor]:
        """`spectrum`, and each image's mean, minimum and maximum as [B, 3]."""

    def skip_clip(
        self,
        y: Tensor,
        x: Tensor,
        ranges: Tensor | None,
        logit: Tensor,
        scale: float,
        keep_delta: bool,
        residual: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The end of the unit: the inverse FFT of `y`, the dynamic skip from `x`, and AdaClip.

        Args:
            y: the spectrum that the convolutions made, to be multiplied by `scale`.
            x: the unit's input.
            ranges: from `spectrum_and_range`; None leaves AdaClip out.
            logit: of the skip's share.
            keep_delta: whether a backward pass will follow.
            residual: whether `x` is added to the output at the very end.

        Returns:
            The output, and with `keep_delta` the *delta*: the unit's own output minus `x`, in `y`'s
            type, NaN where it was clipped. That one tensor gives both the clip's gate and the
            logit's gradient.
        """

    def skip_clip_backward(
        self, grad: Tensor, delta: Tensor, logit: Tensor, clip: bool
    ) -> tuple[Tensor, Tensor]:
        """The backward pass of `skip_clip`, from the output's gradient `grad`.

        Returns:
            The gradient of `y` at scale 1, and [B, 2] sums: the mean of the gated gradient (0
            without `clip`), and each image's share of the logit's gradient.
        """

    def spectrum_and_skip_backward(
        self,
        grad_spectrum: Tensor,
        grad: Tensor,
        delta: Tensor,
        sums: Tensor,
        logit: Tensor,
        residual: bool = False,
    ) -> Tensor:
        """The gradient of the unit's input: through the spectrum, skip, mean and any `residual`.

        `grad`, `delta` and `sums` are what `skip_clip_backward` took and returned.
        """

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        geometry: Geometry,
        epilogue: Epilogue = PLAIN,
    ) -> Tensor:
        """Convolve `x`, with the [H, W] map `position` as an extra channel, in `x`'s type."""

    def convolve_with_signs(
        self, x: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue
    ) -> tuple[Tensor, Tensor]:
        """`convolve` for an `epilogue` that ends in its ReLU, and the result's sign bits."""

    def convolve_pair(
        self,
        x: Tensor,
        weight: Tensor,
        other: Tensor,
        other_weight: Tensor,
        geometry: Geometry,
        epilogue: Epilogue,
    ) -> tuple[Tensor, Tensor]:
        """Convolve two images, and add the result of `other` to the first channels of `x`'s.

        Returns:
            That sum behind `epilogue`, which has no addend; and the remaining channels of `x`'s
            result, with any strides.
        """

    def convolve_backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        geometry: Geometry,
        epilogue: Epilogue = PLAIN,
        input_grad: bool = True,
        weight_grad: bool = True,
        more: Tensor | None = None,
    ) -> ConvolutionGrads:
        """The backward pass of `convolve` without its epilogue, from the output's gradient `grad`.

        Args:
            epilogue: what is done to the gradient of `x`, such as adding its other readers'.
            input_grad: whether `x` needs a gradient.
            weight_grad: whether `weight` and `position` do.
            more: the gradient of the output's last channels, if `grad` has only the first.
        """

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None
    ) -> Tensor:
        """residual + x @ weight.T + bias, for contiguous matrices of tokens. All have one type."""

    def linear_gelu(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, keep_input: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The GELU of `linear`, and with `keep_input` that GELU's input."""

    def linear_backward(
        self, grad: Tensor, weight: Tensor, gelu_input: Tensor | None, more: Sequence[Tensor] = ()
    ) -> Tensor:
        """The gradient of `linear`'s `x`; or of `gelu_input`, if `x` was the GELU of that.

        The output's gradient is `grad` and any `more`, which are as wide, side by side.
        """

    def batch_norm_relu(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        residual: Tensor | None,
        leak: float = 0.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`norm_relu` with the batch's own mean and variance, which it returns too."""

    def convolve_with_norm(
        self,
        x: Tensor,
        weight: Tensor,
        geometry: Geometry,
        epilogue: Epilogue,
        gain: Tensor,
        shift: Tensor,
        eps: float,
        residual: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The result of `convolve`, and then those of `batch_norm_relu` with `gain` and `shift`."""

    def norm_relu(self, x: Tensor, norm: NormParams, residual: Tensor | None) -> Tensor:
        """residual + ReLU(BatchNorm(x))."""

    def norm_relu_backward(
        self, grad: Tensor, x: Tensor, norm: NormParams, batch_statistics: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `x`, the weight and the bias.

        `batch_statistics` says that the mean and the variance came from `x`.
        """

    def difference(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """a - b for contiguous tensors that are alike, and its mean square in float32 or wider."""

    def gate(
        self,
        grad: Tensor,
        signs: Tensor,
        factor: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """The image `grad` where its sign bit is set, and 0 elsewhere.

        It is first multiplied by any number `factor`, and any image `addend` is added.
        """

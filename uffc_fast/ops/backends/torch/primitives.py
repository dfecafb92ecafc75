"""The primitives from library calls, for any device. `Primitives` says what each one does."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops.backends.protocol import CLIP_MARGIN, Epilogue, Geometry, NormParams
from uffc_fast.ops.backends.torch import fourier
from uffc_fast.ops.backends.torch.convolution import LibraryConvolutions
from uffc_fast.ops.backends.torch.epilogue import gated, relu_backward
from uffc_fast.ops.tensors import accumulation_dtype, nchw, nhwc, scaled, upcast

_HUGE = 1 << 27  # elements, from which a second gradient's memory costs more than a pass
_PIECES = 16  # that such an image is then taken in
_WIDENED_PIECES = 4  # of a difference on a CPU, so that no whole copy of it is float32


def _per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def _root_of_area(image: Tensor) -> float:
    """An orthonormal DC bin is the mean times this."""
    _, height, width, _ = image.shape
    return math.sqrt(height * width)


def _where_unclipped(grad: Tensor, delta: Tensor) -> Tensor:
    """In arithmetic, since comparisons and `where` are several times slower on the CPU."""
    one_or_zero = delta.mul(0).add_(1).nan_to_num_(0)
    return upcast(grad * one_or_zero)


def _nan_where_nonzero(x: Tensor) -> Tensor:
    """In place. Anything but 0 overflows, and 0 times infinity is NaN."""
    largest = torch.finfo(x.dtype).max
    return x.mul_(largest).mul_(largest).mul_(0)


def _relu_add(x: Tensor, residual: Tensor | None, leak: float) -> Tensor:
    out = F.leaky_relu_(nhwc(x), leak) if leak else nhwc(x).relu_()
    return out if residual is None else out.add_(residual)


def _norm_backward(
    grad: Tensor, x: Tensor, norm: NormParams, batch_statistics: bool, input_grad: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of a BatchNorm's input, weight and bias, with the channels second."""
    return torch.ops.aten.native_batch_norm_backward(
        grad,
        x,
        norm.weight,
        running_mean=norm.mean,
        running_var=norm.var,
        save_mean=norm.mean,
        save_invstd=(norm.var + norm.eps).rsqrt(),
        train=batch_statistics,
        eps=norm.eps,
        output_mask=[input_grad, True, True],
    )


def _norm_backward_in_place(
    grad: Tensor, x: Tensor, norm: NormParams, batch_statistics: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The same for images. The input's gradient is written over `grad`, a piece at a time."""
    pieces = list(zip(*(image.flatten(0, 2).chunk(_PIECES) for image in (grad, x)), strict=True))
    shares = [_norm_backward(a, b, norm, batch_statistics, input_grad=False)[1:] for a, b in pieces]
    grad_weight, grad_bias = (torch.stack(each).sum(0) for each in zip(*shares, strict=True))
    gain = norm.weight * (norm.var + norm.eps).rsqrt()
    per_value = gain / -x[..., 0].numel() if batch_statistics else torch.zeros_like(gain)
    through_statistics = (norm.mean, norm.var, grad_weight * per_value, grad_bias * per_value)
    for of_grad, of_x in pieces:
        correction = F.batch_norm(of_x, *through_statistics, eps=norm.eps)
        torch.addcmul(correction, of_grad, gain, out=of_grad)
        del correction
    return grad, grad_weight, grad_bias


class TorchPrimitives(LibraryConvolutions):
    """`Primitives` in stock operations. It is also the oracle that kernels are checked against."""

    def spectrum(
        self, x: Tensor, dtype: torch.dtype, scale: float, adjoint: bool = False
    ) -> Tensor:
        return fourier.forward(x, scale, adjoint).to(dtype)

    def image(
        self,
        spectrum: Tensor,
        width: int,
        dtype: torch.dtype,
        scale: float,
        adjoint: bool = False,
        addend: Tensor | None = None,
    ) -> Tensor:
        out = fourier.inverse(spectrum, width, scale, adjoint)
        return (out if addend is None else out.add_(addend)).to(dtype)

    def spectrum_and_range(
        self, x: Tensor, dtype: torch.dtype, scale: float
    ) -> tuple[Tensor, Tensor]:
        x = upcast(x)
        spectrum = self.spectrum(x, x.dtype, scale)
        mean = fourier.dc_bins(spectrum).mean(1) / (scale * _root_of_area(x))
        pixels = x.flatten(1)
        return spectrum.to(dtype), torch.stack((mean, pixels.amin(1), pixels.amax(1)), dim=1)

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
        delta = self.image(y, x.shape[2], accumulation_dtype(y.dtype), scale)
        image = x.to(delta.dtype)
        delta -= image
        if ranges is not None:
            mean, minimum, maximum = ranges.unbind(1)
            own_mean = fourier.dc_bins(y).mean(1, dtype=delta.dtype) * (scale / _root_of_area(x))
            delta += _per_image(mean - own_mean)
        delta *= torch.sigmoid(-logit.to(delta.dtype))
        out = image + delta
        if ranges is not None:
            unclipped = out
            out = unclipped.clamp_min(_per_image(minimum - CLIP_MARGIN))
            out.clamp_max_(_per_image(maximum + CLIP_MARGIN))
            if keep_delta:
                delta += _nan_where_nonzero(unclipped.sub_(out))
        if residual:
            out += image
        return out.to(x.dtype), delta.to(y.dtype) if keep_delta else None

    def skip_clip_backward(
        self, grad: Tensor, delta: Tensor, logit: Tensor, clip: bool
    ) -> tuple[Tensor, Tensor]:
        passed = _where_unclipped(grad, delta)
        logit = logit.to(passed.dtype)
        grad_y = self.spectrum(passed, passed.dtype, scale=1, adjoint=True)
        dc = fourier.dc_bins(grad_y)
        mean_dc = dc.mean(1) * clip
        dc -= mean_dc[:, None]
        grad_logit = passed.mul_(delta).flatten(1).nansum(1) * -torch.sigmoid(logit)
        sums = torch.stack((mean_dc / _root_of_area(grad), grad_logit), dim=1)
        return grad_y.mul_(torch.sigmoid(-logit)).to(delta.dtype), sums

    def spectrum_and_skip_backward(
        self,
        grad_spectrum: Tensor,
        grad: Tensor,
        delta: Tensor,
        sums: Tensor,
        logit: Tensor,
        residual: bool = False,
    ) -> Tensor:
        wide, addend = accumulation_dtype(grad.dtype), grad if residual else None
        out = self.image(grad_spectrum, grad.shape[2], wide, scale=1, adjoint=True, addend=addend)
        logit = logit.to(out.dtype)
        mean, _ = sums.unbind(1)
        out.addcmul_(_where_unclipped(grad, delta), torch.sigmoid(logit))
        out += _per_image(mean * torch.sigmoid(-logit))
        return out.to(grad.dtype)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None
    ) -> Tensor:
        out = F.linear(x, weight, bias)
        return out if residual is None else out.add_(residual)

    def linear_gelu(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, keep_input: bool
    ) -> tuple[Tensor, Tensor | None]:
        out = self.linear(x, weight, bias)
        return F.gelu(out), out if keep_input else None

    def linear_backward(
        self, grad: Tensor, weight: Tensor, gelu_input: Tensor | None, more: Sequence[Tensor] = ()
    ) -> Tensor:
        out = self.linear(torch.cat((grad, *more), dim=1) if more else grad, weight.T, None)
        if gelu_input is None:
            return out
        return torch.ops.aten.gelu_backward.grad_input(out, gelu_input, grad_input=out)

    def batch_norm_relu(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        residual: Tensor | None,
        leak: float = 0.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        out, mean, invstd = torch.native_batch_norm(
            nchw(x), weight, bias, None, None, training=True, momentum=0, eps=eps
        )
        var = invstd.pow(-2).sub_(eps).clamp_min_(0)
        return _relu_add(out, residual, leak), mean, var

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
        raw = self.convolve(x, weight, None, geometry, epilogue)
        return raw, *self.batch_norm_relu(raw, gain, shift, eps, residual)

    def norm_relu(self, x: Tensor, norm: NormParams, residual: Tensor | None) -> Tensor:
        out = F.batch_norm(nchw(x), norm.mean, norm.var, norm.weight, norm.bias, eps=norm.eps)
        return _relu_add(out, residual, norm.leak)

    def norm_relu_backward(
        self, grad: Tensor, x: Tensor, norm: NormParams, batch_statistics: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        activation = self.norm_relu(x, norm, None)
        if norm.leak:
            leaky_backward = torch.ops.aten.leaky_relu_backward.grad_input
            behind_relu = leaky_backward(grad, activation, norm.leak, True, grad_input=activation)
        else:
            behind_relu = relu_backward(grad, activation, out=activation)
        if x.numel() >= _HUGE:
            return _norm_backward_in_place(behind_relu, x, norm, batch_statistics)
        grad_x, grad_weight, grad_bias = _norm_backward(
            nchw(behind_relu), nchw(x), norm, batch_statistics
        )
        return nhwc(grad_x), grad_weight, grad_bias

    def difference(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        out, wide = a - b, accumulation_dtype(a.dtype)
        if out.is_cuda:  # there a norm widens as it reads, with no copy
            return out, torch.linalg.vector_norm(out, dtype=wide).square() / out.numel()
        pieces = out.view(-1).chunk(_WIDENED_PIECES)
        sums = [piece.to(wide, copy=True).square_().sum() for piece in pieces]
        return out, torch.stack(sums).sum() / out.numel()

    def gate(
        self,
        grad: Tensor,
        signs: Tensor,
        factor: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        if factor is not None:
            grad = scaled(grad, factor, addend)
        elif addend is not None:
            grad = grad + addend
        return gated(grad, signs)

"""The primitives from library calls, for any device."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops import torch_convolution
from uffc_fast.ops.primitives import CLIP_MARGIN, Norm, nchw, nhwc, wide

Method = TypeVar("Method", bound=Callable[..., Any])

_CACHED_ELEMENTS = 1 << 19
_EVERY_BYTE = 0x0101010101010101
_GATHER_BITS = 0x0102040810204080  # times eight bytes of 0 or 1, collects them in the top byte
_BIT_OF_BYTE = 0x8040201008040201 - 2**64


def _a_few_images_at_a_time(method: Method) -> Method:
    """On the CPU, so that the float32 temporaries stay in the cache and off fresh pages."""

    @functools.wraps(method)
    def run(self: Any, x: Tensor, *args: Any) -> Any:
        if not x.is_cpu or type(x) is not Tensor or len(x) == 1 or x.numel() <= _CACHED_ELEMENTS:
            return method(self, x, *args)
        count, results = max(1, _CACHED_ELEMENTS // x[0].numel()), []
        for i in range(0, len(x), count):
            part = (
                a[i : i + count] if isinstance(a, Tensor) and a.dim() else a for a in (x, *args)
            )
            results.append(method(self, *part))
        if isinstance(results[0], Tensor):
            return torch.cat(results)
        return tuple(
            None if parts[0] is None else torch.cat(parts) for parts in zip(*results, strict=True)
        )

    return cast(Method, run)


def _inner_columns(spectrum: Tensor, width: int) -> Tensor:
    return spectrum[:, :, 1 : (width + 1) // 2]


def _analyse(x: Tensor, scale: float, inner: float) -> Tensor:
    s = torch.fft.rfft2(x.to(wide(x.dtype)), dim=(1, 2), norm="ortho")
    s = torch.view_as_real(s.contiguous()).flatten(3)
    if inner != 1:
        _inner_columns(s, x.shape[2]).mul_(inner)
    return s if scale == 1 else s.mul_(scale)


def _synthesise(spectrum: Tensor, width: int, scale: float, inner: float) -> Tensor:
    s = spectrum.to(wide(spectrum.dtype), copy=True)
    if inner != 1:
        _inner_columns(s, width).mul_(inner)
    z = torch.view_as_complex((s if scale == 1 else s.mul_(scale)).unflatten(3, (-1, 2)))
    if z.device.type != "cpu":  # the CPU's FFT ignores the non-Hermitian part by itself
        project_hermitian(z, width)
    return torch.fft.irfft2(z, s=(z.shape[1], width), dim=(1, 2), norm="ortho").contiguous()


def project_hermitian(z: Tensor, width: int) -> None:
    """In the first column, and the last for even `width`: z[r] <- (z[r] + conj(z[-r])) / 2."""
    outer = z[:, :, :: width // 2] if width % 2 == 0 else z[:, :, :1]
    outer.add_(outer.flip(1).roll(1, 1).conj()).mul_(0.5)


def _per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def _unclipped(grad: Tensor, change: Tensor) -> Tensor:
    """In arithmetic, since comparisons and `where` are several times slower on the CPU."""
    return (grad * change.mul(0).add_(1).nan_to_num_(0)).to(wide(grad.dtype))


def _relu_add(x: Tensor, residual: Tensor | None) -> Tensor:
    out = nhwc(x).relu_()
    return out if residual is None else out.add_(residual)


class TorchPrimitives:
    convolve = staticmethod(torch_convolution.convolve)
    convolve_backward = staticmethod(torch_convolution.convolve_backward)

    @_a_few_images_at_a_time
    def spectrum(self, x: Tensor, dtype: torch.dtype, scale: float, inner: float) -> Tensor:
        return _analyse(x, scale, inner).to(dtype)

    @_a_few_images_at_a_time
    def image(
        self, spectrum: Tensor, width: int, dtype: torch.dtype, scale: float, inner: float
    ) -> Tensor:
        return _synthesise(spectrum, width, scale, inner).to(dtype)

    @_a_few_images_at_a_time
    def spectrum_and_range(
        self, x: Tensor, dtype: torch.dtype, scale: float
    ) -> tuple[Tensor, Tensor]:
        x = x.to(wide(x.dtype))
        s, flat = _analyse(x, scale, 1), x.flatten(1)
        mean = s[:, 0, 0, ::2].mean(1) / (scale * math.sqrt(x.shape[1] * x.shape[2]))
        return s.to(dtype), torch.stack((mean, flat.amin(1), flat.amax(1)), dim=1)

    @_a_few_images_at_a_time
    def skip_clip(
        self, y: Tensor, x: Tensor, stats: Tensor | None, logit: Tensor, scale: float, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        _, h, w, _ = x.shape
        change = _synthesise(y, w, scale, 1)
        image = x.to(change.dtype)
        change -= image
        if stats is not None:
            mean = y[:, 0, 0, ::2].mean(1, dtype=change.dtype) * (scale / math.sqrt(h * w))
            change += _per_image(stats[:, 0] - mean)
        change *= torch.sigmoid(-logit.to(change.dtype))
        out = image + change
        if stats is not None:
            free = out
            out = free.clamp_min(_per_image(stats[:, 1] - CLIP_MARGIN))
            out.clamp_max_(_per_image(stats[:, 2] + CLIP_MARGIN))
            if keep:  # what the clip took off overflows, and 0 times infinity is the NaN
                largest = torch.finfo(free.dtype).max
                change.add_(free.sub_(out).mul_(largest).mul_(largest).mul_(0))
        return out.to(x.dtype), change.to(y.dtype) if keep else None

    @_a_few_images_at_a_time
    def skip_clip_backward(
        self, grad: Tensor, change: Tensor, logit: Tensor, clip: bool
    ) -> tuple[Tensor, Tensor]:
        passed = _unclipped(grad, change)
        logit = logit.to(passed.dtype)
        s = _analyse(passed, 1, 2)
        dc = s[:, 0, 0, ::2]
        mean = dc.mean(1) * clip
        dc -= mean[:, None]
        share = passed.mul_(change).flatten(1).nansum(1) * -torch.sigmoid(logit)
        sums = torch.stack((mean / math.sqrt(grad.shape[1] * grad.shape[2]), share), dim=1)
        return s.mul_(torch.sigmoid(-logit)).to(change.dtype), sums

    @_a_few_images_at_a_time
    def input_gradient(
        self, grad_spectrum: Tensor, grad: Tensor, change: Tensor, sums: Tensor, logit: Tensor
    ) -> Tensor:
        out = _synthesise(grad_spectrum, grad.shape[2], 1, 0.5)
        logit = logit.to(out.dtype)
        out.addcmul_(_unclipped(grad, change), torch.sigmoid(logit))
        return out.add_(_per_image(sums[:, 0] * torch.sigmoid(-logit))).to(grad.dtype)

    def batch_norm_relu(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        out, mean, invstd = torch.native_batch_norm(nchw(x), weight, bias, None, None, True, 0, eps)
        return _relu_add(out, residual), mean, invstd.pow(-2).sub_(eps).clamp_min_(0)

    def norm_relu(self, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        out = F.batch_norm(nchw(x), norm.mean, norm.var, norm.weight, norm.bias, eps=norm.eps)
        return _relu_add(out, residual)

    def norm_relu_backward(
        self, grad: Tensor, x: Tensor, norm: Norm, batch: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        gated = self.norm_relu(x, norm, None)
        torch.ops.aten.threshold_backward.grad_input(grad, gated, 0, grad_input=gated)
        invstd = (norm.var + norm.eps).rsqrt()
        grad_x, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            *(nchw(gated), nchw(x), norm.weight, norm.mean, norm.var, norm.mean, invstd),
            *(batch, norm.eps, [True, True, True]),
        )
        return nhwc(grad_x), grad_weight, grad_bias

    def relu_signs(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        out = x.relu() if residual is None else (x + residual).relu_()
        words = out.view(-1).bool().view(torch.int64)
        return out, words.mul_(_GATHER_BITS).bitwise_right_shift_(56).to(torch.uint8)

    def gate(self, grad: Tensor, signs: Tensor) -> Tensor:
        spread = signs.long().mul_(_EVERY_BYTE).bitwise_and_(_BIT_OF_BYTE).view(torch.uint8)
        out = spread.to(grad.dtype).view(grad.shape)
        return torch.ops.aten.threshold_backward.grad_input(grad, out, 0, grad_input=out)


TORCH = TorchPrimitives()

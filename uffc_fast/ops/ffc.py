"""LaMa's Fourier unit, on the same primitives as the unbiased one."""

import torch
from torch import Tensor, nn

from uffc_fast.ops import backends, reference
from uffc_fast.ops.batchnorm import FoldedNorm, is_fusible_norm
from uffc_fast.ops.convolution import conv_norm_relu, geometry_of
from uffc_fast.ops.dispatch import Context, custom_op, first_order, uses_reference
from uffc_fast.ops.tensors import compute_dtype, nchw, nhwc, spectrum_divisor


@custom_op
def _spectrum(backend: str, x: Tensor, dtype: torch.dtype, scale: float, adjoint: bool) -> Tensor:
    return backends.primitives(x, backend).spectrum(x, dtype, scale, adjoint)


@custom_op
def _image(
    backend: str, spectrum: Tensor, width: int, dtype: torch.dtype, scale: float, adjoint: bool
) -> Tensor:
    return backends.primitives(spectrum, backend).image(spectrum, width, dtype, scale, adjoint)


class _Spectrum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
        ctx.backend = backends.current()
        ctx.width, ctx.dtype, ctx.scale = x.shape[2], x.dtype, scale
        return _spectrum(ctx.backend, x, dtype, scale, adjoint=False).detach()

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous()
        return _image(ctx.backend, grad, ctx.width, ctx.dtype, ctx.scale, adjoint=True), None, None


class _Image(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, spectrum: Tensor, width: int, dtype: torch.dtype, scale: float
    ) -> Tensor:
        ctx.backend = backends.current()
        ctx.dtype, ctx.scale = spectrum.dtype, scale
        return _image(ctx.backend, spectrum, width, dtype, scale, adjoint=False).detach()

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous()
        return _spectrum(ctx.backend, grad, ctx.dtype, ctx.scale, adjoint=True), None, None, None


def _are_unmodified(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> bool:
    """Whether nothing would see that the spectrum is divided. A compiler traces any hook."""
    fusible = torch.compiler.is_compiling() or (geometry_of(conv) and is_fusible_norm(norm))
    return bool(fusible) and conv.bias is None


def ffc_unit(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d | FoldedNorm) -> Tensor:
    """The inverse FFT of ReLU(norm(conv(the FFT of `x`))), from [B, C, H, W] to the same."""
    if not isinstance(norm, FoldedNorm):  # noqa: SIM102 (the reference has no folded form)
        if uses_reference(compiler_fuses=False) or not _are_unmodified(conv, norm):
            return reference.ffc_unit(x, conv, norm)
    _, _, height, width = x.shape
    dtype = compute_dtype(x)
    divisor = spectrum_divisor(dtype, height, width)
    spectrum = nchw(_Spectrum.apply(nhwc(x), dtype, 1 / divisor))
    y = conv_norm_relu(spectrum, conv, norm, divisor=divisor).value
    return nchw(_Image.apply(nhwc(y), width, x.dtype, divisor))

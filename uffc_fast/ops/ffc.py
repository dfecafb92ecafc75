"""LaMa's Fourier unit, on the same primitives as the unbiased one."""

import torch
from torch import Tensor, nn

from uffc_fast.ops import backends, reference, small_planes
from uffc_fast.ops.batchnorm import FoldedNorm, is_fusible_norm
from uffc_fast.ops.convolution import conv_norm_relu, geometry_of
from uffc_fast.ops.dispatch import Context, custom_op, first_order, uses_reference
from uffc_fast.ops.tensors import compute_dtype, nchw, nhwc, spectrum_divisor


@custom_op
def _spectrum(backend: str, x: Tensor, dtype: torch.dtype, scale: float, adjoint: bool) -> Tensor:
    return backends.primitives(x, backend).spectrum(x, dtype, scale, adjoint)


@custom_op
def _image(
    backend: str,
    spectrum: Tensor,
    width: int,
    dtype: torch.dtype,
    scale: float,
    adjoint: bool,
    addend: Tensor | None,
) -> Tensor:
    primitives = backends.primitives(spectrum, backend)
    return primitives.image(spectrum, width, dtype, scale, adjoint, addend)


class _Spectrum(torch.autograd.Function):
    """It also returns an alias of `x`, whose gradient it adds to its own with no pass for that."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, dtype: torch.dtype, scale: float) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.backend = backends.current()
        ctx.width, ctx.dtype, ctx.scale = x.shape[2], x.dtype, scale
        return _spectrum(ctx.backend, x, dtype, scale, adjoint=False).detach(), x.detach()

    @staticmethod
    @first_order
    def backward(
        ctx: Context, grad: Tensor | None, grad_alias: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if grad is None:
            return grad_alias, None, None
        addend = None if grad_alias is None else grad_alias.contiguous()
        grad_x = _image(
            ctx.backend,
            grad.contiguous(),
            ctx.width,
            ctx.dtype,
            ctx.scale,
            adjoint=True,
            addend=addend,
        )
        return grad_x, None, None


class _Image(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        spectrum: Tensor,
        addend: Tensor | None,
        width: int,
        dtype: torch.dtype,
        scale: float,
    ) -> Tensor:
        ctx.backend = backends.current()
        ctx.dtype, ctx.scale, ctx.has_addend = spectrum.dtype, scale, addend is not None
        out = _image(ctx.backend, spectrum, width, dtype, scale, adjoint=False, addend=addend)
        return out.detach()

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous()
        grad_spectrum = _spectrum(ctx.backend, grad, ctx.dtype, ctx.scale, adjoint=True)
        return grad_spectrum, grad if ctx.has_addend else None, None, None, None


def _are_unmodified(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> bool:
    """Whether nothing would see that the spectrum is divided. A compiler traces any hook."""
    fusible = torch.compiler.is_compiling() or (geometry_of(conv) and is_fusible_norm(norm))
    return bool(fusible) and conv.bias is None


def ffc_unit(
    x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d | FoldedNorm, residual: bool = False
) -> Tensor:
    """The inverse FFT of ReLU(norm(conv(the FFT of `x`))), from [B, C, H, W] to the same.

    With `residual` it is `x` plus that, and a `FoldedNorm` may overwrite `x`.
    """
    if not isinstance(norm, FoldedNorm):  # noqa: SIM102 (the reference has no folded form)
        if uses_reference(compiler_fuses=False) or not _are_unmodified(conv, norm):
            out = reference.ffc_unit(x, conv, norm)
            return x + out if residual else out
    _, _, height, width = x.shape
    dtype = compute_dtype(x)
    if isinstance(norm, FoldedNorm) and small_planes.suits(x, conv.weight, dtype):
        return nchw(small_planes.unit(nhwc(x), conv.weight, norm.bias, residual))
    divisor = spectrum_divisor(dtype, height, width)
    spectrum, alias = _Spectrum.apply(nhwc(x), dtype, 1 / divisor)
    y = conv_norm_relu(nchw(spectrum), conv, norm, divisor=divisor).value
    return nchw(_Image.apply(nhwc(y), alias if residual else None, width, x.dtype, divisor))

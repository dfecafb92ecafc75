"""LaMa's Fourier unit, on the same primitives as the unbiased one."""

from typing import Any

import torch
from torch import Tensor, nn

from uffc_fast.ops import backends, reference
from uffc_fast.ops.calling import compute_dtype, first_order, opaque, spectrum_unit
from uffc_fast.ops.layers import Shift, convolve, is_plain_norm, norm_relu, window_of
from uffc_fast.ops.primitives import nchw, nhwc


@opaque
def _transform(
    backend: str,
    x: Tensor,
    inverse: bool,
    width: int,
    dtype: torch.dtype,
    scale: float,
    adjoint: bool,
) -> Tensor:
    p = backends.primitives(backend, x)
    if inverse:
        return p.image(x, width, dtype, scale, 0.5 if adjoint else 1.0)
    return p.spectrum(x, dtype, scale, 2.0 if adjoint else 1.0)


class _Transform(torch.autograd.Function):
    """Either real FFT. Each one's backward is the other, with its inner columns reweighted."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        inverse: bool,
        width: int,
        dtype: torch.dtype,
        scale: float,
    ) -> Tensor:
        ctx.backend, ctx.adjoint = (
            backends.current(),
            (not inverse, width, x.dtype, scale, True),
        )
        return _transform(ctx.backend, x, inverse, width, dtype, scale, False).detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = _transform(ctx.backend, grad.contiguous(), *ctx.adjoint)
        return grad_x, None, None, None, None


def ffc_unit(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d | Shift) -> Tensor:
    if not isinstance(norm, Shift):
        fast = torch.compiler.is_compiling() or (window_of(conv) and is_plain_norm(norm))
        if backends.current() == "reference" or not fast or conv.bias is not None:
            return reference.ffc_unit(x, conv, norm)
    dtype, width = compute_dtype(x), x.shape[3]
    unit = spectrum_unit(dtype, x.shape[2], width)
    spectrum = nchw(_Transform.apply(nhwc(x), False, width, dtype, 1 / unit))
    y = norm_relu(convolve(spectrum, conv), norm, unit=unit).value
    return nchw(_Transform.apply(nhwc(y), True, width, x.dtype, unit))

"""The unbiased Fourier unit, composed from the primitives, with its own backward pass.

It keeps three tensors in the compute type: the spectrum, the range transform's output, and the
delta between the unit's output and its input. Given its input's `Origin`, it keeps no spectrum.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.errors import InputError
from uffc_fast.ops import backends, reference
from uffc_fast.ops.backends.protocol import ConvolutionGrads, Epilogue, Geometry, Primitives
from uffc_fast.ops.batchnorm import Origin
from uffc_fast.ops.dispatch import Context, custom_op, first_order, needs_grad, uses_reference
from uffc_fast.ops.reference import UnitWeights
from uffc_fast.ops.tensors import compute_dtype, nchw, nhwc, spectrum_divisor, upcast

_RANGE = Geometry()
_INVERSE = Geometry(dilation=2, rolled=True)
_WEIGHTS = len(UnitWeights._fields)
_LEAST_HEIGHT, _LEAST_WIDTH = 3, 4  # or the dilated taps would reflect past the far edge


def resample_position(position: Tensor, height: int, width: int) -> Tensor:
    """The position map for an image of another size: rows periodically, columns end to end."""
    columns = width // 2 + 1
    if not torch.jit.is_tracing() and tuple(position.shape) == (height, columns):
        return position
    wrapped = upcast(torch.cat((position, position[:1])))[None, None]
    resized = F.interpolate(wrapped, (height + 1, columns), mode="bilinear", align_corners=True)
    return resized.view(height + 1, -1)[:-1].to(position.dtype)


def _divided(position: Tensor | None, divisor: float) -> Tensor | None:
    return position if position is None or divisor == 1 else position / divisor


def _spectrum(primitives: Primitives, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    _, height, width, _ = x.shape
    return primitives.spectrum_and_range(x, dtype, 1 / spectrum_divisor(dtype, height, width))


@custom_op
def _unit_forward(
    backend: str,
    x: Tensor,
    position: Tensor | None,
    range_weight: Tensor,
    inverse_weight: Tensor | None,
    logit: Tensor,
    clip: bool,
    residual: bool,
    dtype: torch.dtype,
    for_backward: bool,
) -> list[Tensor]:
    """The output and, `for_backward`, the spectrum, the hidden spectrum and the delta."""
    primitives = backends.primitives(x, backend)
    _, height, width, _ = x.shape
    divisor = spectrum_divisor(dtype, height, width)
    position = _divided(position, divisor)
    spectrum, ranges = _spectrum(primitives, x, dtype)
    y = hidden = primitives.convolve(spectrum, range_weight, position, _RANGE, Epilogue(relu=True))
    if inverse_weight is not None:
        y = primitives.convolve(hidden, inverse_weight, position, _INVERSE)
    out, delta = primitives.skip_clip(
        y, x, ranges if clip else None, logit, divisor, keep_delta=for_backward, residual=residual
    )
    return [out] if delta is None else [out, spectrum, hidden, delta]


@custom_op
def _unit_backward(
    backend: str,
    grad: Tensor,
    spectrum: Tensor,
    hidden: Tensor,
    delta: Tensor,
    position: Tensor | None,
    range_weight: Tensor,
    inverse_weight: Tensor | None,
    logit: Tensor,
    clip: bool,
    residual: bool,
) -> list[Tensor]:
    """The gradients of the tensors that `_unit_forward` was given, in its order."""
    primitives = backends.primitives(grad, backend)
    _, height, width, _ = grad.shape
    divisor = spectrum_divisor(spectrum.dtype, height, width)
    position = _divided(position, divisor)

    grad_y, sums = primitives.skip_clip_backward(grad, delta, logit, clip)
    if inverse_weight is None:
        second = ConvolutionGrads(x=torch.ops.aten.threshold_backward(grad_y, hidden, 0))
    else:
        second = primitives.convolve_backward(
            grad_y, hidden, inverse_weight, position, _INVERSE, Epilogue(gate=hidden)
        )
    del grad_y
    assert second.x is not None
    first = primitives.convolve_backward(second.x, spectrum, range_weight, position, _RANGE)
    second = second._replace(x=None)  # frees it
    assert first.x is not None

    if first.position is not None and second.position is not None:
        first.position.add_(second.position)
    # Gradients are never divided, so only their products with stored spectra need mending.
    for grad_weight in (first.weight, second.weight):
        if grad_weight is not None and divisor != 1:
            grad_weight.mul_(divisor)
    grad_x = primitives.spectrum_and_skip_backward(first.x, grad, delta, sums, logit, residual)
    _, logit_shares = sums.unbind(1)
    grad_logit = logit_shares.sum().to(logit.dtype)
    grads = (grad_x, first.position, first.weight, second.weight, grad_logit)
    return [tensor for tensor in grads if tensor is not None]


class _Unit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        position: Tensor | None,
        range_weight: Tensor,
        inverse_weight: Tensor | None,
        logit: Tensor,
        clip: bool,
        residual: bool,
        dtype: torch.dtype,
        origin: Origin | None,
    ) -> Tensor:
        ctx.backend = backends.current()
        ctx.options = {"clip": clip, "residual": residual}
        weights = (position, range_weight, inverse_weight, logit)
        out, spectrum, hidden, delta = _unit_forward(
            ctx.backend, x, *weights, **ctx.options, dtype=dtype, for_backward=True
        )
        ctx.reader = origin and origin.reader()
        source = (spectrum,) if origin is None else origin.tensors()
        ctx.save_for_backward(hidden, delta, *weights, *source)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, delta, *others = ctx.saved_tensors
        weights, source = others[:_WEIGHTS], others[_WEIGHTS:]
        if ctx.reader is None:
            (spectrum,) = source
        else:
            primitives = backends.primitives(grad, ctx.backend)
            spectrum, _ = _spectrum(primitives, ctx.reader.take(primitives, source), hidden.dtype)
        grads = _unit_backward(
            ctx.backend, grad.contiguous(), spectrum, hidden, delta, *weights, **ctx.options
        )
        remaining = iter(grads)
        grad_x = next(remaining)
        grad_weights = [None if weight is None else next(remaining) for weight in weights]
        return grad_x, *grad_weights, None, None, None, None


def _check_shape(x: Tensor, channels: int) -> None:
    if x.dim() == 4:
        _, given_channels, height, width = x.shape
        if given_channels == channels and height >= _LEAST_HEIGHT and width >= _LEAST_WIDTH:
            return
    raise InputError(
        f"the unit takes [B, {channels}, H, W] with H >= {_LEAST_HEIGHT} and "
        f"W >= {_LEAST_WIDTH}, not {list(x.shape)}"
    )


def sized_for(x: Tensor, weights: UnitWeights) -> UnitWeights:
    """`weights`, with their position map resampled for the [B, C, H, W] input `x`."""
    if weights.position is None:
        return weights
    _, _, height, width = x.shape
    return weights._replace(position=resample_position(weights.position, height, width))


def unbiased_unit(
    x: Tensor,
    weights: UnitWeights,
    clip: float,
    residual: bool = False,
    origin: Origin | None = None,
) -> Tensor:
    """The unit, from [B, C, H, W] to the same. `clip` is the share of AdaClip, from 0 to 1.

    With `residual` it is `x` plus that. Given the `origin` of `x`, the backward pass makes the
    spectrum again, which saves memory and costs time.

    Raises:
        InputError: `x` is too small, or has not the weights' channels.
    """
    _check_shape(x, channels=len(weights.range_weight) // 2)
    if x.shape[0] == 0:
        return x.clone()
    weights = sized_for(x, weights)
    if uses_reference(compiler_fuses=False):
        out = reference.unbiased_unit(x, weights, clip)
        return x + out if residual else out
    if 0 < clip < 1:  # only while it is eased in, so the primitives need not know
        unclipped = upcast(unbiased_unit(x, weights, 0, origin=origin))
        out = reference.adaclip(unclipped, x, clip).to(x.dtype)
        return x + out if residual else out
    clip = bool(clip)
    if weights.skip_logit is None:  # a skip whose share is 0
        weights = weights._replace(skip_logit=weights.range_weight.new_full((), -torch.inf))
    image, dtype = nhwc(x), compute_dtype(x)
    if needs_grad(image, *weights):
        return nchw(_Unit.apply(image, *weights, clip, residual, dtype, origin))
    (out,) = _unit_forward(
        backends.current(), image, *weights, clip, residual, dtype, for_backward=False
    )
    return nchw(out)

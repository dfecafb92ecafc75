"""The unbiased Fourier unit, composed from the primitives, with its own backward pass.

It keeps three tensors in the compute type: the spectrum, the range transform's output, and the
change that the unit made to its input.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.errors import InputError
from uffc_fast.ops import backends, reference
from uffc_fast.ops.calling import compute_dtype, first_order, needs_grad, opaque, spectrum_unit
from uffc_fast.ops.primitives import Window, nchw, nhwc, wide

_RANGE = Window()
_INVERSE = Window(dilation=2, rolled=True)


def resample_position(position: Tensor, height: int, width: int) -> Tensor:
    """The map for an image of another size: rows periodically, columns end to end."""
    shape = (height, width // 2 + 1)
    if tuple(position.shape) == shape:
        return position
    wrapped = torch.cat((position, position[:1])).to(wide(position.dtype))[None, None]
    resized = F.interpolate(wrapped, (height + 1, shape[1]), mode="bilinear", align_corners=True)
    return resized.view(height + 1, -1)[:-1].to(position.dtype)


def _in_units(position: Tensor | None, unit: float) -> Tensor | None:
    return position if position is None or unit == 1 else position / unit


@opaque
def _unit_forward(
    backend: str,
    x: Tensor,
    position: Tensor | None,
    range_weight: Tensor,
    inverse_weight: Tensor | None,
    logit: Tensor,
    clip: bool,
    dtype: torch.dtype,
    keep: bool,
) -> list[Tensor]:
    p = backends.primitives(backend, x)
    unit = spectrum_unit(dtype, x.shape[1], x.shape[2])
    position = _in_units(position, unit)
    spectrum, stats = p.spectrum_and_range(x, dtype, 1 / unit)
    y = hidden = p.convolve(spectrum, range_weight, position, _RANGE, True)
    if inverse_weight is not None:
        y = p.convolve(hidden, inverse_weight, position, _INVERSE, False)
    out, change = p.skip_clip(y, x, stats if clip else None, logit, unit, keep)
    return [out] if change is None else [out, spectrum, hidden, change]


@opaque
def _unit_backward(
    backend: str,
    grad: Tensor,
    spectrum: Tensor,
    hidden: Tensor,
    change: Tensor,
    position: Tensor | None,
    range_weight: Tensor,
    inverse_weight: Tensor | None,
    logit: Tensor,
    clip: bool,
) -> list[Tensor]:
    """The gradients of the tensors that `_unit_forward` was given, in its order."""
    p = backends.primitives(backend, grad)
    unit = spectrum_unit(spectrum.dtype, grad.shape[1], grad.shape[2])
    position = _in_units(position, unit)
    grad_y, sums = p.skip_clip_backward(grad, change, logit, clip)
    grad_inverse = second_use = None
    if inverse_weight is None:
        grad_hidden: Tensor | None = torch.ops.aten.threshold_backward(grad_y, hidden, 0)
    else:
        grad_hidden, grad_inverse, second_use = p.convolve_backward(
            grad_y, hidden, inverse_weight, position, _INVERSE, True, True
        )
    del grad_y
    assert grad_hidden is not None
    grad_spectrum, grad_range, grad_position = p.convolve_backward(
        grad_hidden, spectrum, range_weight, position, _RANGE, False, True
    )
    del grad_hidden
    assert grad_spectrum is not None
    if grad_position is not None and second_use is not None:
        grad_position += second_use
    # Gradients stay in true units, so only their products with stored values need mending.
    for grad_weight in (grad_range, grad_inverse):
        if grad_weight is not None and unit != 1:
            grad_weight.mul_(unit)
    grad_x = p.input_gradient(grad_spectrum, grad, change, sums, logit)
    grad_logit = sums[:, 1].sum().to(logit.dtype)
    return [
        g for g in (grad_x, grad_position, grad_range, grad_inverse, grad_logit) if g is not None
    ]


class _Unit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        position: Tensor | None,
        range_weight: Tensor,
        inverse_weight: Tensor | None,
        logit: Tensor,
        clip: bool,
        dtype: torch.dtype,
        backend: str,
    ) -> Tensor:
        parameters = (position, range_weight, inverse_weight, logit)
        out, *kept = _unit_forward(backend, x, *parameters, clip, dtype, True)
        ctx.save_for_backward(*kept, *parameters)
        ctx.backend, ctx.clip = backend, clip
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        arguments: tuple[Any, ...] = (grad.contiguous(), *saved, ctx.clip)
        grads = iter(_unit_backward(ctx.backend, *arguments))
        return *[None if t is None else next(grads) for t in (grad, *saved[3:])], None, None, None


def unbiased_unit(
    x: Tensor,
    position: Tensor | None,
    range_weight: Tensor,
    inverse_weight: Tensor | None,
    skip_logit: Tensor | None,
    clip: bool,
) -> Tensor:
    """The unit on [B, C, H, W]. An ablation leaves its parameter out."""
    if x.dim() != 4 or 2 * x.shape[1] != range_weight.shape[0] or x.shape[2] < 3 or x.shape[3] < 4:
        raise InputError(
            f"the unit takes [B, {range_weight.shape[0] // 2}, H, W] with H >= 3 and W >= 4, "
            f"not {list(x.shape)}"
        )
    if x.shape[0] == 0:
        return x.clone()
    if position is not None:
        position = resample_position(position, x.shape[2], x.shape[3])
    backend = backends.current()
    if backend == "reference":
        return reference.unbiased_unit(x, position, range_weight, inverse_weight, skip_logit, clip)
    logit = range_weight.new_full((), -torch.inf) if skip_logit is None else skip_logit
    tensors = (nhwc(x), position, range_weight, inverse_weight, logit)
    if needs_grad(*tensors):
        return nchw(_Unit.apply(*tensors, clip, compute_dtype(x), backend))
    return nchw(_unit_forward(backend, *tensors, clip, compute_dtype(x), False)[0])

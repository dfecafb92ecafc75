"""A convolution that keeps nothing of its own for the backward pass, where it can.

Stock PyTorch keeps a convolution's output, its ReLU and the padded copy of that. Here only the
first is kept: the next convolution rebuilds its input from it during the backward pass.
"""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from uffc_fast.ops import backends
from uffc_fast.ops.backends.protocol import Epilogue, Geometry, Primitives
from uffc_fast.ops.batchnorm import (
    Activation,
    FoldedNorm,
    Normalised,
    Origin,
    batch_norm_leaky_relu,
    is_fusible_norm,
    norm_relu,
    value,
)
from uffc_fast.ops.dispatch import Context, first_order, is_unmodified, needs_grad, uses_reference
from uffc_fast.ops.tensors import accumulation_dtype, compute_dtype, nchw, nhwc, upcast

Convolution = nn.Conv2d | nn.ConvTranspose2d


def _parts(image: Tensor, cut: int | None) -> tuple[Tensor, ...]:
    return (image,) if cut is None else image.tensor_split([cut], dim=-1)


@dataclass
class _ThenNorm:
    """A BatchNorm in training, run with its convolution, whose kernel can find the statistics."""

    norm: nn.BatchNorm2d
    residual: Tensor | None
    done: Normalised | None = None

    def convolve(
        self,
        primitives: Primitives,
        x: Tensor,
        weight: Tensor,
        geometry: Geometry,
        epilogue: Epilogue,
    ) -> Tensor:
        """The convolution's own result. The others are left in `done`."""
        norm, wide = self.norm, accumulation_dtype(x.dtype)
        residual = None if self.residual is None else nhwc(self.residual.to(x.dtype))
        affine = (norm.weight.to(wide), norm.bias.to(wide), norm.eps)
        raw, *rest = primitives.convolve_with_norm(x, weight, geometry, epilogue, *affine, residual)
        self.done = Normalised(*rest)
        return raw


class _Convolve(torch.autograd.Function):
    """It returns an alias of `x` for that tensor's later readers, and then the result.

    With a `cut` the result comes as two, on either side of that channel, so that their gradients
    need not be joined.
    """

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor,
        addend: Tensor | None,
        geometry: Geometry,
        origin: Origin | None,
        cut: int | None,
        then: _ThenNorm | None,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.primitives = backends.primitives(x)
        ctx.geometry = geometry
        ctx.save_for_backward(weight, *((x,) if origin is None else origin.tensors()))
        # Without the weight's gradient, only the shape of `x` is read.
        ctx.reader = origin.reader() if origin and ctx.needs_input_grad[1] else None
        if then is None:
            out = ctx.primitives.convolve(x, weight, None, geometry, Epilogue(addend=addend))
        else:
            out = then.convolve(ctx.primitives, x, weight, geometry, Epilogue(addend=addend))
        # Detached, since autograd forbids changing in place a view that a Function returned.
        parts = _parts(out, cut)
        ctx.shapes = [part.shape for part in parts]
        return x.detach(), *(part.detach() for part in parts)

    @staticmethod
    @first_order
    def backward(
        ctx: Context, grad_alias: Tensor | None, *of_parts: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if all(part is None for part in of_parts):
            return grad_alias, None, None, None, None, None, None
        weight, *source = ctx.saved_tensors
        input_grad, weight_grad, addend_grad, *_ = ctx.needs_input_grad
        x = source[0] if ctx.reader is None else ctx.reader.take(ctx.primitives, source)
        grad, *more = (
            x.new_zeros(shape) if part is None else part.contiguous()
            for part, shape in zip(of_parts, ctx.shapes, strict=True)
        )
        grads = ctx.primitives.convolve_backward(
            grad,
            x,
            weight,
            position=None,
            geometry=ctx.geometry,
            epilogue=Epilogue(addend=grad_alias),
            input_grad=input_grad,
            weight_grad=weight_grad,
            more=more[0] if more else None,
        )
        return grads.x, grads.weight, grad if addend_grad else None, None, None, None, None


class _PathToWeight(torch.autograd.Function):
    """Zeros that have a convolution's gradient with respect to `weight`.

    As a node of its own, it is skipped by a backward pass that asks only for the input's gradient.
    """

    @staticmethod
    def forward(ctx: Context, weight: Tensor, x: Tensor, geometry: Geometry) -> Tensor:
        ctx.primitives, ctx.geometry = backends.primitives(x), geometry
        ctx.save_for_backward(x, weight)
        shape = geometry.output_shape(x, weight)
        return x.new_zeros(()).expand(shape)

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = (grad.contiguous(), *ctx.saved_tensors, None, ctx.geometry)
        return ctx.primitives.convolve_backward(*operands, input_grad=False).weight, None, None


class _WithPath(torch.autograd.Function):
    """`out` plus the zeros of a `_PathToWeight`, with no pass for the sum."""

    @staticmethod
    def forward(ctx: Context, out: Tensor, zeros: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad


def _doubles_the_size(conv: nn.ConvTranspose2d) -> bool:
    kernel_fits = (conv.kernel_size, conv.output_padding) in (((3, 3), (1, 1)), ((4, 4), (0, 0)))
    return kernel_fits and conv.stride == (2, 2) and conv.padding == (1, 1)


def _is_centred_and_reflected(conv: nn.Conv2d) -> bool:
    side, stride = conv.kernel_size[0], conv.stride[0]
    square = conv.kernel_size == (side, side) and conv.stride == (stride, stride)
    centred = side % 2 == 1 and conv.padding == (side // 2, side // 2)
    return square and centred and (side == 1 or conv.padding_mode == "reflect")


def geometry_of(conv: nn.Module) -> Geometry | None:
    """The geometry of a convolution that the fast path can stand in for; otherwise None."""
    if not isinstance(conv, Convolution) or conv.groups != 1 or conv.dilation != (1, 1):
        return None
    if isinstance(conv, nn.ConvTranspose2d):
        known = is_unmodified(conv, nn.ConvTranspose2d) and _doubles_the_size(conv)
        return Geometry(transposed=True) if known else None
    known = is_unmodified(conv, nn.Conv2d) and _is_centred_and_reflected(conv)
    return Geometry(stride=conv.stride[0]) if known else None


def zero_padded_geometry_of(conv: nn.Conv2d) -> Geometry | None:
    """The same for a convolution that is padded with zeros, by half its reach."""
    if not is_unmodified(conv, nn.Conv2d) or conv.groups != 1:
        return None
    geometry = Geometry(dilation=conv.dilation[0], stride=conv.stride[0], zero_padded=True)
    square = all(down == across for down, across in (conv.kernel_size, conv.stride, conv.dilation))
    centred = conv.padding == (geometry.padding(conv.weight),) * 2 and conv.padding_mode == "zeros"
    return geometry if square and centred else None


def _fast_geometry(x: Tensor | Activation, conv: Convolution) -> Geometry | None:
    """None also for an `x` of the wrong channels, which `conv` itself will then refuse."""
    geometry = None if uses_reference() else geometry_of(conv)
    fits = (
        geometry is not None
        and value(x).shape[1] == conv.weight.shape[0 if geometry.transposed else 1]
    )
    return geometry if fits else None


def _as_addend(plus: Tensor | None) -> Tensor | None:
    """In the primitives' order of axes. A slice of channels is not copied."""
    return None if plus is None else plus.permute(0, 2, 3, 1)


def _image(x: Tensor | Activation) -> Tensor:
    given = value(x)
    return nhwc(given.to(compute_dtype(given), memory_format=torch.channels_last))


def _without_bias(
    x: Tensor | Activation,
    weight: Tensor,
    geometry: Geometry,
    plus: Tensor | None = None,
    cut: int | None = None,
    then: _ThenNorm | None = None,
) -> list[Tensor]:
    """The result; or, with no `plus`, its channels on either side of a `cut`.

    It runs `then` only if a backward pass may follow.
    """
    image, addend = _image(x), _as_addend(plus)
    if not needs_grad(image, weight, addend):
        primitives = backends.primitives(image)
        out = primitives.convolve(image, weight, None, geometry, Epilogue(addend=addend))
        return [nchw(part) for part in _parts(out, cut)]
    shared = x if isinstance(x, Activation) and image.dtype == x.value.dtype else None
    origin = shared and shared.origin
    alias, *parts = _Convolve.apply(image, weight, addend, geometry, origin, cut, then)
    if shared is not None and image.requires_grad:
        shared.value = nchw(alias)
    return [nchw(part) for part in parts]


def _folded(bias: Tensor, plus: Tensor | None, residual: Tensor | Activation | None) -> Epilogue:
    """residual + ReLU(a convolution + bias + plus), for inference."""
    skip = None if residual is None else nhwc(value(residual))
    return Epilogue(bias.view(-1), _as_addend(plus), relu=True, residual=skip)


def convolve(x: Tensor | Activation, conv: Convolution, widen: bool = False) -> Tensor:
    """conv(x), on [B, C, H, W]. A `conv` that the fast path does not know is called.

    With `widen` the result is at least float32, and takes its bias in that type.
    """
    geometry = _fast_geometry(x, conv)
    if geometry is None:
        out = conv(value(x))
        return upcast(out) if widen else out
    (out,) = _without_bias(x, conv.weight, geometry)
    if widen:
        out = out.to(accumulation_dtype(out.dtype), memory_format=torch.contiguous_format)
    return out if conv.bias is None else out.add_(conv.bias.to(out.dtype)[:, None, None])


def conv_norm_relu(
    x: Tensor | Activation,
    conv: Convolution,
    norm: nn.BatchNorm2d | FoldedNorm,
    residual: Tensor | Activation | None = None,
    plus: Tensor | None = None,
    divisor: float = 1.0,
) -> Activation:
    """residual + ReLU(norm(conv(x) + plus)). No sum takes a pass of its own, nor does the bias.

    `divisor` is what `x` has been divided by, and the result will be (see `spectrum_divisor`).
    """
    geometry = _fast_geometry(x, conv)
    if geometry is None or not is_fusible_norm(norm):
        out = convolve(x, conv)
        return norm_relu(out if plus is None else out + plus, norm, residual, divisor=divisor)
    if isinstance(norm, FoldedNorm) and not needs_grad(value(x), plus):
        bias = norm.bias if divisor == 1 else norm.bias / divisor
        image, epilogue = _image(x), _folded(bias, plus, residual)
        out = backends.primitives(image).convolve(image, conv.weight, None, geometry, epilogue)
        return Activation(nchw(out))
    then = None
    if isinstance(norm, nn.BatchNorm2d) and norm.training and divisor == 1:
        then = _ThenNorm(norm, None if residual is None else value(residual))
    (out,) = _without_bias(x, conv.weight, geometry, plus, then=then)
    return norm_relu(out, norm, residual, conv.bias, divisor, done=then.done if then else None)


def pair_norm_relu(
    x: Tensor | Activation,
    conv: nn.Conv2d,
    other: Tensor | Activation,
    other_conv: nn.Conv2d,
    norm: nn.BatchNorm2d | FoldedNorm,
    residual: Tensor | Activation | None,
    widths: list[int],
) -> tuple[Activation, Tensor]:
    """conv(x) has two parts, of `widths` channels.

    Returns:
        `conv_norm_relu` of `other`, plus the first part; and the second part.
    """
    geometry = _fast_geometry(x, conv)
    if geometry is None or conv.bias is not None:
        first, rest = convolve(x, conv).split(widths, dim=1)
    elif (
        isinstance(norm, FoldedNorm)
        and _fast_geometry(other, other_conv) == geometry
        and not needs_grad(value(x), value(other))
    ):
        image, epilogue = _image(x), _folded(norm.bias, None, residual)
        operands = (image, conv.weight, _image(other), other_conv.weight, geometry, epilogue)
        total, rest = backends.primitives(image).convolve_pair(*operands)
        return Activation(nchw(total)), nchw(rest)
    else:
        first, rest = _without_bias(x, conv.weight, geometry, cut=widths[0])
    return conv_norm_relu(other, other_conv, norm, residual, plus=first), rest


def _with_separate_gradients(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """The zero-padded `conv` without its bias. A backward pass computes only what it is asked."""
    x = x.to(compute_dtype(x))
    geometry = zero_padded_geometry_of(conv)
    suits_winograd = x.dtype == torch.bfloat16 and conv.stride == (1, 1)
    may_gain = suits_winograd or backends.multiplies_on_cpu(x)
    if geometry is None or x.shape[1] != conv.in_channels or not may_gain:
        return conv._conv_forward(x, conv.weight, None)
    image = nhwc(x)
    zeros = _PathToWeight.apply(conv.weight, image.detach(), geometry)
    _, out = _Convolve.apply(image, conv.weight.detach(), None, geometry, None, None, None)
    return nchw(_WithPath.apply(out, zeros))


def conv_norm_leaky_relu(x: Tensor, stage: nn.Sequential) -> Tensor:
    """stage(x). A convolution, a BatchNorm with no running statistics and a LeakyReLU are fused.

    The discriminator is differentiated once for its input, and once for its weights.
    """
    kinds = (nn.Conv2d, nn.BatchNorm2d, nn.LeakyReLU)
    known = len(stage) == len(kinds) and all(map(is_unmodified, stage, kinds))
    if uses_reference() or not (known and is_unmodified(stage, nn.Sequential)):
        return stage(x)
    conv, norm, activation = cast(tuple[nn.Conv2d, nn.BatchNorm2d, nn.LeakyReLU], tuple(stage))
    if conv.bias is None or norm.track_running_stats or not norm.affine:
        return stage(x)
    out = _with_separate_gradients(x, conv)
    return batch_norm_leaky_relu(out, norm, activation.negative_slope, offset=conv.bias)

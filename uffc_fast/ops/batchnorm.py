"""BatchNorm, ReLU and a residual as one operation, which keeps only its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uffc_fast.errors import InputError
from uffc_fast.ops import backends, reference
from uffc_fast.ops.backends.protocol import NormParams, Primitives
from uffc_fast.ops.dispatch import Context, first_order, is_unmodified, uses_reference
from uffc_fast.ops.tensors import accumulation_dtype, nchw, nhwc


class Rebuilder:
    """Computes an image again for the first of its readers, and holds it until the last."""

    def __init__(self, eps: float) -> None:
        self.readers = 0
        self._eps = eps
        self._image: Tensor | None = None

    def take(self, primitives: Primitives, tensors: Sequence[Tensor]) -> Tensor:
        """The image whose `Origin` has those `tensors`."""
        image = self._image
        if image is None:
            raw, weight, bias, mean, var, residual = tensors
            norm = NormParams(weight, bias, mean, var, self._eps)
            image = primitives.norm_relu(raw, norm, residual)
        self.readers -= 1
        self._image = image if self.readers > 0 else None
        return image


@dataclass
class Origin:
    """What a ReLU's output can be computed again from: the BatchNorm before it, and its input.

    A Function saves `tensors`, so that recomputation may drop them, and keeps a `reader`.
    """

    raw: Tensor  # [B, H, W, C]
    norm: NormParams
    residual: Tensor | None = None  # an image that was added to that output

    def __post_init__(self) -> None:
        self._rebuilder = Rebuilder(self.norm.eps)

    def tensors(self) -> tuple[Tensor | None, ...]:
        """For the reader's `take`."""
        norm = self.norm
        return self.raw, norm.weight, norm.bias, norm.mean, norm.var, self.residual

    def reader(self) -> Rebuilder:
        """For one Function whose backward pass will need the image."""
        self._rebuilder.readers += 1
        return self._rebuilder


@dataclass
class Activation:
    """A [B, C, H, W] value and, where that is cheap, the means to compute it again.

    A convolution that reads it replaces `value` by an alias. The gradients of later readers come
    back through that, and the convolution adds them to its own with no pass for the sum.
    """

    value: Tensor
    origin: Origin | None = None


def value(x: Tensor | Activation) -> Tensor:
    """The tensor that `x` is or holds."""
    return x if isinstance(x, Tensor) else x.value


class FoldedNorm(nn.Module):
    """What is left of a BatchNorm whose scale has been folded into the convolutions before it."""

    def __init__(self, bias: Tensor) -> None:
        super().__init__()
        self.bias = nn.Buffer(bias[:, None, None])


def is_fusible_norm(norm: nn.Module) -> bool:
    """Whether the fast path can stand in for the normalisation `norm`."""
    if isinstance(norm, FoldedNorm):
        return True
    if not (isinstance(norm, nn.BatchNorm2d) and is_unmodified(norm, nn.BatchNorm2d)):
        return False
    tracked = norm.track_running_stats and norm.running_mean is not None
    return norm.affine and tracked and norm.momentum is not None


class Normalised(NamedTuple):
    """The results of `batch_norm_relu`, where the convolution before it has already made them."""

    out: Tensor
    mean: Tensor
    var: Tensor


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        stored: tuple[Tensor, Tensor] | None,
        eps: float,
        leak: float,
        done: Normalised | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        primitives = backends.primitives(x)
        if done is not None:
            out, mean, var = done
        elif stored is None:
            out, mean, var = primitives.batch_norm_relu(x, weight, bias, eps, residual, leak)
        else:
            mean, var = stored
            out = primitives.norm_relu(x, NormParams(weight, bias, mean, var, eps, leak), residual)
        ctx.save_for_backward(x, weight, bias, mean, var)
        ctx.mark_non_differentiable(mean, var)
        ctx.set_materialize_grads(False)
        ctx.primitives = primitives
        ctx.eps, ctx.leak = eps, leak
        ctx.batch_statistics = stored is None
        ctx.has_residual = residual is not None
        return out.detach(), mean, var

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, var = ctx.saved_tensors
        grad_x, grad_weight, grad_bias = ctx.primitives.norm_relu_backward(
            grad.contiguous(),
            x,
            NormParams(weight, bias, mean, var, ctx.eps, ctx.leak),
            ctx.batch_statistics,
        )
        grad_residual = grad if ctx.has_residual else None
        return grad_x, grad_weight, grad_bias, grad_residual, None, None, None, None


def _running_statistics(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    assert norm.running_mean is not None and norm.running_var is not None
    return norm.running_mean, norm.running_var


def folded(norm: nn.BatchNorm2d, offset: Tensor | None) -> tuple[Tensor, Tensor]:
    """The scale and the bias that do to x what `norm`'s stored statistics do to x + `offset`."""
    mean, var = _running_statistics(norm)
    scale = norm.weight * (var + norm.eps).rsqrt()
    return scale, norm.bias - (mean if offset is None else mean - offset) * scale


@torch.no_grad()
def _update_statistics(norm: nn.BatchNorm2d, mean: Tensor, unbiased_var: Tensor) -> None:
    assert norm.momentum is not None
    for running, new in zip(_running_statistics(norm), (mean, unbiased_var), strict=True):
        running.lerp_(new.to(running.dtype), norm.momentum)


def _fused(
    x: Tensor,
    norm: nn.BatchNorm2d,
    residual: Tensor | None,
    offset: Tensor | None,
    divisor: float,
    done: Normalised | None,
) -> Activation:
    dtype = accumulation_dtype(x.dtype)
    weight, bias = norm.weight.to(dtype), norm.bias.to(dtype)
    eps = norm.eps / divisor**2
    count = x.numel() // x.shape[1]
    if norm.training:
        if count < 2:
            raise InputError("BatchNorm needs more than one value a channel in training")
        stored = None
        if offset is not None:
            bias = bias + 0 * offset  # the batch mean cancels it: its gradient is zero
    else:
        # New tensors, since a later pass in training mode changes the buffers in place.
        running_mean, running_var = _running_statistics(norm)
        stored_var = running_var.to(dtype) / divisor**2
        stored = (running_mean.to(dtype) / divisor, stored_var)
        if offset is not None:
            bias = bias + offset * weight * (stored_var + eps).rsqrt()
    if divisor != 1:
        weight, bias = weight / divisor, bias / divisor

    raw = nhwc(x)
    residual = None if residual is None else nhwc(residual.to(x.dtype))
    out, mean, var = _NormRelu.apply(raw, weight, bias, residual, stored, eps, 0.0, done)

    if norm.training and norm.momentum:
        true_mean = mean if divisor == 1 else mean * divisor
        if offset is not None:
            true_mean = true_mean + offset.detach()
        _update_statistics(norm, true_mean, var * (divisor**2 * count / (count - 1)))
    if not out.requires_grad:
        return Activation(nchw(out))
    settled = NormParams(weight.detach(), bias.detach(), mean, var, eps)
    added = None if residual is None else residual.detach()
    return Activation(nchw(out), Origin(raw.detach(), settled, added))


def batch_norm_leaky_relu(x: Tensor, norm: nn.BatchNorm2d, leak: float, offset: Tensor) -> Tensor:
    """LeakyReLU(norm(x + offset)), for a `norm` that always takes the batch's statistics."""
    dtype = accumulation_dtype(x.dtype)
    bias = norm.bias + 0 * offset  # the batch mean cancels it: its gradient is zero
    out, _, _ = _NormRelu.apply(
        nhwc(x), norm.weight.to(dtype), bias.to(dtype), None, None, norm.eps, leak, None
    )
    return nchw(out)


def norm_relu(
    x: Tensor,
    norm: nn.BatchNorm2d | FoldedNorm,
    residual: Tensor | Activation | None = None,
    offset: Tensor | None = None,
    divisor: float = 1.0,
    done: Normalised | None = None,
) -> Activation:
    """residual + ReLU(norm(x + offset)).

    Args:
        x: a convolution's own output, [B, C, H, W]. A `FoldedNorm` overwrites it.
        norm: its running statistics move as they would if it were called.
        residual: added last.
        offset: the convolution's bias, if it has not been added. Only for a fusible `norm`.
        divisor: what `x` has been divided by, and the result will be (see `spectrum_divisor`).
        done: the values, if they are known. Only for a fusible `norm` in training.

    Raises:
        InputError: `norm` is training, and `x` has one value a channel.
    """
    skip = None if residual is None else value(residual)
    if isinstance(norm, FoldedNorm):
        out = x.add_(norm.bias, alpha=1 / divisor).relu_()
        return Activation(out if skip is None else out.add_(skip))
    if not uses_reference() and is_fusible_norm(norm):
        return _fused(x, norm, skip, offset, divisor, done)
    if divisor == 1:
        out = reference.norm_relu(x, norm)
    else:
        out = reference.norm_relu(x.float() * divisor, norm) / divisor
    return Activation(out if skip is None else skip + out)

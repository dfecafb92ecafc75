"""A frozen linear layer, which on a CPU takes the convolutions' products."""

import torch
from torch import Tensor, nn

from uffc_fast.ops import backends
from uffc_fast.ops.backends.protocol import Epilogue, Geometry
from uffc_fast.ops.dispatch import Context, first_order, is_unmodified, needs_grad, uses_reference
from uffc_fast.ops.tensors import compute_dtype


class _FrozenLinear(torch.autograd.Function):
    """Tokens are the pixels of one row, and the layer a 1x1 convolution."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, residual: Tensor | None, linear: nn.Linear) -> Tensor:
        ctx.primitives = backends.primitives(x)
        ctx.save_for_backward(weight := linear.weight[:, :, None, None])
        epilogue = Epilogue(linear.bias, None if residual is None else _as_row(residual))
        out = ctx.primitives.convolve(_as_row(x), weight, None, Geometry(), epilogue)
        return out.view(*x.shape[:-1], -1).detach()

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        turned = ctx.saved_tensors[0].transpose(0, 1)
        grad_x = ctx.primitives.convolve(_as_row(grad), turned, None, Geometry())
        grad_residual = grad if ctx.needs_input_grad[1] else None
        return grad_x.view(*grad.shape[:-1], -1), grad_residual, None


def _as_row(tokens: Tensor) -> Tensor:
    return tokens.contiguous().view(1, 1, -1, tokens.shape[-1])


def _suits(x: Tensor, linear: nn.Linear, residual: Tensor | None) -> bool:
    if uses_reference() or not (backends.multiplies_on_cpu(x) and is_unmodified(linear, nn.Linear)):
        return False
    shapes = [(x, linear.in_features)]
    if residual is not None:
        shapes.append((residual, linear.out_features))
    shaped = all(t.shape == (*x.shape[:-1], width) and t.numel() for t, width in shapes)
    typed = all(t.dtype == linear.weight.dtype == compute_dtype(t) for t, _ in shapes)
    return shaped and typed and not needs_grad(linear.weight, linear.bias)


def frozen_linear(x: Tensor, linear: nn.Linear, residual: Tensor | None = None) -> Tensor:
    """residual + linear(x). Frozen weights on a CPU take the fast path, and others the library."""
    if _suits(x, linear, residual):
        return _FrozenLinear.apply(x, residual, linear)
    return linear(x) if residual is None else residual + linear(x)

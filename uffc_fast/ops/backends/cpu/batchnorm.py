"""BatchNorm, ReLU and a residual, by the passes. `Primitives` says what each function does."""

import torch
from torch import Tensor

from uffc_fast.ops.backends.cpu import passes
from uffc_fast.ops.backends.protocol import NormParams


def _size(x: Tensor) -> tuple[int, int]:
    return x.shape[:-1].numel(), x.shape[-1]


def _norm(norm: NormParams, x: Tensor, addresses: passes.Addresses) -> object:
    parts = (norm.weight, norm.bias, norm.mean, norm.var)
    images = (addresses.image(part, x.shape[-1:]) for part in parts)
    return passes.module().Norm(*images, norm.eps, norm.leak)


def _for_each_channel(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[-1], dtype=torch.float32)


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the population variance of each channel."""
    mean, var, addresses = _for_each_channel(x), _for_each_channel(x), passes.Addresses()
    images = map(addresses.image, (x, mean, var))
    passes.module().moments(*_size(x), *images, torch.get_num_threads())
    return mean, var


def norm_relu(x: Tensor, norm: NormParams, residual: Tensor | None) -> Tensor:
    """residual + ReLU(norm(x))."""
    out, addresses = x.new_empty(x.shape), passes.Addresses()
    passes.module().norm_relu(
        *_size(x),
        addresses.image(x),
        _norm(norm, x, addresses),
        addresses.image(residual, x.shape),
        addresses.image(out),
        torch.get_num_threads(),
    )
    return out


def norm_relu_backward(
    grad: Tensor, x: Tensor, norm: NormParams, batch_statistics: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, the weight and the bias."""
    grads = x.new_empty(x.shape), _for_each_channel(x), _for_each_channel(x)
    addresses = passes.Addresses()
    passes.module().norm_relu_backward(
        *_size(x),
        addresses.image(grad, x.shape),
        addresses.image(x),
        _norm(norm, x, addresses),
        batch_statistics,
        *map(addresses.image, grads),
        torch.get_num_threads(),
    )
    return grads

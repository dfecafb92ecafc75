"""BatchNorm, ReLU and a residual, by the passes. `Primitives` says what each function does."""

from collections.abc import Callable

import torch
from torch import Tensor

from uffc_fast.ops.backends.cpu import passes
from uffc_fast.ops.backends.protocol import NormParams

_RUN = 64  # pixels that are summed together, and stay in the cache meanwhile


def _size(x: Tensor) -> tuple[int, int]:
    return x.shape[:-1].numel(), x.shape[-1]


def _norm(norm: NormParams, channels: int, addresses: passes.Addresses) -> object:
    scale = norm.weight * (norm.var + norm.eps).rsqrt()
    images = [addresses.image(part, (channels,)) for part in (norm.mean, scale, norm.bias)]
    return passes.module().Norm(*images, norm.leak)


def _reduced(reduce: Callable[..., None], x: Tensor, *arguments: object) -> tuple[Tensor, ...]:
    """The two results of `reduce` for each run of `x`'s pixels."""
    (pixels, channels), addresses = _size(x), passes.Addresses()
    partials = x.new_empty(-(-pixels // _RUN), 2, channels, dtype=torch.float32)
    reduction = passes.module().Reduction(pixels, channels, _RUN, addresses.image(partials))
    reduce(reduction, *arguments, torch.get_num_threads())
    return partials.unbind(1)


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the population variance of each channel, with no large sums subtracted."""
    (pixels, _), addresses = _size(x), passes.Addresses()
    means, squares = _reduced(passes.module().partial_moments, x, addresses.image(x))
    counts = means.new_full((len(means), 1), _RUN)
    counts[-1].fill_(pixels - _RUN * (len(means) - 1))
    mean = (means * counts).sum(0) / pixels
    return mean, squares.addcmul((means - mean).square_(), counts).sum(0) / pixels


def norm_relu(x: Tensor, norm: NormParams, residual: Tensor | None) -> Tensor:
    """residual + ReLU(norm(x))."""
    out, addresses = x.new_empty(x.shape), passes.Addresses()
    passes.module().norm_relu(
        *_size(x),
        addresses.image(x),
        _norm(norm, x.shape[-1], addresses),
        addresses.image(residual, x.shape),
        addresses.image(out),
        torch.get_num_threads(),
    )
    return out


def norm_relu_backward(
    grad: Tensor, x: Tensor, norm: NormParams, batch_statistics: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, the weight and the bias."""
    (pixels, channels), addresses = _size(x), passes.Addresses()
    given = (addresses.image(grad, x.shape), addresses.image(x), _norm(norm, channels, addresses))
    along_x, grad_bias = (part.sum(0) for part in _reduced(passes.module().partial_sums, x, *given))
    var = norm.var + norm.eps
    through = torch.stack((along_x / var, grad_bias)) / pixels if batch_statistics else None
    out = x.new_empty(x.shape)
    passes.module().norm_relu_backward(
        pixels,
        channels,
        *given,
        addresses.image(through),
        addresses.image(out),
        torch.get_num_threads(),
    )
    return out, along_x * var.rsqrt(), grad_bias

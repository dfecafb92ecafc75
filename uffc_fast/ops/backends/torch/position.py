"""The position map's part of a convolution. It is the same for every image of a batch."""

import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops.backends.protocol import Geometry
from uffc_fast.ops.backends.torch.padding import reflect, reflect_backward
from uffc_fast.ops.tensors import accumulation_dtype, nchw, nhwc


def _under_taps(position: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """[taps, H * W]: the map under each tap, in rolled order."""
    image = position[None, :, :, None]
    padded = reflect(image, geometry.padding(weight), geometry.roll(len(position)))
    return F.unfold(nchw(padded), weight.shape[-1], dilation=geometry.dilation)[0]


def _map_weights(weight: Tensor) -> Tensor:
    """[taps, N]: the weights of the last input channel."""
    return weight[:, -1].flatten(1).T


def forward(position: Tensor, weight: Tensor, geometry: Geometry, like: Tensor) -> Tensor:
    """[H, W, N] in the type of `like`: what the map adds to each output, in rolled order."""
    dtype = accumulation_dtype(like.dtype)
    taps = _under_taps(position.to(dtype), weight, geometry)
    term = taps.T @ _map_weights(weight).to(dtype)
    return term.to(like.dtype).unflatten(0, position.shape)


def backward(
    grad: Tensor, position: Tensor, weight: Tensor, geometry: Geometry
) -> tuple[Tensor, Tensor]:
    """The gradients of the weight's last input channel and of the map.

    `grad` is the output's, in rolled order.
    """
    dtype = accumulation_dtype(grad.dtype)
    height, width = position.shape
    side, pad = weight.shape[-1], geometry.padding(weight)
    batch_sum = grad.sum(0, dtype=dtype).flatten(0, 1)
    grad_weight = (_under_taps(position.to(dtype), weight, geometry) @ batch_sum).T
    grad_taps = _map_weights(weight).to(dtype) @ batch_sum.T
    padded_size = (height + 2 * pad, width + 2 * pad)
    grad_padded = F.fold(grad_taps[None], padded_size, side, dilation=geometry.dilation)
    grad_position = reflect_backward(nhwc(grad_padded), pad, geometry.roll(height))
    return grad_weight.reshape(-1, side, side), grad_position.view(height, width).to(position.dtype)

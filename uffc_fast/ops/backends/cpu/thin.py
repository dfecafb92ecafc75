"""The backward pass of the 7x7 stem and head, whose three or four channels cannot fill a vector.

On that thin side, a row's seven taps are taken as more channels. What remains is a 7x1 convolution.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops.backends.cpu import direct
from uffc_fast.ops.backends.protocol import ConvolutionGrads, Epilogue, Geometry
from uffc_fast.ops.backends.torch.epilogue import apply_

SIDE, MOST_CHANNELS = 7, 4
_WIDENED = 32  # channels, for a row of taps


def _sources(columns: direct.Axis) -> Tensor:
    """[W, 7, 1]: the column that each output reads through each tap."""
    (band,) = direct.forward_bands(columns)
    return torch.tensor(band.sources, device="cpu").view(-1, SIDE, 1)


def _as_column(weight: Tensor) -> Tensor:
    """[thin, wide, 7, 7] -> [32, wide, 7, 1], by tap and then thin channel."""
    return F.pad(
        weight.permute(3, 0, 1, 2).flatten(0, 1), (0, 0, 0, 0, 0, _WIDENED - SIDE * len(weight))
    )[..., None]


def _scattered(values: Tensor, places: Tensor, channels: int) -> Tensor:
    """The image of `channels` in each of whose rows `values` are added up at `places`."""
    batch, height, width, *_ = values.shape
    rows = values.reshape(batch * height, -1)
    out = rows.new_zeros(len(rows), width * channels)
    return out.scatter_add_(1, places.view(1, -1).expand_as(rows), rows).view(
        batch, height, width, -1
    )


def _axes(x: Tensor, weight: Tensor) -> tuple[list[direct.Axis], Tensor]:
    """Those of the 7x1 convolution, and the `_sources` that it leaves out."""
    rows, columns = direct.axes_of(x, weight, Geometry())
    return [rows, direct.Axis(columns.inputs, columns.outputs, taps=1)], _sources(columns)


def head_backward(
    grad: Tensor, x: Tensor, weight: Tensor, epilogue: Epilogue, input_grad: bool, weight_grad: bool
) -> ConvolutionGrads:
    """`Primitives.convolve_backward`, for thin outputs."""
    (axes, sources), thin = _axes(x, weight), len(weight)
    places = sources * _WIDENED + torch.arange(SIDE * thin, device="cpu").view(SIDE, thin)
    widened = _scattered(grad[:, :, :, None].expand(-1, -1, -1, SIDE, -1), places, _WIDENED)
    grad_x = grad_weight = None
    if input_grad:
        grad_x = grad.new_empty(x.shape)
        direct.gather(widened, _as_column(weight), axes, True, grad_x, epilogue)
    if weight_grad:
        by_tap = direct.correlate(widened, x, axes)[: SIDE * thin].unflatten(0, (SIDE, thin))
        grad_weight = by_tap.permute(1, 3, 2, 0).to(
            weight.dtype, memory_format=torch.channels_last, copy=True
        )
    return ConvolutionGrads(grad_x, grad_weight)


def stem_input_gradient(grad: Tensor, x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    """`epilogue` of the gradient of the thin `x`, of which only the shape is read."""
    (axes, sources), thin = _axes(x, weight), x.shape[-1]
    widened = grad.new_empty(*x.shape[:3], _WIDENED)
    column = _as_column(weight.transpose(0, 1)).transpose(0, 1)
    direct.gather(grad, column, axes, True, widened, Epilogue())
    places = sources * thin + torch.arange(thin, device="cpu")
    summed = _scattered(widened[..., : SIDE * thin].float(), places, thin)
    return apply_(summed, epilogue).to(grad.dtype)

"""A weight gradient as matrix products, where those beat the CPU's own convolution."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops.backends.torch.convolution import AtenGeometry
from uffc_fast.ops.tensors import accumulation_dtype

_BAND = 4096  # positions in one of `tap_products`' matrix products
_UNCACHED = 1 << 18  # elements, from which an image no longer stays in a core's own caches


def _is_wide_3x3(kernel: Tensor, aten: AtenGeometry) -> bool:
    outputs, inputs, _, side = kernel.shape
    return side == 3 and not aten.transposed and min(outputs, inputs) >= 128


def suits_tap_products(grad: Tensor, x: Tensor, kernel: Tensor, aten: AtenGeometry) -> bool:
    """Whether `tap_products` beats oneDNN's weight gradient.

    On AVX2 that is several times slower on a large image. For the first downsampling at 2048 px it
    even falls back on its reference code, which takes minutes. The stem and the head have too few
    channels to gain.
    """
    if x.dtype == torch.bfloat16:
        return _is_wide_3x3(kernel, aten)
    outputs, inputs, _, _ = kernel.shape
    avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    uncached = max(x[0].numel(), grad[0].numel()) >= _UNCACHED
    return avx2 and x.dtype == torch.float32 and uncached and min(outputs, inputs) >= 32


def _zero_padded_rows(x: Tensor, top: int, bottom: int, pad: int) -> Tensor:
    """Rows `top` to `bottom` of `x`, with zeros beyond its edges and `pad` on either side."""
    strip = x[:, max(top, 0) : bottom]
    if not pad:
        return strip
    above, below = max(-top, 0), max(bottom - x.shape[1], 0)
    return F.pad(strip, (0, 0, pad, pad, above, below))


def tap_products(grad: Tensor, x: Tensor, kernel: Tensor, aten: AtenGeometry) -> Tensor:
    """The gradient of `kernel` in a convolution of `x`, in float32 or wider.

    It is one matrix product for each row of taps and band of the images, so its scratch memory
    does not grow with them. `grad` is the output's gradient.
    """
    batch, height, width, _ = grad.shape
    outputs, inputs, tap_rows, tap_columns = kernel.shape
    (row_stride, column_stride), (pad, _), (dilation, _) = aten.stride, aten.padding, aten.dilation
    reach_down, reach_across = (tap_rows - 1) * dilation + 1, (tap_columns - 1) * dilation + 1
    band_images, band_rows = max(1, _BAND // (height * width)), max(1, _BAND // width)

    total = x.new_zeros(tap_rows, outputs, tap_columns * inputs, dtype=accumulation_dtype(x.dtype))
    for image, row in itertools.product(range(0, batch, band_images), range(0, height, band_rows)):
        images = slice(image, image + band_images)
        band = grad[images, row : row + band_rows]
        top = row * row_stride - pad
        bottom = top + (band.shape[1] - 1) * row_stride + reach_down
        strip = _zero_padded_rows(x[images], top, bottom, pad)
        patches = strip.unfold(1, reach_down, row_stride).unfold(2, reach_across, column_stride)
        patches = patches[..., ::dilation, ::dilation]
        left = band.flatten(0, 2).T
        for row_total, taps in zip(total, patches.unbind(4), strict=True):
            row_total.add_(left @ taps.transpose(3, 4).reshape(left.shape[1], -1))
    return total.unflatten(2, (tap_columns, inputs)).permute(1, 3, 0, 2)

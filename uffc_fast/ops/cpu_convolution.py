"""Two cases in which other library calls beat the CPU's own convolution."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops.primitives import Window, nchw, nhwc, wide

# Winograd's F(4, 3), from Lavin and Gray (CVPR 2016).
_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_FILTER = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # over 24

_BAND = 4096  # positions in one of `tap_products`' matrix products
_UNCACHED = 1 << 18  # elements, from which an image no longer stays in a core's own caches


def is_real(x: Tensor) -> bool:
    """On the CPU, and not one of a memory plan's fake tensors, which may stand for a GPU's."""
    return x.is_cpu and type(x) is Tensor


def _wide_3x3(x: Tensor, kernel: Tensor, window: Window) -> bool:
    plain = kernel.shape[-1] == 3 and not window.transposed
    return is_real(x) and plain and min(kernel.shape[:2]) >= 128


def suits_winograd(x: Tensor, kernel: Tensor, window: Window) -> bool:
    """Half precision would not bear its rounding, and a small image not repay its transforms."""
    large = x.numel() // x.shape[3] >= 2048
    return (
        x.dtype == torch.float32 and window == Window() and large and _wide_3x3(x, kernel, window)
    )


def winograd(padded: Tensor, kernel: Tensor) -> Tensor:
    """Four rows of output from six 1x3 convolutions: half the multiplications."""
    batch, height, width, channels = padded.shape
    if spare := (2 - height) % 4:
        padded = F.pad(padded, (0, 0, 0, 0, 0, spare))
    tiles, line = (height + spare) // 4, width * channels
    rows = padded.new_empty(6, batch, tiles, line)
    mix = padded.new_tensor(_INPUT).expand(tiles, 6, 6)
    for image, out in zip(padded, rows.unbind(1), strict=True):
        torch.bmm(
            mix, image.as_strided((tiles, 6, line), (4 * line, line, 1)), out=out.transpose(0, 1)
        )
    filters = padded.new_tensor(_FILTER) / 24 @ kernel.permute(2, 0, 3, 1).reshape(3, -1)
    m = [
        nhwc(F.conv2d(nchw(part.view(batch, tiles, width, -1)), nchw(row.view(-1, 1, 3, channels))))
        for part, row in zip(rows, filters, strict=True)
    ]
    near, far = m[1] + m[2], m[3] + m[4]
    odd_near, odd_far = m[1].sub_(m[2]), m[3].sub_(m[4])
    out = padded.new_empty(batch, tiles, 4, width - 2, len(kernel))
    torch.add(m[0].add_(near), far, out=out[:, :, 0])
    torch.add(odd_near, odd_far, alpha=2, out=out[:, :, 1])
    torch.add(near, far, alpha=4, out=out[:, :, 2])
    torch.add(m[5].add_(odd_near), odd_far, alpha=8, out=out[:, :, 3])
    return out.flatten(1, 2)[:, : height - 2].contiguous()


def suits_tap_products(grad: Tensor, x: Tensor, kernel: Tensor, window: Window) -> bool:
    """On AVX2, oneDNN's weight gradient is several times slower than these on a large image.

    For the first downsampling at 2048 px it even falls back on its reference code, which takes
    minutes. The stem and the head have too few channels to gain.
    """
    if x.dtype == torch.bfloat16:
        return _wide_3x3(x, kernel, window)
    avx2 = is_real(x) and torch.backends.cpu.get_cpu_capability() == "AVX2"
    uncached = max(x.shape[1:].numel(), grad.shape[1:].numel()) >= _UNCACHED
    return avx2 and x.dtype == torch.float32 and uncached and min(kernel.shape[:2]) >= 32


def tap_products(
    grad: Tensor,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: int,
    dilation: int,
) -> Tensor:
    """The weights' gradient of a zero-padded convolution of `x`, in float32 or wider.

    It is one matrix product for each row of taps and band of the images, so its scratch memory
    does not grow with them.
    """
    batch, height, width, outputs = grad.shape
    tall, long = ((taps - 1) * dilation + 1 for taps in kernel_size)
    images, rows = max(1, _BAND // (height * width)), max(1, _BAND // width)
    total = x.new_zeros(kernel_size[0], outputs, kernel_size[1] * x.shape[3], dtype=wide(x.dtype))
    for image, row in itertools.product(range(0, batch, images), range(0, height, rows)):
        band = grad[image : image + images, row : row + rows]
        top = row * stride[0] - padding
        bottom = top + (band.shape[1] - 1) * stride[0] + tall
        strip = x[image : image + images, max(top, 0) : bottom]
        if padding:
            above, below = max(-top, 0), max(bottom - x.shape[1], 0)
            strip = F.pad(strip, (0, 0, padding, padding, above, below))
        windows = strip.unfold(1, tall, stride[0]).unfold(2, long, stride[1])
        flat = band.flatten(0, 2).T
        for part, taps in zip(total, windows[..., ::dilation, ::dilation].unbind(4), strict=True):
            part.add_(flat @ taps.transpose(3, 4).reshape(flat.shape[1], -1))
    return total.unflatten(2, (kernel_size[1], -1)).permute(1, 3, 0, 2)

"""Two cases in which other library calls beat the CPU's own convolution. Inputs are padded."""

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops.primitives import Window, nchw, nhwc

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


def _wide_3x3(x: Tensor, kernel: Tensor, window: Window) -> bool:
    real = x.is_cpu and type(x) is Tensor  # a memory plan's fake tensors may stand for a GPU's
    return real and kernel.shape[-1] == 3 and not window.transposed and min(kernel.shape[:2]) >= 128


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


def suits_tap_products(x: Tensor, kernel: Tensor, window: Window) -> bool:
    return x.dtype == torch.bfloat16 and _wide_3x3(x, kernel, window)


def tap_products(grad: Tensor, padded: Tensor, window: Window, out: Tensor) -> None:
    """The weights' gradient into `out`, as one matrix product for each tap."""
    _, height, width, _ = grad.shape
    flat, shifted = grad.flatten(0, 2).T, padded.new_empty(*grad.shape[:3], padded.shape[3])
    for i in range(3):
        for j in range(3):
            start = padded[
                :, i * window.dilation :: window.stride, j * window.dilation :: window.stride
            ]
            out[:, :, i, j] = flat @ shifted.copy_(start[:, :height, :width]).flatten(0, 2)

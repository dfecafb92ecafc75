"""Reflect-padded convolutions from library calls, in channels-last."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast.ops import cpu_convolution
from uffc_fast.ops.primitives import Window, nchw, nhwc, wide

_LARGE = 1 << 22  # elements, from which a padded copy costs more than mending the border
_STRIP = 8


def _mirrored(x: Tensor, dim: int, start: int, count: int) -> Tensor:
    strip = x.narrow(dim, start, count)
    return strip if count == 1 else strip.flip(dim)


def _room_to_pad(x: Tensor, pad: int) -> Tensor:
    b, h, w, c = x.shape
    return x.new_empty(b, h + 2 * pad, w + 2 * pad, c) if pad else x


def _pad(x: Tensor, pad: int, roll: int) -> Tensor:
    """Roll and reflect in one copy. `F.pad` would leave channels-last on CUDA."""
    if not pad:
        return x
    _, h, w, _ = x.shape
    out = _room_to_pad(x, pad)
    middle = out[:, :, pad:-pad]
    middle[:, pad + roll : -pad] = x[:, : h - roll]
    if roll:
        middle[:, pad : pad + roll] = x[:, h - roll :]
    for part, dim, size in ((middle, 1, h), (out, 2, w)):
        part.narrow(dim, 0, pad).copy_(_mirrored(part, dim, pad + 1, pad))
        part.narrow(dim, size + pad, pad).copy_(_mirrored(part, dim, size - 1, pad))
    return out


def _fold(grad: Tensor, pad: int, roll: int) -> Tensor:
    """The adjoint of `_pad`. It overwrites `grad`."""
    if not pad:
        return grad
    for dim in (1, 2):
        size = grad.shape[dim] - 2 * pad
        grad.narrow(dim, pad + 1, pad).add_(_mirrored(grad, dim, 0, pad))
        grad.narrow(dim, size - 1, pad).add_(_mirrored(grad, dim, size + pad, pad))
        grad = grad.narrow(dim, pad, size)
    return _roll(grad, -roll)


def _roll(x: Tensor, rows: int) -> Tensor:
    return torch.cat((x[:, -rows:], x[:, :-rows]), dim=1) if rows else x.contiguous()


def _taps(position: Tensor, weight: Tensor, window: Window) -> Tensor:
    """[k * k, H * W]: the position map under each tap, in rolled order."""
    padded = _pad(position[None, :, :, None], window.padding(weight), window.roll(len(position)))
    return F.unfold(nchw(padded), weight.shape[-1], dilation=window.dilation)[0]


def _grouping(weight: Tensor, width: int, window: Window) -> int:
    """How many neighbouring outputs of a row to compute as the channels of one pixel.

    The head's 3 outputs leave most of a matrix unit idle. In channels-last the regrouping is a
    view, so only the weight changes.
    """
    thin = weight.shape[0] <= 4 and weight.shape[-1] == 7 and window == Window()
    return 4 if thin and width % 4 == 0 else 1


def _spread(weight: Tensor, group: int) -> Tensor:
    """[N, K, k, k] -> [group * N, K, k, k + group - 1]: copy i is shifted right by i."""
    return torch.cat([F.pad(weight, (i, group - 1 - i)) for i in range(group)])


def _library_weight(weight: Tensor, x: Tensor, window: Window, group: int) -> Tensor:
    if group > 1:
        weight = _spread(weight, group)
    if not window.transposed:
        weight = weight[:, : x.shape[-1]]
    return nchw(nhwc(weight.to(x.dtype)))


class _Geometry(NamedTuple):
    """In the order that ATen takes it."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]


def _geometry(weight: Tensor, window: Window, group: int) -> _Geometry:
    if window.transposed:
        return _Geometry([2, 2], [1, 1], [1, 1], True, [weight.shape[-1] % 2] * 2)
    stride = [window.stride, window.stride * group]
    return _Geometry(stride, [0, 0], [window.dilation] * 2, False, [0, 0])


def _plain(x: Tensor, weight: Tensor, window: Window) -> Tensor:
    """Without the position map, in rolled order."""
    group = _grouping(weight, x.shape[2], window)
    padded = x if window.transposed else _pad(x, window.padding(weight), window.roll(x.shape[1]))
    kernel = _library_weight(weight, x, window, group)
    if cpu_convolution.suits_winograd(x, kernel, window):
        return cpu_convolution.winograd(padded, kernel)
    out = nhwc(torch.convolution(nchw(padded), kernel, None, *_geometry(weight, window, group), 1))
    return out.view(*x.shape[:3], -1) if group > 1 else out


def _without_copy(x: Tensor, weight: Tensor, window: Window) -> Tensor:
    """Zero padding needs no copy, and only the border's few outputs are then computed again."""
    group, pad, stride = (
        _grouping(weight, x.shape[2], window),
        window.padding(weight),
        window.stride,
    )
    kernel = _library_weight(weight, x, window, group)
    out = nhwc(F.conv2d(nchw(x), kernel, None, (stride, stride * group), pad))
    out = out.view(len(x), out.shape[1], -1, len(weight))
    for dim in (1, 2):
        for start in (0, -1) if stride == 1 else (0,):  # a stride of 2 never reads past the end
            strip = x.narrow(dim, start * _STRIP, _STRIP).contiguous()
            mended = _plain(strip, weight, window).narrow(dim, start * pad, pad)
            out.narrow(dim, start * pad, pad).copy_(mended)
    return out


def convolve(
    x: Tensor, weight: Tensor, position: Tensor | None, window: Window, relu: bool
) -> Tensor:
    roll, (height, width) = window.roll(x.shape[1]), x.shape[1:3]
    ends = window == Window(stride=2) or (window == Window() and weight.shape[-1] == 7)
    large = x.numel() >= _LARGE and min(height, width) >= _STRIP and height % 2 == width % 2 == 0
    out = (_without_copy if ends and large else _plain)(x, weight, window)
    if position is not None:
        dtype = wide(x.dtype)
        bias = _taps(position.to(dtype), weight, window).T @ weight[:, -1].flatten(1).T.to(dtype)
        out += bias.to(out.dtype).view(out.shape[1:])
    return _roll(out.relu_() if relu else out, -roll)


def _position_backward(
    grad: Tensor, weight: Tensor, position: Tensor, window: Window
) -> tuple[Tensor, Tensor]:
    """Gradients of the weight's last input channel and of the map. `grad` is in rolled order."""
    dtype, pad, k = wide(grad.dtype), window.padding(weight), weight.shape[-1]
    h, w = position.shape
    total = grad.sum(0, dtype=dtype).flatten(0, 1)
    grad_weight = (_taps(position.to(dtype), weight, window) @ total).T
    grad_taps = weight[:, -1].flatten(1).T.to(dtype) @ total.T
    padded = F.fold(grad_taps[None], (h + 2 * pad, w + 2 * pad), k, dilation=window.dilation)
    grad_position = _fold(nhwc(padded), pad, window.roll(h)).view(h, w)
    return grad_weight.reshape(-1, k, k), grad_position.to(position.dtype)


def convolve_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    position: Tensor | None,
    window: Window,
    gated: bool,
    input_grad: bool,
    weight_grad: bool = True,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    roll, group = window.roll(x.shape[1]), _grouping(weight, x.shape[2], window)
    pad = 0 if window.transposed else window.padding(weight)
    grad = _roll(grad, roll)
    grouped = grad.view(*grad.shape[:2], -1, group * grad.shape[3])
    # The input's gradient needs only the input's shape.
    padded = _pad(x, pad, roll) if weight_grad else _room_to_pad(x, pad)
    kernel, geometry = _library_weight(weight, x, window, group), _geometry(weight, window, group)
    by_taps = weight_grad and cpu_convolution.suits_tap_products(grad, x, kernel, window)
    grad_x, grad_kernel, _ = torch.ops.aten.convolution_backward(
        nchw(grouped),
        nchw(padded),
        kernel,
        None,
        *geometry,
        1,
        [input_grad, weight_grad and not by_taps, False],
    )
    if by_taps:
        # A transposed convolution is a plain one with its two ends exchanged.
        grad_kernel = cpu_convolution.tap_products(
            grad=padded if window.transposed else grouped,
            x=grouped if window.transposed else padded,
            kernel_size=kernel.shape[2:],
            stride=geometry.stride,
            padding=geometry.padding[0],
            dilation=window.dilation,
        )
    del padded
    if input_grad:
        grad_x = _fold(nhwc(grad_x), pad, roll)
        if gated:
            torch.ops.aten.threshold_backward.grad_input(grad_x, x, 0, grad_input=grad_x)
    if not weight_grad:
        return grad_x if input_grad else None, None, None
    if group > 1:
        k, copies = weight.shape[-1], grad_kernel.to(weight.dtype).chunk(group)
        grad_kernel = torch.stack([part[..., i : i + k] for i, part in enumerate(copies)]).sum(0)
    grad_weight = torch.empty_like(weight, memory_format=torch.channels_last)
    grad_weight[:, : grad_kernel.shape[1]] = grad_kernel
    grad_position = None
    if position is not None:
        grad_weight[:, -1], grad_position = _position_backward(grad, weight, position, window)
    return grad_x if input_grad else None, grad_weight, grad_position


def input_gradient(grad: Tensor, weight: Tensor, conv: nn.Conv2d, size: Sequence[int]) -> Tensor:
    """Of a square, zero-padded `conv` on [B, C] images of `size`. It is itself differentiable."""
    pointwise = conv.kernel_size == conv.stride == (1, 1) and conv.padding == (0, 0)
    if pointwise and cpu_convolution.is_real(grad):
        # On one thread PyTorch's transposed convolution would build its result twice.
        return nchw(nhwc(grad) @ weight.flatten(1))
    reach = conv.dilation[0] * (conv.kernel_size[0] - 1) + 1
    unread = [(side + 2 * int(conv.padding[0]) - reach) % conv.stride[0] for side in size]
    return F.conv_transpose2d(
        grad,
        weight,
        stride=conv.stride,
        padding=int(conv.padding[0]),
        output_padding=unread,
        dilation=conv.dilation,
    )

"""Rolling and reflecting an image in channels-last, and the adjoint of that."""

import torch
from torch import Tensor

_ROWS, _COLUMNS = 1, 2


def _mirrored(x: Tensor, dim: int, start: int, count: int) -> Tensor:
    strip = x.narrow(dim, start, count)
    return strip if count == 1 else strip.flip(dim)


def roll_rows(x: Tensor, rows: int) -> Tensor:
    """`x` rolled down by `rows`, contiguous."""
    if not rows:
        return x.contiguous()
    return torch.cat((x[:, -rows:], x[:, :-rows]), dim=_ROWS)


def empty_padded(x: Tensor, pad: int) -> Tensor:
    """A tensor of the shape that `reflect` would return, with no meaningful values."""
    if not pad:
        return x
    batch, height, width, channels = x.shape
    return x.new_empty(batch, height + 2 * pad, width + 2 * pad, channels)


def reflect(x: Tensor, pad: int, roll: int) -> Tensor:
    """Roll down by `roll` rows and reflect `pad` pixels on each side, in one copy.

    `F.pad` would leave channels-last on CUDA.
    """
    if not pad:
        return x
    _, height, width, _ = x.shape
    out = empty_padded(x, pad)
    middle = out[:, :, pad:-pad]
    middle[:, pad + roll : -pad] = x[:, : height - roll]
    if roll:
        middle[:, pad : pad + roll] = x[:, height - roll :]
    for part, dim, size in ((middle, _ROWS, height), (out, _COLUMNS, width)):
        part.narrow(dim, 0, pad).copy_(_mirrored(part, dim, pad + 1, pad))
        part.narrow(dim, size + pad, pad).copy_(_mirrored(part, dim, size - 1, pad))
    return out


def reflect_backward(grad: Tensor, pad: int, roll: int) -> Tensor:
    """The adjoint of `reflect`. It overwrites `grad`."""
    if not pad:
        return grad
    for dim in (_ROWS, _COLUMNS):
        size = grad.shape[dim] - 2 * pad
        grad.narrow(dim, pad + 1, pad).add_(_mirrored(grad, dim, 0, pad))
        grad.narrow(dim, size - 1, pad).add_(_mirrored(grad, dim, size + pad, pad))
        grad = grad.narrow(dim, pad, size)
    return roll_rows(grad, -roll)

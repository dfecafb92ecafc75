"""FAR's prior attention as one batched matrix product.

Cut the padded activation into a 17x17 grid of cells, each the size of the stride. A patch is then
2x2 cells, and output cell u takes cell v with the weight sum over s of R[u - s, v - s], for the
four shifts s. So the four shifted products merge into one with a 289x289 matrix, at under a third
of the arithmetic, and nothing is unfolded.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops import reference
from uffc_fast.ops.dispatch import uses_reference
from uffc_fast.ops.tensors import compute_dtype


class _Cells(NamedTuple):
    """How one axis is cut."""

    pixels: Tensor  # [cells, length]: the pixel at each place of each cell
    cell: Tensor  # of each pixel
    place: Tensor  # of each pixel in its cell
    length: int  # of a cell


def _between_cells(attention: Tensor, grid: int) -> Tensor:
    square = attention.reshape(-1, grid, grid, grid, grid) / 4
    rows = F.pad(square, (0, 0, 0, 1) * 2) + F.pad(square, (0, 0, 1, 0) * 2)
    both = F.pad(rows, (0, 1, 0, 0) * 2) + F.pad(rows, (1, 0, 0, 0) * 2)
    return both.reshape(-1, (grid + 1) ** 2, (grid + 1) ** 2)


def _cut(size: int, grid: int, device: torch.device) -> _Cells:
    length = size // grid
    pixels = torch.arange(-(length // 2), size + length // 2, device=device).clamp(0, size - 1)
    padded = torch.arange(size, device=device) + length // 2
    cell = padded // length
    return _Cells(pixels.view(grid + 1, length), cell, padded - cell * length, length)


def aggregate(x: Tensor, attention: Tensor) -> Tensor:
    """Mix the overlapping patches of `x` by `attention`.

    Args:
        x: [B, C, H, W], each side an even multiple of the grid's.
        attention: [B, n, n], between the n patches of a square grid.

    Returns:
        A tensor of the shape of `x`, in the compute type.
    """
    # A trace of the reference would hold the size of its patches fixed.
    if uses_reference(compiler_fuses=False) and not torch.jit.is_tracing():
        return reference.aggregate(x, attention)
    batch, channels, height, width = x.shape
    grid, dtype = round(int(attention.shape[1]) ** 0.5), compute_dtype(x)
    rows, columns = _cut(height, grid, x.device), _cut(width, grid, x.device)
    # One gather pads and cuts; another puts the cells back and crops.
    to_cells = rows.pixels[:, None, :, None] * width + columns.pixels[None, :, None, :]
    cell = rows.cell[:, None] * (grid + 1) + columns.cell
    to_image = (cell * rows.length + rows.place[:, None]) * columns.length + columns.place
    pixels = x.to(dtype).permute(0, 2, 3, 1).reshape(batch, -1, channels)
    cells = pixels.index_select(1, to_cells.flatten()).view(batch, (grid + 1) ** 2, -1)
    mixed = torch.bmm(_between_cells(attention, grid).to(dtype), cells).view(batch, -1, channels)
    out = mixed.index_select(1, to_image.flatten())
    return out.view(batch, height, width, channels).permute(0, 3, 1, 2)

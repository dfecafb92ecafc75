"""FAR's prior attention as one batched matrix product.

Cut the padded activation into a 17x17 grid of cells, each the size of the stride. A patch is then
2x2 cells, and output cell u takes cell v with the weight sum over s of R[u - s, v - s], for the
four shifts s. So the four shifted products merge into one with a 289x289 matrix, at under a third
of the arithmetic, and nothing is unfolded.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops import backends, portable, reference
from uffc_fast.ops.calling import compute_dtype


def _between_cells(attention: Tensor, grid: int) -> Tensor:
    square = attention.reshape(-1, grid, grid, grid, grid) / 4
    rows = F.pad(square, (0, 0, 0, 1) * 2) + F.pad(square, (0, 0, 1, 0) * 2)
    both = F.pad(rows, (0, 1, 0, 0) * 2) + F.pad(rows, (1, 0, 0, 0) * 2)
    return both.reshape(-1, (grid + 1) ** 2, (grid + 1) ** 2)


def _cell_order(size: int, grid: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis: the pixel at each place of each cell, and each pixel's cell and place."""
    step = size // grid
    pixels = torch.arange(-(step // 2), size + step // 2, device=device).clamp(0, size - 1)
    padded = torch.arange(size, device=device) + step // 2
    return pixels.view(grid + 1, step), padded // step, padded - padded // step * step


def aggregate(x: Tensor, attention: Tensor) -> Tensor:
    """`x` is [B, C, H, W], each side an even multiple of the grid's; `attention` [B, n, n]."""
    if backends.current() == "reference" and not portable.is_exporting():
        return reference.aggregate(x, attention)
    batch, channels, height, width = x.shape
    grid, dtype = round(attention.shape[1] ** 0.5), compute_dtype(x)
    rows, row_cell, row_place = _cell_order(height, grid, x.device)
    columns, column_cell, column_place = _cell_order(width, grid, x.device)
    # One gather pads and cuts; another puts the cells back and crops.
    to_cells = rows[:, None, :, None] * width + columns[None, :, None, :]
    to_image = (row_cell[:, None] * (grid + 1) + column_cell) * rows.shape[1] + row_place[:, None]
    to_image = to_image * columns.shape[1] + column_place
    pixels = x.to(dtype).permute(0, 2, 3, 1).reshape(batch, -1, channels)
    cells = pixels.index_select(1, to_cells.flatten()).view(batch, (grid + 1) ** 2, -1)
    mixed = torch.bmm(_between_cells(attention, grid).to(dtype), cells).view(batch, -1, channels)
    out = mixed.index_select(1, to_image.flatten())
    return out.view(batch, height, width, channels).permute(0, 3, 1, 2)

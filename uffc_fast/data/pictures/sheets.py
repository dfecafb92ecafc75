"""Contact sheets: rows of pictures under column titles."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from uffc_fast.console import printable
from uffc_fast.files import atomic_write

_GAP = 4
_TITLE = 22


def to_bytes(images: Tensor) -> np.ndarray:
    """[B, 3, H, W] in [0, 1] -> uint8 [B, H, W, 3]."""
    return (
        (images.detach().float().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    )


def with_hole(image: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """A copy of `image`, uint8 [H, W, 3], with the boolean `hole` [H, W] painted pink."""
    return np.where(hole[..., None], np.array([255, 0, 160], np.uint8), image)


def write_label(image: Image.Image, corner: tuple[int, int], label: str, width: int) -> None:
    """Write `label` on `image` from `corner`, cut to about `width` pixels."""
    text, room = printable(label), width // 7  # characters; a path's end says the most
    fitted = text if len(text) <= room else f"...{text[2 - room :]}"
    ImageDraw.Draw(image).text(corner, fitted, "black", font_size=14)


def write_sheet(
    path: Path, titles: Sequence[str], rows: Sequence[Sequence[np.ndarray]], cell: int = 256
) -> None:
    """Write `rows` of uint8 pictures [H, W, 3] under the column `titles`.

    Each picture is fitted into a square of `cell` pixels. The suffix of `path` names the format.
    """
    pitch = cell + _GAP
    sheet = Image.new(
        "RGB", (len(titles) * pitch - _GAP, _TITLE + len(rows) * pitch - _GAP), "white"
    )
    for column, title in enumerate(titles):
        write_label(sheet, (column * pitch + 2, 3), title, cell)
    for row, pictures in enumerate(rows):
        for column, picture in enumerate(pictures):
            tile = ImageOps.contain(Image.fromarray(picture), (cell, cell))
            sheet.paste(tile, (column * pitch, _TITLE + row * pitch))
    with atomic_write(path) as temporary:
        sheet.save(temporary)

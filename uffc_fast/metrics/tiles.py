"""Taking a pair of pictures a tile at a time, so that a score's memory does not grow with them."""

import itertools
from collections.abc import Iterator

from torch import Tensor

TILE = 1024  # pixels a side, apart from any overlap


def as_floats(pixels: Tensor) -> Tensor:
    """Bytes as floats in [0, 1]. Floats are returned as they are."""
    return pixels if pixels.is_floating_point() else pixels / 255


def _spans(length: int, overlap: int) -> list[slice]:
    """Of nearly one length, so that none is too short for a network."""
    count = -(-(length - overlap) // TILE)
    short, longer = divmod(length - overlap, count)
    starts = [i * short + min(i, longer) for i in range(count + 1)]
    return [slice(start, end + overlap) for start, end in itertools.pairwise(starts)]


def tiles(y: Tensor, t: Tensor, overlap: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """The matching tiles of two [B, C, H, W] tensors, as floats in [0, 1].

    Neighbours share `overlap` pixels, so each place of a window one pixel wider is in one tile.
    """
    for rows, columns in itertools.product(*(_spans(side, overlap) for side in y.shape[2:])):
        yield as_floats(y[:, :, rows, columns]), as_floats(t[:, :, rows, columns])

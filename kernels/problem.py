"""A convolution as the product kernels see it, and what an implementation of them provides."""

import functools
import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

TILINGS = ("large", "small")

_SMALL_TILE_RATE = 0.8  # of the large tile's, since it loads more for each product. It is assumed
_SPLIT_COST = 300  # positions whose products take as long as storing and adding a partial sum
_MOST_WAVES = 6  # of a weight gradient's programs, which bounds the partial sums' memory


class Epilogue(NamedTuple):
    """What is done to a convolution's result before it is stored, in this order.

    *Sign bits* say where an image is positive: eight elements a byte, lowest bit first. An image
    that has them has a multiple of 8 channels.
    """

    bias: Tensor | None = None  # [N]
    addend: Tensor | None = None  # an image with any strides, such as another convolution's
    relu: bool = False
    residual: Tensor | None = None  # an image, added after the ReLU
    gate: Tensor | None = None  # a ReLU's output or its sign bits: the result is 0 where that is

    @property
    def is_empty(self) -> bool:
        """Whether it leaves the result as it is."""
        tensors = (self.bias, self.addend, self.residual, self.gate)
        return not self.relu and all(tensor is None for tensor in tensors)


def new_signs(like: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """Room for the sign bits of an image such as `like`, or of one of another `shape`."""
    return like.new_empty(math.prod(shape or like.shape) // 8, dtype=torch.uint8)


class Problem(NamedTuple):
    """A convolution of [batch, height, width, channels]."""

    batch: int
    height: int
    width: int
    roll: int  # rows
    pad: int  # 0 for a 1x1 kernel; for a 3x3 one, its dilation
    zero_padded: bool  # or else reflected
    stride: int = 1
    transposed: bool = False  # 3x3 and twice the size, as one product for each parity of pixel
    tf32: bool = False
    processors: int = 1  # of the card
    tiling: str | None = None  # one of TILINGS; by default the one that should finish first
    half_sums: bool = False  # whether float16 products are summed in float16, a step at a time

    @property
    def taps(self) -> int:
        """How many inputs of each channel an output reads."""
        return 9 if self.pad else 1

    @property
    def keeps_the_size(self) -> bool:
        """Whether it has no stride, and is not transposed."""
        return self.stride == 1 and not self.transposed

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns that a product is taken at."""
        return -(-self.height // self.stride), -(-self.width // self.stride)

    @property
    def positions(self) -> int:
        """Those of the whole batch."""
        return self.batch * math.prod(self.grid)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """Without the channels."""
        return self.batch, *(side * (2 if self.transposed else 1) for side in self.grid)

    def waves(self, programs: int) -> int:
        """How many of them the busiest processor runs."""
        return -(-programs // self.processors)

    def programs(self, outputs: int, tile: tuple[int, int]) -> int:
        """How many tiles of (positions, channels) cover a result of `outputs` channels."""
        down, across = tile
        return -(-self.positions // down) * -(-outputs // across) * (4 if self.transposed else 1)

    def takes_large_tiles(
        self, outputs: int, large: tuple[int, int], small: tuple[int, int]
    ) -> bool:
        """Whether they finish first, given idle processors and the padding of the last tiles."""
        if self.tiling is not None:
            return self.tiling == "large"

        def work(tile: tuple[int, int]) -> int:
            return self.waves(self.programs(outputs, tile)) * math.prod(tile)

        return work(large) <= work(small) / _SMALL_TILE_RATE

    def splits(self, tiles: int) -> int:
        """Into how many runs a sum over the positions is cut, so that `tiles` finish soonest."""
        return _best_splits(self, tiles)


@functools.lru_cache(maxsize=256)
def _best_splits(problem: Problem, tiles: int) -> int:
    def time(splits: int) -> float:
        return problem.waves(tiles * splits) * (problem.positions / splits + _SPLIT_COST)

    most = min(_MOST_WAVES * problem.processors // tiles, problem.positions // 256)
    return min(range(1, max(1, most) + 1), key=time)


class Products(Protocol):
    """A convolution's three products, from K input channels to N output channels."""

    takes_strides: bool  # or else only a `Problem` that keeps the size

    def gather_product(
        self,
        x: Tensor,
        packed: Tensor,
        problem: Problem,
        epilogue: Epilogue,
        *,
        position: Tensor | None = None,
        weight: Tensor | None = None,
        signs: Tensor | None = None,
        adjoint: bool = False,
        runs: Tensor | None = None,
    ) -> Tensor:
        """out[p, n] = sum over taps t and channels k of x[source(p, t), k] * packed[n, t, k].

        Args:
            x: the image; with `adjoint`, an extended gradient (see `indexing`).
            packed: [N, taps, K], from `operands.pack`.
            position: an [H, W] map, as one more channel of `x`.
            weight: [N, taps, K + 1], whose last channel is the map's.
            epilogue: what is done to the sum.
            signs: filled with the result's sign bits.
            adjoint: whether this is the input's gradient.
            runs: filled with the result's moments. Only Triton's take them, from `runs_for`.
        """

    def weight_product(self, grad: Tensor, x: Tensor, problem: Problem) -> Tensor:
        """float32 [splits, N, taps, K]: partial sums of the weights' gradient, for `finish`."""

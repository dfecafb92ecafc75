"""A convolution as the product kernels see it, and what an implementation of them provides."""

from typing import NamedTuple, Protocol

from torch import Tensor

TILINGS = ("large", "small")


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


class Problem(NamedTuple):
    """A same-size convolution over [batch, height, width, channels]."""

    batch: int
    height: int
    width: int
    roll: int  # rows
    pad: int  # 0 for a 1x1 kernel; for a 3x3 one, its dilation
    zero_padded: bool  # or else reflected
    tf32: bool
    processors: int  # of the card
    tiling: str | None = None  # one of TILINGS; by default the large one, if that fills the card

    @property
    def taps(self) -> int:
        """How many inputs of each channel an output reads."""
        return 9 if self.pad else 1

    @property
    def positions(self) -> int:
        """The pixels of the whole batch."""
        return self.batch * self.height * self.width

    def takes_large_tiles(self, count: int) -> bool:
        """Whether to use the large tiles, of which there would be `count`."""
        return count >= self.processors if self.tiling is None else self.tiling == "large"

    def splits(self, tiles: int) -> int:
        """Into how many runs a sum over the positions is cut, so that `tiles` fill the card."""
        return max(1, min(2 * self.processors // tiles, self.positions // 256))


class Products(Protocol):
    """A convolution's three products, from K input channels to N output channels."""

    pads_with_zeros: bool  # whether it takes such a `Problem`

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
        """

    def weight_product(self, grad: Tensor, x: Tensor, problem: Problem) -> Tensor:
        """float32 [splits, N, taps, K]: partial sums of the weights' gradient, for `finish`."""

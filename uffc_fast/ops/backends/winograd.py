"""A 3x3 convolution and both its gradients in a quarter of the multiplications.

Each is 36 plain matrix products between two transforms. On a card cuBLAS takes the products and
Triton the transforms; on a CPU csrc/cpu takes both.
"""

from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

from torch import Tensor

from uffc_fast.kernels.toom_cook import Tiles
from uffc_fast.ops.backends.protocol import ConvolutionGrads, Epilogue, Geometry
from uffc_fast.ops.constants import derived
from uffc_fast.ops.tensors import by_taps, from_taps, joined

# Thirty-six matrices, in whatever form the transforms keep them, or promise them.
Operand = TypeVar("Operand")
Weights = TypeVar("Weights")
Sums = TypeVar("Sums")
WeightSums = TypeVar("WeightSums")
MapTerm = TypeVar("MapTerm")


class Transforms(Protocol[Operand, Weights, Sums, WeightSums, MapTerm]):
    """The products, and the passes round them.

    T counts the tiles of a `run`, K input channels and N output channels. `taps` are weights as
    contiguous [N, 9, K], or K + 1 with a position map.
    """

    # The most tiles in a run, which bounds the scratch memory. With None it has them all.
    forward_run: int | None
    backward_run: int | None
    keeps_weights: bool  # whether constant weights are better kept than transformed again

    def weights(self, weight: Tensor, like: Tensor, adjoint: bool) -> Weights:
        """[N, K], for an input such as `like`, and for a product that is the `adjoint` or not."""

    def inputs(self, x: Tensor, tiles: Tiles, run: range) -> Operand:
        """[T, K], from the image `x`."""

    def gradients(self, grad: Tensor, more: Tensor | None, tiles: Tiles, run: range) -> Operand:
        """[T, N], from the output's gradient, which any `more` continues."""

    def multiply(self, rows: Operand, weights: Weights, adjoint: bool) -> Sums:
        """[T, N] from `inputs`, or for the `adjoint` [T, K] from `gradients`."""

    def correlate(
        self,
        gradients: Operand,
        x: Tensor,
        weight: Tensor,
        tiles: Tiles,
        run: range,
        so_far: WeightSums | None,
    ) -> WeightSums:
        """[N, K]: the products of `gradients` with the same tiles of `x`, plus earlier runs'."""

    def outputs(
        self,
        sums: Sums,
        tiles: Tiles,
        run: range,
        map_term: MapTerm | None,
        epilogue: Epilogue,
        out: Tensor,
        signs: Tensor | None,
    ) -> None:
        """Write the tiles in `run` of `out` and of any `signs`."""

    def input_gradient(
        self,
        sums: Sums,
        tiles: Tiles,
        run: range,
        so_far: Tensor | None,
        epilogue: Epilogue,
        like: Tensor,
    ) -> Tensor:
        """The overlapping tiles of the gradient of the reflect-padded input `like`, added up.

        They are added to earlier runs', which may be overwritten. The last run applies `epilogue`.
        """

    def weight_gradient(self, sums: WeightSums, weight: Tensor) -> Tensor:
        """The gradient of `weight`'s taps, without the values of any position map's channel."""

    def map_term(self, position: Tensor, taps: Tensor, tiles: Tiles) -> MapTerm:
        """What the map `position` adds to every image, in whatever form `outputs` takes it."""

    def map_gradient(
        self, grad: Tensor, position: Tensor, taps: Tensor, tiles: Tiles, out: Tensor
    ) -> Tensor:
        """The gradient of `position`. It also writes the last input channel of the taps', `out`."""


def applies(weight: Tensor, geometry: Geometry) -> bool:
    """Whether a convolution is a 3x3 one at stride 1."""
    return weight.shape[2:] == (3, 3) and geometry.stride == 1 and not geometry.transposed


def tiles_of(x: Tensor, weight: Tensor, geometry: Geometry) -> Tiles:
    """How the convolution of the image `x` is cut."""
    batch, height, width, _ = geometry.output_shape(x, weight)
    roll, taps = geometry.roll(height), weight.shape[-1]
    return Tiles(
        batch, height, width, geometry.dilation, roll, geometry.zero_padded, taps, margin=taps // 2
    )


def runs(tiles: Tiles, longest: int | None) -> Iterator[range]:
    """The tiles in as few runs as can be, of nearly equal lengths."""
    total = len(tiles.every)
    count = -(-total // (longest or total))
    return (range(total * i // count, total * (i + 1) // count) for i in range(count))


class Winograd(Generic[Operand, Weights, Sums, WeightSums, MapTerm]):
    """The convolution primitives, for the calls to which it `applies`."""

    def __init__(self, transforms: Transforms[Operand, Weights, Sums, WeightSums, MapTerm]) -> None:
        self._transforms = transforms

    def _weights(self, weight: Tensor, like: Tensor, adjoint: bool) -> Weights:
        def transform() -> Weights:
            return self._transforms.weights(weight, like, adjoint)

        keeps = self._transforms.keeps_weights
        return derived(weight, (self, adjoint), transform) if keeps else transform()

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        geometry: Geometry,
        epilogue: Epilogue,
        signs: Tensor | None = None,
    ) -> Tensor:
        """`Primitives.convolve`. Any `signs` are filled with the result's sign bits."""
        transforms, tiles = self._transforms, tiles_of(x, weight, geometry)
        weights = self._weights(weight, like=x, adjoint=False)
        term = None if position is None else transforms.map_term(position, by_taps(weight), tiles)
        out = x.new_empty(tiles.batch, tiles.height, tiles.width, len(weight))
        for run in runs(tiles, transforms.forward_run):
            sums = transforms.multiply(transforms.inputs(x, tiles, run), weights, adjoint=False)
            transforms.outputs(sums, tiles, run, term, epilogue, out, signs)
            del sums
        return out

    def convolve_backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        geometry: Geometry,
        epilogue: Epilogue,
        input_grad: bool,
        weight_grad: bool,
        more: Tensor | None,
    ) -> ConvolutionGrads:
        """`Primitives.convolve_backward` with reflect padding, from one transform of `grad`."""
        transforms, tiles = self._transforms, tiles_of(x, weight, geometry)
        weights = self._weights(weight, like=x, adjoint=True) if input_grad else None
        grad_x = products = None
        for run in runs(tiles, transforms.backward_run):
            gradients = transforms.gradients(grad, more, tiles, run)
            if weight_grad:
                products = transforms.correlate(gradients, x, weight, tiles, run, products)
            if weights is not None:
                sums = transforms.multiply(gradients, weights, adjoint=True)
                grad_x = transforms.input_gradient(sums, tiles, run, grad_x, epilogue, like=x)
                del sums
            del gradients
        if products is None:
            return ConvolutionGrads(grad_x)
        grad_taps, grad_position = transforms.weight_gradient(products, weight), None
        if position is not None:
            taps = by_taps(weight)
            grad_position = transforms.map_gradient(
                joined(grad, more), position, taps, tiles, out=grad_taps
            )
        return ConvolutionGrads(grad_x, from_taps(grad_taps), grad_position)

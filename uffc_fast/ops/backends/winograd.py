"""A 3x3 convolution and both its gradients in a quarter of the multiplications.

Each is 36 plain matrix products, which the library takes, between two transforms. In float16 each
operand is scaled by its largest magnitude, its *peak*, which stays on the device.
"""

from typing import Protocol

import torch
from torch import Tensor

from uffc_fast.kernels.toom_cook import MOST_CHANNELS, Peaks, Tiles
from uffc_fast.ops.backends.protocol import ConvolutionGrads, Epilogue, Geometry

# From these sizes the products save more than the transforms' traffic costs.
_LEAST_CHANNELS, _LEAST_POSITIONS = 128, 2048
_RUN = 2048  # tiles that a forward pass transforms at once, which bounds its scratch memory


class Transforms(Protocol):
    """The passes round the products. T counts tiles, K input channels and N output channels."""

    def peak(self, x: Tensor) -> Tensor:
        """The largest magnitude in `x`, as a scalar, if the transforms scale by it."""

    def inputs(self, x: Tensor, peak: Tensor, tiles: Tiles, run: range) -> Tensor:
        """[36, T, K], for the tiles in `run` of the image `x`."""

    def gradients(self, grad: Tensor, peak: Tensor, tiles: Tiles) -> Tensor:
        """[36, T, N], from the output's gradient."""

    def weights(self, weight: Tensor, peak: Tensor, like: Tensor) -> Tensor:
        """[36, N, K] for an input such as `like`, from [N, 9, K] or K + 1."""

    def outputs(
        self,
        sums: Tensor,
        peaks: Peaks,
        tiles: Tiles,
        run: range,
        shared: Tensor | None,
        epilogue: Epilogue,
        out: Tensor,
        signs: Tensor | None,
    ) -> None:
        """Write the tiles in `run` of `out` and of any `signs`, from [36, T, N]."""

    def input_gradient(
        self, sums: Tensor, peaks: Peaks, tiles: Tiles, epilogue: Epilogue
    ) -> Tensor:
        """The gradient of a reflect-padded input, from [36, T, K]."""

    def weight_gradient(self, sums: Tensor, peaks: Peaks, out: Tensor) -> None:
        """Write the first K input channels of the [N, 9, K or K + 1] `out`, from [36, N, K]."""


def applies(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Whether a convolution is a 3x3 one at stride 1, and large enough to gain."""
    if weight.shape[-1] != 3 or geometry.stride != 1 or geometry.transposed:
        return False
    channels = (x.shape[-1], len(weight))
    wide = min(channels) >= _LEAST_CHANNELS and max(channels) <= MOST_CHANNELS
    return wide and x.numel() // x.shape[-1] >= _LEAST_POSITIONS


def _tiles(x: Tensor, geometry: Geometry) -> Tiles:
    batch, height, width, _ = x.shape
    return Tiles(
        batch, height, width, geometry.dilation, geometry.roll(height), geometry.zero_padded
    )


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return torch.bmm(a, b)


def _multiply_widely(a: Tensor, b: Tensor) -> Tensor:
    """In float32, for a sum over all the tiles."""
    if a.is_cuda:
        return torch.bmm(a, b, out_dtype=torch.float32)
    return _multiply(a.float(), b.float())


def convolve(
    transforms: Transforms,
    x: Tensor,
    taps: Tensor,
    geometry: Geometry,
    epilogue: Epilogue,
    shared: Tensor | None = None,
    signs: Tensor | None = None,
) -> Tensor:
    """The convolution of the image `x` by the first K input channels of `taps`.

    Args:
        taps: the weights, as contiguous [N, 9, K] or K + 1.
        shared: [H, W, N], added to every image before the `epilogue`.
        signs: filled with the result's sign bits.
    """
    tiles = _tiles(x, geometry)
    peaks = Peaks(transforms.peak(x), transforms.peak(taps))
    weights = transforms.weights(taps, peaks.second, like=x)
    out = x.new_empty(tiles.batch, tiles.height, tiles.width, len(taps))
    for start in tiles.every[::_RUN]:
        run = tiles.every[start : start + _RUN]
        sums = _multiply(transforms.inputs(x, peaks.first, tiles, run), weights.mT)
        transforms.outputs(sums, peaks, tiles, run, shared, epilogue, out, signs)
    return out


def convolve_backward(
    transforms: Transforms,
    grad: Tensor,
    x: Tensor,
    taps: Tensor,
    geometry: Geometry,
    epilogue: Epilogue,
    input_grad: bool,
    weight_grad: bool,
) -> ConvolutionGrads:
    """The gradients of `convolve`'s `x` and `taps`, with reflect padding, from one transform.

    A position map's channel of the latter is left unwritten.
    """
    tiles = _tiles(x, geometry)
    grad_peak = transforms.peak(grad)
    gradients = transforms.gradients(grad, grad_peak, tiles)
    grad_x = grad_taps = None
    if input_grad:
        peaks = Peaks(grad_peak, transforms.peak(taps))
        sums = _multiply(gradients, transforms.weights(taps, peaks.second, like=x))
        grad_x = transforms.input_gradient(sums, peaks, tiles, epilogue)
        del sums
    if weight_grad:
        peaks = Peaks(grad_peak, transforms.peak(x))
        inputs = transforms.inputs(x, peaks.second, tiles, tiles.every)
        grad_taps = torch.empty_like(taps)
        transforms.weight_gradient(_multiply_widely(gradients.mT, inputs), peaks, out=grad_taps)
    return ConvolutionGrads(grad_x, grad_taps)

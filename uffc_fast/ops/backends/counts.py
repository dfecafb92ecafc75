"""Choosing how to convolve from counts of arithmetic and traffic, where nothing has been timed."""

from torch import Tensor

from uffc_fast.ops.backends import winograd
from uffc_fast.ops.backends.protocol import Geometry
from uffc_fast.ops.constants import is_constant

# By architecture, the half-precision FLOPs that take as long as moving a byte. They are assumed.
_BALANCE = {75: 117, 86: 73, 89: 95, 120: 95}
_BALANCE_OF_OTHERS = 167  # the data centre's cards
_LAUNCH = 800_000  # bytes that take as long as a launch


def favour_winograd(x: Tensor, weight: Tensor, geometry: Geometry, capability: int) -> bool:
    """Whether a convolution in half precision should be faster in Winograd's way."""
    balance = _BALANCE.get(capability, _BALANCE_OF_OTHERS)

    def launch(values: int, products: int = 0) -> float:
        return max(2 * values, 2 * products / balance) + _LAUNCH

    pixels, points = x.shape[:-1].numel(), 36 * len(winograd.tiles_of(x, weight, geometry).every)
    inputs, outputs = x.shape[-1], len(weight)
    pairs = inputs * outputs
    weights = pairs * weight.shape[-1] ** 2
    direct = launch(pixels * (inputs + outputs) + weights, products=pixels * weights)
    transforms = launch((pixels + points) * inputs) + launch((pixels + points) * outputs)
    if not is_constant(weight):
        transforms += launch(weights) + launch(weights + 36 * pairs)
    products = launch(points * (inputs + outputs) + 36 * pairs, products=points * pairs)
    return transforms + products < direct

"""Which of the CPU's ways can take a convolution, and gains by it."""

import torch
from torch import Tensor

from uffc_fast.ops.backends import winograd
from uffc_fast.ops.backends.cpu import passes, thin
from uffc_fast.ops.backends.protocol import Geometry

# From these, Winograd's products repay the transforms of the images, and those of the weights.
_LEAST_CHANNELS = {torch.float32: 64, torch.bfloat16: 128}
_LEAST_TILES = 24
# With no more channels than the first and more pixels than the second, the library is quicker.
_NARROW, _MANY_PIXELS = 32, 8192


def _winograd_pays(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """A quarter of the work in float32 beats all of it in bfloat16, unless the CPU has AMX."""
    if x.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported():
        return False
    wide = min(x.shape[-1], len(weight)) >= _LEAST_CHANNELS[x.dtype]
    return wide and len(winograd.tiles_of(x, weight, geometry).every) >= _LEAST_TILES


def takes_winograd(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Whether `CpuTransforms` should take the convolution of the image `x`."""
    if not (winograd.applies(weight, geometry) and passes.takes(x, len(weight), weight.dtype)):
        return False
    _, height, width, inputs = x.shape
    fits = inputs <= weight.shape[1] and min(height, width) > geometry.reflection(weight)
    return fits and _winograd_pays(x, weight, geometry)


def takes_direct(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Whether `direct` should, if there is no position map."""
    outputs, inputs = weight.shape[1::-1] if geometry.transposed else weight.shape[:2]
    batch, height, width, channels = x.shape
    fits = channels == inputs and batch > 0 and min(height, width) > geometry.reflection(weight)
    is_stem = channels == 4 and geometry.dilation == 1 and not geometry.transposed
    whole = outputs % passes.CHANNELS == 0 and (is_stem or channels % passes.CHANNELS == 0)
    known = passes.multiplies(x.dtype) and weight.dtype in passes.TYPES
    pays = max(inputs, outputs) > _NARROW or batch * height * width <= _MANY_PIXELS
    return fits and whole and known and pays and not geometry.rolled


def is_7x7_at_an_end(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Whether a convolution is a stem or a head that `thin` can take."""
    fewer, more = sorted(weight.shape[:2])
    shaped = weight.shape[-1] == thin.SIDE and geometry == Geometry() and len(x) > 0
    ends = fewer <= thin.MOST_CHANNELS and more > _NARROW and more % passes.CHANNELS == 0
    return shaped and ends and passes.multiplies(x.dtype)

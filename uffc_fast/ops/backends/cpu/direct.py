"""Direct convolutions and their gradients by the passes, from tables of what each tap reads."""

import functools
import itertools
from collections import Counter, defaultdict
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops.backends.cpu import passes
from uffc_fast.ops.backends.protocol import Epilogue, Geometry
from uffc_fast.ops.backends.torch.padding import reflect
from uffc_fast.ops.tensors import by_taps, from_taps


class Axis(NamedTuple):
    """The rows or the columns of a convolution that is not transposed."""

    inputs: int
    outputs: int
    taps: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    reflected: bool = False

    def source(self, output: int, tap: int) -> int:
        """The input that `output` reads through `tap`; -1 for a zero."""
        i = output * self.stride + tap * self.dilation - self.padding
        if self.reflected:
            return min(abs(i), 2 * self.inputs - 2 - i)
        return i if 0 <= i < self.inputs else -1


class Band(NamedTuple):
    """`Band` of csrc/cpu/crossing.h."""

    taps: list[int]
    targets: list[int]
    sources: list[int]


def forward_bands(axis: Axis) -> list[Band]:
    """Every output has every tap, so there is one."""
    outputs, taps = range(axis.outputs), range(axis.taps)
    return [Band([*taps], [*outputs], [axis.source(o, tap) for o in outputs for tap in taps])]


def _adjoint_bands(axis: Axis) -> list[Band]:
    """Inputs gather from the outputs that read them. A reflected one meets some taps twice."""
    readers: list[dict[int, list[int]]] = [defaultdict(list) for _ in range(axis.inputs)]
    for output, tap in itertools.product(range(axis.outputs), range(axis.taps)):
        if (i := axis.source(output, tap)) >= 0:
            readers[i][tap].append(output)
    kinds = [tuple(sorted(tap for tap in found for _ in found[tap])) for found in readers]
    frequency = Counter(kinds)
    bands: list[Band] = []
    band_of = {}
    for kind in sorted(frequency, key=lambda kind: (-frequency[kind], -len(kind))):
        # An edge that only lacks some taps joins its like, and reads zeros for them.
        alike = (band for band in bands if kind and Counter(kind) <= Counter(band.taps))
        if (band := next(alike, None)) is None:
            bands.append(band := Band([*kind], [], []))
        band_of[kind] = band
    for i, (kind, found) in enumerate(zip(kinds, readers, strict=True)):
        band = band_of[kind]
        band.targets.append(i)
        band.sources.extend(found[tap].pop() if found[tap] else -1 for tap in band.taps)
    return bands


@functools.lru_cache(maxsize=256)
def _crossings(
    module: ModuleType, batch: int, rows: Axis, columns: Axis, adjoint: bool
) -> list[object]:
    bands = _adjoint_bands if adjoint else forward_bands
    downs = [b._replace(taps=[tap * columns.taps for tap in b.taps]) for b in bands(rows)]
    sizes = [(rows.inputs, columns.inputs), (rows.outputs, columns.outputs)]
    source, target = reversed(sizes) if adjoint else sizes
    return [
        module.Crossing(module.Band(*down), module.Band(*across), batch, source, target)
        for down, across in itertools.product(downs, bands(columns))
    ]


def axes_of(x: Tensor, weight: Tensor, geometry: Geometry) -> list[Axis]:
    """A transposed convolution has those of the one whose adjoint it is."""
    side, pad = weight.shape[-1], geometry.padding(weight)
    sizes = zip(x.shape[1:3], geometry.output_shape(x, weight)[1:3], strict=True)
    if geometry.transposed:
        return [Axis(large, small, side, stride=2, padding=1) for small, large in sizes]
    reach = (side, geometry.stride, geometry.dilation, pad, not geometry.zero_padded)
    return [Axis(inputs, outputs, *reach) for inputs, outputs in sizes]


def gather(
    x: Tensor,
    weight: Tensor,
    axes: list[Axis],
    adjoint: bool,
    out: Tensor,
    epilogue: Epilogue,
    signs: Tensor | None = None,
    depth: int | None = None,
) -> None:
    """Write the convolution along `axes` of `x`, or its `adjoint`, to `out` and any `signs`.

    A tap reads one pixel, or with a `depth` that many values.
    """
    module, addresses = passes.module(), passes.Addresses()
    module.convolve(
        _crossings(module, len(x), *axes, adjoint),
        addresses.image(x),
        depth or x.shape[-1],
        addresses.weights(weight, adjoint),
        out.shape[-1],
        addresses.destination(out, epilogue, signs),
        torch.get_num_threads(),
    )


def correlate(grad: Tensor, x: Tensor, axes: list[Axis]) -> Tensor:
    """float32 [N, taps, K]: the weights' gradient in the convolution along `axes` of `x`."""
    module, addresses, (rows, columns) = passes.module(), passes.Addresses(), axes
    (crossing,) = _crossings(module, len(x), rows, columns, False)
    outputs, inputs = grad.shape[-1], x.shape[-1]
    taps = x.new_empty(outputs, rows.taps * columns.taps, inputs, dtype=torch.float32)
    module.correlate(
        crossing,
        addresses.image(x),
        inputs,
        addresses.image(grad),
        outputs,
        addresses.image(taps),
        torch.get_num_threads(),
    )
    return taps


def convolve(
    x: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue, signs: Tensor | None = None
) -> Tensor:
    """`Primitives.convolve` with no position map. Any `signs` are filled with its sign bits."""
    out, axes = x.new_empty(geometry.output_shape(x, weight)), axes_of(x, weight, geometry)
    depth = x.shape[-1]
    if depth % passes.CHANNELS:  # the stem's are so few that a row of taps is taken as one tap
        side, pad = weight.shape[-1], geometry.padding(weight)
        x = F.pad(x, (0, 0, pad, pad, pad, pad)) if geometry.zero_padded else reflect(x, pad, 0)
        rows, columns = (
            Axis(axis.inputs + 2 * pad, axis.outputs, side, axis.stride) for axis in axes
        )
        axes, depth = [rows, columns._replace(taps=1)], side * depth
        by_rows = F.pad(by_taps(weight).view(-1, side, 1, depth), (0, -depth % passes.CHANNELS))
        weight = by_rows.permute(0, 3, 1, 2)
    gather(x, weight, axes, geometry.transposed, out, epilogue, signs, depth)
    return out


def input_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue
) -> Tensor:
    """`epilogue` of the gradient of `x`, of which only the shape is read."""
    out, axes = grad.new_empty(x.shape), axes_of(x, weight, geometry)
    gather(grad, weight, axes, not geometry.transposed, out, epilogue)
    return out


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """In the type of `weight`, channels-last."""
    # A transposed convolution is a plain one with its two ends exchanged.
    ends = (x, grad) if geometry.transposed else (grad, x)
    return from_taps(correlate(*ends, axes_of(x, weight, geometry))).to(weight.dtype)

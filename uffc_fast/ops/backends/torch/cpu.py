"""Where the CPU does better than the plain library calls."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops.backends.protocol import PLAIN, ConvolutionGrads, Epilogue, Geometry
from uffc_fast.ops.backends.torch import cpu_convolution
from uffc_fast.ops.backends.torch.convolution import AtenGeometry
from uffc_fast.ops.backends.torch.primitives import TorchPrimitives
from uffc_fast.ops.tensors import nchw, nhwc

Method = TypeVar("Method", bound=Callable[..., object])

_CACHED_ELEMENTS = 1 << 19


def _rows(argument: object, rows: slice) -> object:
    """Some images of an argument that has a batch axis; any other as it is."""
    return argument[rows] if isinstance(argument, Tensor) and argument.dim() else argument


def _a_few_images_at_a_time(method: Method) -> Method:
    """So that the float32 temporaries stay in the cache, and off fresh pages."""

    @functools.wraps(method)
    def run(self: TorchPrimitives, x: Tensor, *args: object, **kwargs: object) -> object:
        count = max(1, _CACHED_ELEMENTS // x[0].numel())
        if count >= len(x):
            return method(self, x, *args, **kwargs)
        results: list = []
        for start in range(0, len(x), count):
            rows = slice(start, start + count)
            positional = [_rows(argument, rows) for argument in (x, *args)]
            named = {name: _rows(argument, rows) for name, argument in kwargs.items()}
            results.append(method(self, *positional, **named))
        if isinstance(results[0], Tensor):
            return torch.cat(results)
        return tuple(
            None if parts[0] is None else torch.cat(parts) for parts in zip(*results, strict=True)
        )

    return cast(Method, run)


class CpuPrimitives(TorchPrimitives):
    """`TorchPrimitives`, with the FFTs blocked for the cache and faster wide convolutions."""

    spectrum = _a_few_images_at_a_time(TorchPrimitives.spectrum)
    image = _a_few_images_at_a_time(TorchPrimitives.image)
    spectrum_and_range = _a_few_images_at_a_time(TorchPrimitives.spectrum_and_range)
    skip_clip = _a_few_images_at_a_time(TorchPrimitives.skip_clip)
    skip_clip_backward = _a_few_images_at_a_time(TorchPrimitives.skip_clip_backward)
    spectrum_and_skip_backward = _a_few_images_at_a_time(TorchPrimitives.spectrum_and_skip_backward)

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        geometry: Geometry,
        epilogue: Epilogue = PLAIN,
    ) -> Tensor:
        """Where the library also does the padding, oneDNN adds the bias for nothing."""
        if not geometry.zero_padded or position is not None or epilogue.bias is None:
            return super().convolve(x, weight, position, geometry, epilogue)
        out = F.conv2d(
            nchw(x),
            weight.to(x.dtype),
            epilogue.bias.to(x.dtype),
            stride=geometry.stride,
            padding=geometry.padding(weight),
            dilation=geometry.dilation,
        )
        return self.finish(nhwc(out), epilogue._replace(bias=None))

    def product(self, padded: Tensor, kernel: Tensor, aten: AtenGeometry) -> Tensor:
        if cpu_convolution.suits_winograd(padded, kernel, aten):
            return cpu_convolution.winograd(padded, kernel)
        return super().product(padded, kernel, aten)

    def product_backward(
        self,
        grad: Tensor,
        padded: Tensor,
        kernel: Tensor,
        aten: AtenGeometry,
        input_grad: bool,
        weight_grad: bool,
    ) -> ConvolutionGrads:
        if not (weight_grad and cpu_convolution.suits_tap_products(grad, padded, kernel, aten)):
            return super().product_backward(grad, padded, kernel, aten, input_grad, weight_grad)
        grads = super().product_backward(grad, padded, kernel, aten, input_grad, weight_grad=False)
        if aten.transposed:  # it is a plain convolution with its two ends exchanged
            grad, padded = padded, grad
        return grads._replace(weight=cpu_convolution.tap_products(grad, padded, kernel, aten))

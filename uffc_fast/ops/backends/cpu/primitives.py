"""Where the CPU does better than the plain library calls."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor

from uffc_fast.kernels.problem import new_signs
from uffc_fast.ops.backends import winograd
from uffc_fast.ops.backends.cpu import (
    batchnorm,
    choice,
    direct,
    fourier,
    passes,
    tap_products,
    thin,
)
from uffc_fast.ops.backends.cpu.transforms import CpuTransforms
from uffc_fast.ops.backends.protocol import PLAIN, ConvolutionGrads, Epilogue, Geometry, NormParams
from uffc_fast.ops.backends.torch.convolution import AtenGeometry
from uffc_fast.ops.backends.torch.epilogue import apply_, pack_signs
from uffc_fast.ops.backends.torch.primitives import TorchPrimitives
from uffc_fast.ops.tensors import joined

Method = TypeVar("Method", bound=Callable[..., object])

_CACHED_ELEMENTS = 1 << 19
_WINOGRAD = winograd.Winograd(CpuTransforms())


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
    """`TorchPrimitives`, with the passes where they are built and gain."""

    _spectrum = _a_few_images_at_a_time(TorchPrimitives.spectrum)
    _image = _a_few_images_at_a_time(TorchPrimitives.image)
    spectrum_and_range = _a_few_images_at_a_time(TorchPrimitives.spectrum_and_range)
    skip_clip = _a_few_images_at_a_time(TorchPrimitives.skip_clip)
    skip_clip_backward = _a_few_images_at_a_time(TorchPrimitives.skip_clip_backward)
    spectrum_and_skip_backward = _a_few_images_at_a_time(TorchPrimitives.spectrum_and_skip_backward)

    def spectrum(
        self, x: Tensor, dtype: torch.dtype, scale: float, adjoint: bool = False
    ) -> Tensor:
        way = fourier.spectrum if fourier.takes(x, x.shape, dtype) else self._spectrum
        return way(x, dtype, scale, adjoint)

    def image(
        self,
        spectrum: Tensor,
        width: int,
        dtype: torch.dtype,
        scale: float,
        adjoint: bool = False,
        addend: Tensor | None = None,
    ) -> Tensor:
        batch, height, columns, parts = spectrum.shape
        shape = (batch, height, width, parts // 2)
        if columns == width // 2 + 1 and fourier.takes(spectrum, shape, dtype):
            return fourier.image(spectrum, shape, dtype, scale, adjoint, addend)
        return self._image(spectrum, width, dtype, scale, adjoint, addend)

    @staticmethod
    def finish(x: Tensor, epilogue: Epilogue) -> Tensor:
        if epilogue.is_empty or not passes.takes(x):
            return apply_(x, epilogue)
        return passes.finish(x, epilogue, out=x)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None
    ) -> Tensor:
        """Tokens are the pixels of one row, and the layer a 1x1 convolution."""
        if not passes.multiplies(x.dtype):
            return super().linear(x, weight, bias, residual)
        epilogue = Epilogue(bias, None if residual is None else residual[None, None])
        out = self.convolve(x[None, None], weight[:, :, None, None], None, Geometry(), epilogue)
        return out[0, 0]

    def batch_norm_relu(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        residual: Tensor | None,
        leak: float = 0.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not passes.takes(x):
            return super().batch_norm_relu(x, weight, bias, eps, residual, leak)
        mean, var = batchnorm.moments(x)
        return (
            self.norm_relu(x, NormParams(weight, bias, mean, var, eps, leak), residual),
            mean,
            var,
        )

    def norm_relu(self, x: Tensor, norm: NormParams, residual: Tensor | None) -> Tensor:
        way = batchnorm.norm_relu if passes.takes(x) else super().norm_relu
        return way(x, norm, residual)

    def norm_relu_backward(
        self, grad: Tensor, x: Tensor, norm: NormParams, batch_statistics: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        way = batchnorm.norm_relu_backward if passes.takes(x) else super().norm_relu_backward
        return way(grad, x, norm, batch_statistics)

    def gate(
        self,
        grad: Tensor,
        signs: Tensor,
        factor: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        if not passes.takes(grad):
            return super().gate(grad, signs, factor, addend)
        out = grad.new_empty(grad.shape)
        scaled = grad if factor is None else torch.mul(grad, factor, out=out)
        return passes.finish(scaled, Epilogue(addend=addend, gate=signs), out)

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        geometry: Geometry,
        epilogue: Epilogue = PLAIN,
    ) -> Tensor:
        if choice.takes_winograd(x, weight, geometry):
            return _WINOGRAD.convolve(x, weight, position, geometry, epilogue)
        if position is None and choice.takes_direct(x, weight, geometry):
            return direct.convolve(x, weight, geometry, epilogue)
        return super().convolve(x, weight, position, geometry, epilogue)

    def convolve_with_signs(
        self, x: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue
    ) -> tuple[Tensor, Tensor]:
        signs = new_signs(x, geometry.output_shape(x, weight))
        if choice.takes_winograd(x, weight, geometry):
            return _WINOGRAD.convolve(x, weight, None, geometry, epilogue, signs), signs
        if choice.takes_direct(x, weight, geometry):
            return direct.convolve(x, weight, geometry, epilogue, signs), signs
        out = self.convolve(x, weight, None, geometry)
        if not passes.takes(out):
            return out, pack_signs(apply_(out, epilogue))
        return passes.finish(out, epilogue, out, signs), signs

    def convolve_backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        geometry: Geometry,
        epilogue: Epilogue = PLAIN,
        input_grad: bool = True,
        weight_grad: bool = True,
        more: Tensor | None = None,
    ) -> ConvolutionGrads:
        arguments = (x, weight, position, geometry, epilogue, input_grad, weight_grad)
        if (
            not geometry.zero_padded
            and passes.takes(grad)
            and choice.takes_winograd(x, weight, geometry)
        ):
            return _WINOGRAD.convolve_backward(grad, *arguments, more)
        grad = joined(grad, more)
        if position is None and passes.takes(x) and choice.takes_direct(x, weight, geometry):
            return ConvolutionGrads(
                direct.input_gradient(grad, x, weight, geometry, epilogue) if input_grad else None,
                direct.weight_gradient(grad, x, weight, geometry) if weight_grad else None,
            )
        if position is None and choice.is_7x7_at_an_end(x, weight, geometry):
            if len(weight) <= thin.MOST_CHANNELS:
                return thin.head_backward(grad, x, weight, epilogue, input_grad, weight_grad)
            if not weight_grad:
                return ConvolutionGrads(thin.stem_input_gradient(grad, x, weight, epilogue))
        return super().convolve_backward(grad, *arguments)

    def product_backward(
        self,
        grad: Tensor,
        padded: Tensor,
        kernel: Tensor,
        aten: AtenGeometry,
        input_grad: bool,
        weight_grad: bool,
    ) -> ConvolutionGrads:
        if not (weight_grad and tap_products.suits_tap_products(grad, padded, kernel, aten)):
            return super().product_backward(grad, padded, kernel, aten, input_grad, weight_grad)
        grads = super().product_backward(grad, padded, kernel, aten, input_grad, weight_grad=False)
        if aten.transposed:  # it is a plain convolution with its two ends exchanged
            grad, padded = padded, grad
        return grads._replace(weight=tap_products.tap_products(grad, padded, kernel, aten))

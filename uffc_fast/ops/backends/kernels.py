"""The primitives on the Triton kernels, with the convolutions' products from Triton or CUDA."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar, cast

import torch
from torch import Tensor

from uffc_fast.kernels import batchnorm, fourier, operands, reflection
from uffc_fast.kernels.epilogue import apply, new_signs
from uffc_fast.kernels.extension import ExtensionProducts
from uffc_fast.kernels.problem import TILINGS, Problem, Products
from uffc_fast.kernels.products import TritonProducts
from uffc_fast.ops.backends.call import Call
from uffc_fast.ops.backends.protocol import (
    CLIP_MARGIN,
    PLAIN,
    ConvolutionGrads,
    Epilogue,
    Geometry,
    NormParams,
)
from uffc_fast.ops.backends.torch.convolution import LibraryConvolutions
from uffc_fast.ops.tensors import allows_tf32, nchw, nhwc

Function = TypeVar("Function", bound=Callable[..., object])

LIBRARY = "library"  # in place of a tiling: cuDNN multiplies, and only the passes are ours
_EMULATED_PROCESSORS = 8  # few, so that the tests' small images reach the large tiles


def _on_its_device(function: Function) -> Function:
    """Triton launches on the current device, whichever the tensors are on."""

    @functools.wraps(function)
    def guarded(*args: object, **kwargs: object) -> object:
        x = next(argument for argument in args if isinstance(argument, Tensor))
        with torch.cuda.device(x.get_device()):  # -1, the CPU, changes nothing
            return function(*args, **kwargs)

    return cast(Function, guarded)


def _by_taps(weight: Tensor) -> Tensor:
    """[N, K, k, k] as contiguous [N, k * k, K]."""
    return nhwc(weight).flatten(1, 2)


def _processors(x: Tensor) -> int:
    if not x.is_cuda:
        return _EMULATED_PROCESSORS
    return torch.cuda.get_device_properties(x.device).multi_processor_count


class _RoundTheLibrary(LibraryConvolutions):
    """cuDNN's products, with our kernels for the padding and the epilogue."""

    reflect = staticmethod(reflection.reflect)
    reflect_backward = staticmethod(reflection.reflect_backward)

    @staticmethod
    def finish(x: Tensor, epilogue: Epilogue) -> Tensor:
        return x if epilogue.is_empty else apply(x, epilogue, out=x)

    def convolve_with_signs(
        self, x: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue
    ) -> tuple[Tensor, Tensor]:
        out = self.convolve(x, weight, None, geometry)
        signs = new_signs(out)
        return apply(out, epilogue, out=out, signs=signs), signs


_CUDNN = _RoundTheLibrary()


class KernelPrimitives:
    """`Primitives` on our kernels.

    Args:
        extension: the module built from csrc/, to serve the products; with None, Triton does.
        capability: the card's architecture, such as 86.
        tiling: one of `TILINGS` or `LIBRARY`, for every product; with None, its size decides.
    """

    spectrum = staticmethod(_on_its_device(fourier.spectrum))
    image = staticmethod(_on_its_device(fourier.image))
    spectrum_and_range = staticmethod(_on_its_device(fourier.spectrum_and_range))
    skip_clip_backward = staticmethod(_on_its_device(fourier.skip_clip_backward))
    spectrum_and_skip_backward = staticmethod(_on_its_device(fourier.spectrum_and_skip_backward))
    norm_relu = staticmethod(_on_its_device(batchnorm.forward))
    norm_relu_backward = staticmethod(_on_its_device(batchnorm.backward))

    def __init__(
        self, extension: ModuleType | None, capability: int, tiling: str | None = None
    ) -> None:
        self._tiling = tiling
        self._products: Products = ExtensionProducts(extension) if extension else TritonProducts()
        self._product_types = {torch.bfloat16, torch.float16, torch.float32}
        if capability < 80:  # its tensor cores take only float16, and Triton does not use them
            self._product_types = {torch.float16} if extension else set()
        if tiling == LIBRARY:
            self._product_types = set()

    def has_kernel(self, call: Call) -> bool:
        """Whether this variant is one to try for `call`. Only products differ between tilings."""
        if call.convolution is None:
            return self._tiling is None
        if self._tiling == LIBRARY:
            return True
        return self._tiling is not None and self._problem(*call.convolution) is not None

    def _problem(self, x: Tensor, weight: Tensor, geometry: Geometry) -> Problem | None:
        """None for what stays with cuDNN, such as the stem, the head and the resampling."""
        same_size = geometry.stride == 1 and not geometry.transposed
        if not same_size or weight.shape[-1] > 3 or x.dtype not in self._product_types:
            return None
        zero_padded = geometry.zero_padded and weight.shape[-1] > 1
        if zero_padded and not self._products.pads_with_zeros:
            return None
        batch, height, width, _ = x.shape
        return Problem(
            batch=batch,
            height=height,
            width=width,
            roll=geometry.roll(height),
            pad=geometry.padding(weight),
            zero_padded=zero_padded,
            tf32=x.dtype == torch.float32 and allows_tf32(x),
            processors=_processors(x),
            tiling=self._tiling,
        )

    @_on_its_device
    def skip_clip(
        self,
        y: Tensor,
        x: Tensor,
        ranges: Tensor | None,
        logit: Tensor,
        scale: float,
        keep_delta: bool,
    ) -> tuple[Tensor, Tensor | None]:
        return fourier.skip_clip(y, x, ranges, logit, scale, keep_delta, margin=CLIP_MARGIN)

    @_on_its_device
    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        geometry: Geometry,
        epilogue: Epilogue = PLAIN,
    ) -> Tensor:
        if (problem := self._problem(x, weight, geometry)) is None:
            return _CUDNN.convolve(x, weight, position, geometry, epilogue)
        weight = _by_taps(weight)
        packed = operands.pack(weight, like=x, adjoint=False)
        if position is None:
            return self._products.gather_product(x, packed, problem, epilogue)
        return self._products.gather_product(
            x, packed, problem, epilogue, position=position.contiguous(), weight=weight
        )

    @_on_its_device
    def convolve_with_signs(
        self, x: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue
    ) -> tuple[Tensor, Tensor]:
        if (problem := self._problem(x, weight, geometry)) is None:
            return _CUDNN.convolve_with_signs(x, weight, geometry, epilogue)
        packed = operands.pack(_by_taps(weight), like=x, adjoint=False)
        signs = x.new_empty(problem.positions * len(weight) // 8, dtype=torch.uint8)
        return self._products.gather_product(x, packed, problem, epilogue, signs=signs), signs

    @_on_its_device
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
    ) -> ConvolutionGrads:
        problem = self._problem(x, weight, geometry)
        if problem is None or problem.zero_padded:
            return _CUDNN.convolve_backward(
                grad, x, weight, position, geometry, epilogue, input_grad, weight_grad
            )
        kernel_size = weight.shape[2:]
        weight = _by_taps(weight)
        position = None if position is None else position.contiguous()
        extended, map_sums = operands.extend(grad, weight, position, problem)
        grad_x = None
        if input_grad:
            packed = operands.pack(weight, like=x, adjoint=True)
            grad_x = self._products.gather_product(
                extended, packed, problem, epilogue, adjoint=True
            )
        del extended
        if not weight_grad:
            return ConvolutionGrads(grad_x)
        partials = self._products.weight_product(grad, x, problem)
        grad_weight, grad_position = operands.finish(partials, map_sums, weight, position, problem)
        return ConvolutionGrads(grad_x, nchw(grad_weight.unflatten(1, kernel_size)), grad_position)

    @_on_its_device
    def batch_norm_relu(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        mean, var = batchnorm.moments(x)
        norm = NormParams(weight=weight, bias=bias, mean=mean, var=var, eps=eps)
        return batchnorm.forward(x, norm, residual), mean, var

    @_on_its_device
    def gate(self, grad: Tensor, signs: Tensor) -> Tensor:
        return apply(grad, Epilogue(gate=signs), out=torch.empty_like(grad))


def variants(extension: ModuleType | None, capability: int) -> dict[str, KernelPrimitives]:
    """`auto`'s candidates by name: the Triton kernels, and each kind and tiling of product."""
    found = {"triton": KernelPrimitives(None, capability)}
    found[f"triton-{LIBRARY}"] = KernelPrimitives(None, capability, LIBRARY)
    for tiling in TILINGS:
        found[f"triton-{tiling}"] = KernelPrimitives(None, capability, tiling)
        if extension is not None:
            found[f"cuda-{tiling}"] = KernelPrimitives(extension, capability, tiling)
    return found

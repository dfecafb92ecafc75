"""The primitives on the Triton kernels, with the convolutions' products from Triton or CUDA."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar, cast

import torch
from torch import Tensor

from uffc_fast.kernels import batchnorm, fourier, operands, reflection
from uffc_fast.kernels.epilogue import apply, apply_, new_signs
from uffc_fast.kernels.extension import ExtensionProducts
from uffc_fast.kernels.problem import TILINGS, Problem, Products
from uffc_fast.kernels.products import TritonProducts
from uffc_fast.kernels.winograd import TritonTransforms
from uffc_fast.ops.backends import winograd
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
WINOGRAD = "winograd"  # likewise: cuBLAS multiplies, between our transforms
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
    finish = staticmethod(apply_)

    def convolve_with_signs(
        self, x: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue
    ) -> tuple[Tensor, Tensor]:
        out = self.convolve(x, weight, None, geometry)
        signs = new_signs(out)
        return apply(out, epilogue, out=out, signs=signs), signs


_CUDNN = _RoundTheLibrary()
_TRANSFORMS = TritonTransforms()


class KernelPrimitives:
    """`Primitives` on our kernels.

    Args:
        extension: the module built from csrc/, to serve the products; with None, Triton does.
        capability: the card's architecture, such as 86.
        tiling: one of `TILINGS`, `LIBRARY` or `WINOGRAD`, for every product that can take it. With
            None its size decides, and Triton's back end takes Winograd's way wherever that applies.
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
        self._may_use_winograd = (
            extension is None and tiling in (None, WINOGRAD) and capability >= 80
        )

    def has_kernel(self, call: Call) -> bool:
        """Whether this variant is one to try for `call`. Only products differ between tilings."""
        if call.convolution is None:
            return self._tiling is None
        if self._tiling == LIBRARY:
            _, weight, geometry = call.convolution
            return geometry.reflection(weight) > 0 or not call.arguments["epilogue"].is_empty
        if self._tiling == WINOGRAD:
            return self._takes_winograd(*call.convolution)
        return self._tiling is not None and self._problem(*call.convolution) is not None

    def _takes_winograd(self, x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
        """Its error is about that of bfloat16's own rounding, which is too much for float16."""
        allowed = self._may_use_winograd and x.dtype == torch.bfloat16
        return allowed and winograd.applies(x, weight, geometry)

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
        taps = _by_taps(weight)
        position = None if position is None else position.contiguous()
        if self._takes_winograd(x, weight, geometry):
            shared = None if position is None else operands.map_term(position, taps, problem)
            return winograd.convolve(_TRANSFORMS, x, taps, geometry, epilogue, shared=shared)
        packed = operands.pack(taps, like=x, adjoint=False)
        if position is None:
            return self._products.gather_product(x, packed, problem, epilogue)
        return self._products.gather_product(
            x, packed, problem, epilogue, position=position, weight=taps
        )

    @_on_its_device
    def convolve_with_signs(
        self, x: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue
    ) -> tuple[Tensor, Tensor]:
        if (problem := self._problem(x, weight, geometry)) is None:
            return _CUDNN.convolve_with_signs(x, weight, geometry, epilogue)
        taps = _by_taps(weight)
        signs = x.new_empty(problem.positions * len(weight) // 8, dtype=torch.uint8)
        if self._takes_winograd(x, weight, geometry):
            out = winograd.convolve(_TRANSFORMS, x, taps, geometry, epilogue, signs=signs)
        else:
            packed = operands.pack(taps, like=x, adjoint=False)
            out = self._products.gather_product(x, packed, problem, epilogue, signs=signs)
        return out, signs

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
        taps = _by_taps(weight)
        position = None if position is None else position.contiguous()
        grad_x = grad_taps = grad_position = None
        if self._takes_winograd(x, weight, geometry):
            grad_x, grad_taps, _ = winograd.convolve_backward(
                _TRANSFORMS, grad, x, taps, geometry, epilogue, input_grad, weight_grad
            )
            if position is not None and grad_taps is not None:
                map_sums = operands.map_sums(grad, taps, position, problem)
                grad_position = operands.finish(None, map_sums, position, problem, grad_taps)
        else:
            extended, map_sums = operands.extend(grad, taps, position, problem)
            if input_grad:
                packed = operands.pack(taps, like=x, adjoint=True)
                grad_x = self._products.gather_product(
                    extended, packed, problem, epilogue, adjoint=True
                )
            del extended
            if weight_grad:
                partials = self._products.weight_product(grad, x, problem)
                grad_taps = torch.empty_like(taps)
                grad_position = operands.finish(partials, map_sums, position, problem, grad_taps)
        if grad_taps is None:
            return ConvolutionGrads(grad_x)
        grad_weight = nchw(grad_taps.unflatten(1, weight.shape[2:]))
        return ConvolutionGrads(grad_x, grad_weight, grad_position)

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
    for way in (LIBRARY, WINOGRAD):
        found[f"triton-{way}"] = KernelPrimitives(None, capability, way)
    for tiling in TILINGS:
        found[f"triton-{tiling}"] = KernelPrimitives(None, capability, tiling)
        if extension is not None:
            found[f"cuda-{tiling}"] = KernelPrimitives(extension, capability, tiling)
    return found

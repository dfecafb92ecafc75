"""The primitives on the Triton kernels, with the convolutions' products from Triton or CUDA."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Concatenate, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from uffc_fast.kernels import batchnorm, distance, fourier, linear, operands, reflection, stem
from uffc_fast.kernels.epilogue import apply, apply_
from uffc_fast.kernels.extension import ExtensionProducts
from uffc_fast.kernels.problem import TILINGS, Problem, Products, new_signs
from uffc_fast.kernels.products import TritonProducts
from uffc_fast.kernels.winograd import MOST_CHANNELS
from uffc_fast.ops.backends import counts
from uffc_fast.ops.backends.call import Call
from uffc_fast.ops.backends.card_winograd import CardWinograd
from uffc_fast.ops.backends.protocol import (
    CLIP_MARGIN,
    PLAIN,
    ConvolutionGrads,
    Epilogue,
    Geometry,
    NormParams,
)
from uffc_fast.ops.backends.torch import TORCH
from uffc_fast.ops.backends.torch.convolution import LibraryConvolutions, pair_in_turn
from uffc_fast.ops.constants import derived, is_constant
from uffc_fast.ops.tensors import allows_tf32, by_taps, from_taps, joined

Function = TypeVar("Function", bound=Callable[..., object])
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

LIBRARY = "library"  # in place of a tiling: cuDNN or cuFFT runs, and only the passes are ours
WINOGRAD = "winograd"  # likewise: cuBLAS multiplies, between our transforms
HALF_SUMS = "half-sums"  # likewise: Triton's products of float16 are summed in float16
_FOURIER = (
    "spectrum",
    "image",
    "spectrum_and_range",
    "skip_clip",
    "skip_clip_backward",
    "spectrum_and_skip_backward",
)
_STEM_TILING = TILINGS[0]  # the variant that has the stem's one kernel
_FAST_HALF_SUMS = (86, 89, 120)  # the GeForce architectures, on which that doubles the rate
_LEAST_CHANNELS, _LEAST_POSITIONS = 128, 1024  # below which Winograd's way is not even tried
_EMULATED_PROCESSORS = 8  # few, so that the tests' small images reach the large tiles


def _on_its_device(function: Function) -> Function:
    """Triton launches on the current device, whichever the tensors are on."""

    @functools.wraps(function)
    def guarded(*args: object, **kwargs: object) -> object:
        x = next(argument for argument in args if isinstance(argument, Tensor))
        with torch.cuda.device(x.get_device()):  # -1, the CPU, changes nothing
            return function(*args, **kwargs)

    return cast(Function, guarded)


def _fourier_method(
    function: Callable[Concatenate[bool, Parameters], Result],
) -> Callable[Concatenate["KernelPrimitives", Parameters], Result]:
    def method(
        self: "KernelPrimitives", /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        return function(self._transforms_by_tables, *args, **kwargs)

    return _on_its_device(method)


def _packed(weight: Tensor, like: Tensor, problem: Problem) -> Tensor:
    def pack() -> Tensor:
        taps = by_taps(weight.transpose(0, 1) if problem.transposed else weight)
        return operands.pack(taps, like, adjoint=False, tf32=problem.tf32)

    is_a_copy = problem.tf32 or problem.transposed  # a view would keep its own weight alive
    return derived(weight, (like.dtype, problem.tf32), pack) if is_a_copy else pack()


def _processors(x: Tensor) -> int:
    if not x.is_cuda:
        return _EMULATED_PROCESSORS
    return torch.cuda.get_device_properties(x.device).multi_processor_count


class _RoundTheLibrary(LibraryConvolutions):
    """cuDNN's products, with our kernels for the padding and the epilogue."""

    reflect = staticmethod(reflection.reflect)
    reflect_backward = staticmethod(reflection.reflect_backward)
    finish = staticmethod(apply_)


_CUDNN = _RoundTheLibrary()
_WINOGRAD = CardWinograd()


class KernelPrimitives:
    """`Primitives` on our kernels.

    Args:
        extension: the module built from csrc/, to serve the products; with None, Triton does.
        capability: the card's architecture, such as 86.
        tiling: one of `TILINGS`, `LIBRARY`, `WINOGRAD` or `HALF_SUMS`, for every product that can
            take it. With None the counts choose between the tiles, and Winograd's way.
    """

    spectrum = _fourier_method(fourier.spectrum)
    image = _fourier_method(fourier.image)
    spectrum_and_range = _fourier_method(fourier.spectrum_and_range)
    skip_clip_backward = _fourier_method(fourier.skip_clip_backward)
    spectrum_and_skip_backward = _fourier_method(fourier.spectrum_and_skip_backward)
    difference = staticmethod(_on_its_device(distance.difference))
    norm_relu = staticmethod(_on_its_device(batchnorm.forward))
    norm_relu_backward = staticmethod(_on_its_device(batchnorm.backward))

    def __init__(
        self, extension: ModuleType | None, capability: int, tiling: str | None = None
    ) -> None:
        self._tiling = tiling
        self._capability = capability
        self._transforms_by_tables = capability >= 80 and tiling != LIBRARY
        self._products: Products = ExtensionProducts(extension) if extension else TritonProducts()
        self._product_types = {torch.bfloat16, torch.float16, torch.float32}
        if capability < 80:  # its tensor cores take only float16, and Triton does not use them
            self._product_types = {torch.float16} if extension else set()
        if tiling == LIBRARY:
            self._product_types = set()
        if tiling == HALF_SUMS:
            self._product_types = {torch.float16} if capability in _FAST_HALF_SUMS else set()

    def has_kernel(self, call: Call) -> bool:
        """Whether this variant is one to try for `call`. Only products differ between tilings."""
        if call.is_linear:
            is_tritons = self._tiling in TILINGS and isinstance(self._products, TritonProducts)
            return is_tritons and self._linear_problem(call.first) is not None
        if call.name in _FOURIER and self._tiling == LIBRARY:
            return self._capability >= 80 and call.first.dtype == torch.bfloat16
        if call.convolution is None:
            return self._tiling is None
        if (
            self._tiling is not None
            and not call.is_backward
            and self._takes_stem(*call.convolution)
        ):
            return True
        if self._tiling == LIBRARY:
            _, weight, geometry = call.convolution
            has_pass = call.name == "convolve_with_norm" or not call.arguments["epilogue"].is_empty
            return has_pass or geometry.reflection(weight) > 0
        if self._tiling == WINOGRAD:
            x, *_ = call.convolution
            worth_a_try = x.shape[:-1].numel() >= _LEAST_POSITIONS
            return worth_a_try and self._takes_winograd(*call.convolution)
        return (
            self._tiling is not None
            and self._problem(*call.convolution, call.is_backward) is not None
        )

    def is_favourite(self, call: Call) -> bool:
        """Whether this variant is the one that `triton` would be for `call`, by the counts."""
        if call.is_linear:
            x, weight = call.first, call.arguments["weight"]
            problem = KernelPrimitives(None, self._capability)._linear_problem(x)
            sizes = (weight.shape[call.is_backward], x.shape[1])
            return problem is not None and self._tiling == TritonProducts.best_tiling(
                problem, x.dtype, *sizes
            )
        if call.convolution is None:
            return self._tiling is None
        by_counts = KernelPrimitives(None, self._capability)
        if by_counts._takes_winograd(*call.convolution):
            return self._tiling == WINOGRAD
        if not call.is_backward and by_counts._takes_stem(*call.convolution):
            return self._tiling == _STEM_TILING
        if (problem := by_counts._problem(*call.convolution, call.is_backward)) is None:
            return self._tiling == LIBRARY
        x, weight, _ = call.convolution
        outputs = weight.shape[problem.transposed]
        return self._tiling == TritonProducts.best_tiling(problem, x.dtype, outputs, x.shape[-1])

    def _takes_winograd(self, x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
        """Its error is about that of bfloat16's own rounding, and three times that of float16's.

        So float16 takes it only for inference, where by default a guard compares it with float32.
        """
        bearable = x.dtype == torch.bfloat16 or (x.dtype == torch.float16 and is_constant(weight))
        if not (bearable and _WINOGRAD.applies(weight, geometry)):
            return False
        narrower, wider = sorted((x.shape[-1], len(weight)))
        if narrower < _LEAST_CHANNELS or wider > MOST_CHANNELS:
            return False
        if self._tiling is None:
            return counts.favour_winograd(x, weight, geometry, self._capability)
        return self._tiling == WINOGRAD

    def _takes_stem(self, x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
        shaped = (
            weight.shape[1:] == stem.FILTER
            and x.shape[-1] == weight.shape[1]
            and geometry == Geometry()
        )
        on_tensor_cores = x.dtype != torch.float32 and self._capability >= 80
        return shaped and on_tensor_cores and self._tiling in (None, _STEM_TILING)

    def _problem(
        self, x: Tensor, weight: Tensor, geometry: Geometry, backward: bool = False
    ) -> Problem | None:
        """None for what stays with cuDNN: the head, and the gradients outside the body."""
        if weight.shape[-1] > 3 or x.dtype not in self._product_types:
            return None
        batch, height, width, _ = x.shape
        problem = Problem(
            batch=batch,
            height=height,
            width=width,
            roll=geometry.roll(height),
            pad=geometry.padding(weight),
            zero_padded=geometry.zero_padded and weight.shape[-1] > 1,
            stride=geometry.stride,
            transposed=geometry.transposed,
            tf32=x.dtype == torch.float32 and allows_tf32(x),
            processors=_processors(x),
            tiling=self._tiling if self._tiling in TILINGS else None,
            half_sums=self._tiling == HALF_SUMS,
        )
        if backward:
            return problem if problem.keeps_the_size and not problem.zero_padded else None
        return problem if problem.keeps_the_size or self._products.takes_strides else None

    def _reads_in_place(self, x: Tensor, weight: Tensor) -> bool:
        """Whether Triton takes 1x1 weights that a frozen layer's gradient has transposed."""
        is_turned = weight.shape[-1] == 1 and weight.transpose(0, 1).is_contiguous()
        is_half = x.dtype == weight.dtype != torch.float32
        return is_turned and is_half and isinstance(self._products, TritonProducts)

    def _linear_problem(self, x: Tensor) -> Problem | None:
        """As a convolution of one row. None for what stays with cuBLAS."""
        if x.dtype == torch.float32 or self._capability < 80:
            return None
        tiling = self._tiling if self._tiling in TILINGS else None
        return Problem(1, 1, len(x), 0, 0, False, processors=_processors(x), tiling=tiling)

    @_on_its_device
    def skip_clip(
        self,
        y: Tensor,
        x: Tensor,
        ranges: Tensor | None,
        logit: Tensor,
        scale: float,
        keep_delta: bool,
        residual: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        return fourier.skip_clip(
            self._transforms_by_tables,
            y,
            x,
            ranges,
            logit,
            scale,
            keep_delta,
            residual,
            margin=CLIP_MARGIN,
        )

    @_on_its_device
    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        geometry: Geometry,
        epilogue: Epilogue = PLAIN,
    ) -> Tensor:
        return self._convolve(x, weight, position, geometry, epilogue, signs=None)

    @_on_its_device
    def convolve_with_signs(
        self, x: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue
    ) -> tuple[Tensor, Tensor]:
        signs = new_signs(x, geometry.output_shape(x, weight))
        return self._convolve(x, weight, None, geometry, epilogue, signs), signs

    def _convolve(
        self,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        geometry: Geometry,
        epilogue: Epilogue,
        signs: Tensor | None,
    ) -> Tensor:
        if self._takes_winograd(x, weight, geometry):
            return _WINOGRAD.convolve(x, weight, position, geometry, epilogue, signs)
        if self._takes_stem(x, weight, geometry):
            packed = derived(weight, x.dtype, lambda: stem.pack(weight, like=x))
            return stem.stem_product(x, packed, epilogue, signs)
        if (problem := self._problem(x, weight, geometry)) is None:
            out = _CUDNN.convolve(x, weight, position, geometry)
            return apply_(out, epilogue) if signs is None else apply(out, epilogue, out, signs)
        if self._reads_in_place(x, weight) and position is None:
            packed = weight.permute(0, 2, 3, 1).flatten(1, 2)
        else:
            packed = _packed(weight, x, problem)
        if position is None:
            return self._products.gather_product(x, packed, problem, epilogue, signs=signs)
        return self._products.gather_product(
            x, packed, problem, epilogue, position=position.contiguous(), weight=by_taps(weight)
        )

    @_on_its_device
    def convolve_pair(
        self,
        x: Tensor,
        weight: Tensor,
        other: Tensor,
        other_weight: Tensor,
        geometry: Geometry,
        epilogue: Epilogue,
    ) -> tuple[Tensor, Tensor]:
        arguments = (x, weight, other, other_weight, geometry, epilogue)
        both = ((x, weight), (other, other_weight))
        suit = all(is_constant(w) and self._takes_winograd(image, w, geometry) for image, w in both)
        if suit and x.shape[-1] + other.shape[-1] <= MOST_CHANNELS:
            return _WINOGRAD.convolve_pair(*arguments)
        return pair_in_turn(self.convolve, *arguments)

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
        more: Tensor | None = None,
    ) -> ConvolutionGrads:
        arguments = (x, weight, position, geometry, epilogue, input_grad, weight_grad)
        bearable = x.dtype == torch.bfloat16 and _WINOGRAD.has_gradients(geometry)
        if bearable and self._takes_winograd(x, weight, geometry):
            return _WINOGRAD.convolve_backward(grad, *arguments, more)
        if (problem := self._problem(x, weight, geometry, backward=True)) is None:
            return _CUDNN.convolve_backward(grad, *arguments, more)
        stays_apart = position is None and problem.pad > 0
        parts = [grad, more] if more is not None and stays_apart else [joined(grad, more)]
        taps = by_taps(weight)
        position = None if position is None else position.contiguous()
        extended, map_sums = operands.extend(parts, taps, position, problem)
        grad_x = None
        if input_grad:
            packed = operands.pack(taps, like=x, adjoint=True, tf32=problem.tf32)
            grad_x = self._products.gather_product(
                extended, packed, problem, epilogue, adjoint=True
            )
        del extended
        if not weight_grad:
            return ConvolutionGrads(grad_x)
        grad_taps = torch.empty_like(taps)
        for part, rows in zip(parts, grad_taps.split([p.shape[-1] for p in parts]), strict=True):
            partials = self._products.weight_product(part, x, problem)
            grad_position = operands.finish(partials, map_sums, position, problem, rows)
        return ConvolutionGrads(grad_x, from_taps(grad_taps), grad_position)

    @_on_its_device
    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None
    ) -> Tensor:
        if (problem := self._linear_problem(x)) is None:
            return TORCH.linear(x, weight, bias, residual)
        return linear.linear_product([x], weight, problem, bias=bias, residual=residual)

    @_on_its_device
    def linear_gelu(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, keep_input: bool
    ) -> tuple[Tensor, Tensor | None]:
        if (problem := self._linear_problem(x)) is None:
            return TORCH.linear_gelu(x, weight, bias, keep_input)
        kept = x.new_empty(len(x), len(weight)) if keep_input else None
        return linear.linear_product([x], weight, problem, bias=bias, kept=kept, gelu=True), kept

    @_on_its_device
    def linear_backward(
        self, grad: Tensor, weight: Tensor, gelu_input: Tensor | None, more: Sequence[Tensor] = ()
    ) -> Tensor:
        if (problem := self._linear_problem(grad)) is None:
            return TORCH.linear_backward(grad, weight, gelu_input, more)
        parts = [grad, *more]
        return linear.linear_product(parts, weight, problem, adjoint=True, gelu_input=gelu_input)

    @_on_its_device
    def batch_norm_relu(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        residual: Tensor | None,
        leak: float = 0.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        mean, var = batchnorm.moments(x)
        norm = NormParams(weight=weight, bias=bias, mean=mean, var=var, eps=eps, leak=leak)
        return batchnorm.forward(x, norm, residual), mean, var

    @_on_its_device
    def convolve_with_norm(
        self,
        x: Tensor,
        weight: Tensor,
        geometry: Geometry,
        epilogue: Epilogue,
        gain: Tensor,
        shift: Tensor,
        eps: float,
        residual: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        raw, runs = self._with_runs(x, weight, geometry, epilogue)
        mean, var = batchnorm.moments(raw) if runs is None else batchnorm.merged(runs)
        norm = NormParams(gain, shift, mean, var, eps)
        return raw, batchnorm.forward(raw, norm, residual), mean, var

    def _with_runs(
        self, x: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue
    ) -> tuple[Tensor, Tensor | None]:
        """`convolve`, and the moments of its tiles if its kernel can note them."""
        if self._takes_stem(x, weight, geometry):
            runs = stem.runs_for(x, len(weight))
            return stem.stem_product(x, stem.pack(weight, like=x), epilogue, runs=runs), runs
        products, problem = self._products, self._problem(x, weight, geometry)
        if (
            problem is None
            or not isinstance(products, TritonProducts)
            or self._takes_winograd(x, weight, geometry)
        ):
            return self.convolve(x, weight, None, geometry, epilogue), None
        packed = _packed(weight, x, problem)
        runs = products.runs_for(x, problem, len(packed))
        return products.gather_product(x, packed, problem, epilogue, runs=runs), runs

    @_on_its_device
    def gate(
        self,
        grad: Tensor,
        signs: Tensor,
        factor: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        return apply(
            grad, Epilogue(addend=addend, gate=signs), out=torch.empty_like(grad), factor=factor
        )


def variants(extension: ModuleType | None, capability: int) -> dict[str, KernelPrimitives]:
    """`auto`'s candidates by name: the Triton kernels, and each kind and tiling of product."""
    found = {"triton": KernelPrimitives(None, capability)}
    for way in (LIBRARY, WINOGRAD, HALF_SUMS):
        found[f"triton-{way}"] = KernelPrimitives(None, capability, way)
    for tiling in TILINGS:
        found[f"triton-{tiling}"] = KernelPrimitives(None, capability, tiling)
        if extension is not None:
            found[f"cuda-{tiling}"] = KernelPrimitives(extension, capability, tiling)
    return found

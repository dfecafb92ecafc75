"""The primitives on the Triton kernels, with the convolutions' products from Triton or CUDA."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Concatenate, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from uffc_fast.kernels import batchnorm, distance, fourier, linear, operands, reflection, stem
from uffc_fast.kernels.epilogue import apply, apply_
from uffc_fast.kernels.problem import TILINGS, Problem, new_signs
from uffc_fast.kernels.products import TritonProducts
from uffc_fast.kernels.winograd import MOST_CHANNELS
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
from uffc_fast.ops.backends.variant import HALF_SUMS, LIBRARY, WINOGRAD, Variant
from uffc_fast.ops.constants import derived, is_constant
from uffc_fast.ops.tensors import by_taps, from_taps, joined

Function = TypeVar("Function", bound=Callable[..., object])
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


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


class _RoundTheLibrary(LibraryConvolutions):
    """cuDNN's products, with our kernels for the padding and the epilogue."""

    reflect = staticmethod(reflection.reflect)
    reflect_backward = staticmethod(reflection.reflect_backward)
    finish = staticmethod(apply_)


_CUDNN = _RoundTheLibrary()
_WINOGRAD = CardWinograd()


class KernelPrimitives(Variant):
    """`Primitives` on the kernels that their `Variant` chooses."""

    spectrum = _fourier_method(fourier.spectrum)
    image = _fourier_method(fourier.image)
    spectrum_and_range = _fourier_method(fourier.spectrum_and_range)
    skip_clip_backward = _fourier_method(fourier.skip_clip_backward)
    spectrum_and_skip_backward = _fourier_method(fourier.spectrum_and_skip_backward)
    difference = staticmethod(_on_its_device(distance.difference))
    norm_relu = staticmethod(_on_its_device(batchnorm.forward))
    norm_relu_backward = staticmethod(_on_its_device(batchnorm.backward))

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
        runs: Tensor | None = None,
    ) -> Tensor:
        if self._takes_winograd(x, weight, geometry):
            return _WINOGRAD.convolve(x, weight, position, geometry, epilogue, signs)
        if self._takes_stem(x, weight, geometry):
            packed = derived(weight, x.dtype, lambda: stem.pack(weight, like=x))
            return stem.stem_product(x, packed, epilogue, signs, runs)
        if (problem := self._problem(x, weight, geometry)) is None:
            out = _CUDNN.convolve(x, weight, position, geometry)
            return apply_(out, epilogue) if signs is None else apply(out, epilogue, out, signs)
        if self._reads_in_place(x, weight) and position is None:
            packed = weight.permute(0, 2, 3, 1).flatten(1, 2)
        else:
            packed = _packed(weight, x, problem)
        if position is None:
            return self._products.gather_product(
                x, packed, problem, epilogue, signs=signs, runs=runs
            )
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
        runs = self._room_for_moments(x, weight, geometry)
        raw = self._convolve(x, weight, None, geometry, epilogue, signs=None, runs=runs)
        mean, var = batchnorm.moments(raw) if runs is None else batchnorm.merged(runs)
        norm = NormParams(gain, shift, mean, var, eps)
        return raw, batchnorm.forward(raw, norm, residual), mean, var

    def _room_for_moments(self, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor | None:
        """The `runs` for `_convolve`; None if the kernel that it takes cannot note them."""
        if self._takes_stem(x, weight, geometry):
            return stem.runs_for(x, len(weight))
        if self._takes_winograd(x, weight, geometry) or not isinstance(
            self._products, TritonProducts
        ):
            return None
        problem = self._problem(x, weight, geometry)
        return problem and self._products.runs_for(x, problem, weight.shape[problem.transposed])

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

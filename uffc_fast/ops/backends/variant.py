"""Which kernel takes a call, on one card and with one kind of product."""

from types import ModuleType

import torch
from torch import Tensor

from uffc_fast.kernels import stem
from uffc_fast.kernels.extension import ExtensionProducts
from uffc_fast.kernels.problem import TILINGS, Problem, Products
from uffc_fast.kernels.products import TritonProducts
from uffc_fast.kernels.winograd import MOST_CHANNELS
from uffc_fast.ops.backends import counts
from uffc_fast.ops.backends.call import Call
from uffc_fast.ops.backends.card_winograd import CardWinograd
from uffc_fast.ops.backends.protocol import (
    Geometry,
)
from uffc_fast.ops.constants import is_constant
from uffc_fast.ops.tensors import allows_tf32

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


def _processors(x: Tensor) -> int:
    if not x.is_cuda:
        return _EMULATED_PROCESSORS
    return torch.cuda.get_device_properties(x.device).multi_processor_count


class Variant:
    """One way of sharing the calls out among our kernels and the library.

    Args:
        extension: the module built from csrc/, to serve the products; with None, Triton does.
        capability: the card's architecture, such as 86.
        tiling: one of `TILINGS`, `LIBRARY`, `WINOGRAD` or `HALF_SUMS`, for every product that can
            take it. With None the counts choose between the tiles, and Winograd's way.
    """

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
        """Whether this variant is one to try for `call`. Only what multiplies has several."""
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
            problem = Variant(None, self._capability)._linear_problem(x)
            sizes = (weight.shape[call.is_backward], x.shape[1])
            return problem is not None and self._tiling == TritonProducts.best_tiling(
                problem, x.dtype, *sizes
            )
        if call.convolution is None:
            return self._tiling is None
        by_counts = Variant(None, self._capability)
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
        """Its error is about that of bfloat16's own rounding, and several times that of float16's.

        So float16 takes it only for inference, where by default a guard compares it with float32.
        """
        bearable = x.dtype == torch.bfloat16 or (x.dtype == torch.float16 and is_constant(weight))
        if not (bearable and CardWinograd.applies(weight, geometry)):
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

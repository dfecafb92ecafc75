"""The primitives on the Triton kernels, with the convolutions' products from Triton or CUDA."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from uffc_fast.kernels import batchnorm, bits, fourier, operands, products
from uffc_fast.kernels.extension import ExtensionProducts
from uffc_fast.ops.primitives import CLIP_MARGIN, Norm, Window, allows_tf32, nchw, nhwc
from uffc_fast.ops.torch_primitives import TORCH

Method = TypeVar("Method", bound=Callable[..., Any])


def _on_its_device(method: Method) -> Method:
    """Triton launches on the current device, whichever the tensors are on."""

    @functools.wraps(method)
    def guarded(self: Any, x: Tensor, *args: Any) -> Any:
        with torch.cuda.device(x.get_device()):  # -1, the CPU, changes nothing
            return method(self, x, *args)

    return cast(Method, guarded)


class KernelPrimitives:
    """`extension` serves the products, or else Triton does. `capability` is the card's.

    With a `tiling`, one of `products.TILINGS`, every product takes it; without, its size decides.
    """

    def __init__(
        self, extension: ModuleType | None, capability: int, tiling: str | None = None
    ) -> None:
        self._products: Any = products if extension is None else ExtensionProducts(extension)
        self._tiling = tiling
        self._product_types: tuple[torch.dtype, ...] = (
            torch.bfloat16,
            torch.float16,
            torch.float32,
        )
        if capability < 80:  # its tensor cores take only float16, and Triton does not use them
            self._product_types = () if extension is None else (torch.float16,)

    def has_kernel(self, name: str, args: tuple[Any, ...]) -> bool:
        """Whether this variant is one to try for the call. Only products differ between tilings."""
        if name == "convolve":
            x, weight, _, window, *_ = args
        elif name == "convolve_backward":
            _, x, weight, _, window, *_ = args
        else:
            return self._tiling is None
        return self._tiling is not None and self._shape(x, weight, window) is not None

    def _shape(self, x: Tensor, weight: Tensor, window: Window) -> products.Shape | None:
        """None for what stays with cuDNN, such as the stem, the head and the resampling."""
        same_size = window.stride == 1 and not window.transposed
        if not same_size or weight.shape[-1] > 3 or x.dtype not in self._product_types:
            return None
        batch, height, width, _ = x.shape
        processors = (
            torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 8
        )
        return products.Shape(
            batch,
            height,
            width,
            roll=window.roll(height),
            pad=window.padding(weight),
            tf32=x.dtype == torch.float32 and allows_tf32(x),
            processors=processors,
            tiling=self._tiling,
        )

    @_on_its_device
    def spectrum(self, x: Tensor, dtype: torch.dtype, scale: float, inner: float) -> Tensor:
        return fourier.analyse(x, dtype, scale, inner)

    @_on_its_device
    def image(
        self, spectrum: Tensor, width: int, dtype: torch.dtype, scale: float, inner: float
    ) -> Tensor:
        return fourier.synthesise(spectrum, width, dtype, scale, inner)

    @_on_its_device
    def spectrum_and_range(
        self, x: Tensor, dtype: torch.dtype, scale: float
    ) -> tuple[Tensor, Tensor]:
        stats = x.new_empty(len(x), 3, dtype=torch.float32)
        return fourier.analyse(x, dtype, scale, 1, stats), stats

    @_on_its_device
    def skip_clip(
        self, y: Tensor, x: Tensor, stats: Tensor | None, logit: Tensor, scale: float, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        change = torch.empty_like(x, dtype=y.dtype) if keep else None
        out = fourier.synthesise(
            y, x.shape[2], x.dtype, scale, 1, x, change, stats, logit, CLIP_MARGIN
        )
        return out, change

    @_on_its_device
    def skip_clip_backward(
        self, grad: Tensor, change: Tensor, logit: Tensor, clip: bool
    ) -> tuple[Tensor, Tensor]:
        sums = grad.new_empty(len(grad), 2, dtype=torch.float32)
        return fourier.analyse(grad, change.dtype, 1, 2, sums, change, logit, clip), sums

    @_on_its_device
    def input_gradient(
        self, grad_spectrum: Tensor, grad: Tensor, change: Tensor, sums: Tensor, logit: Tensor
    ) -> Tensor:
        width = grad.shape[2]
        return fourier.synthesise(
            grad_spectrum, width, grad.dtype, 1, 0.5, grad, change, sums, logit
        )

    @_on_its_device
    def convolve(
        self, x: Tensor, weight: Tensor, position: Tensor | None, window: Window, relu: bool
    ) -> Tensor:
        if (shape := self._shape(x, weight, window)) is None:
            return TORCH.convolve(x, weight, position, window, relu)
        weight = nhwc(weight).flatten(1, 2)
        packed = operands.pack(weight, x.shape[3], x.dtype, adjoint=False)
        extra = () if position is None else (position.contiguous(), weight)
        return self._products.gather_product(x, packed, shape, *extra, relu=relu)

    @_on_its_device
    def convolve_backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        window: Window,
        gated: bool,
        input_grad: bool,
        weight_grad: bool = True,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        if (shape := self._shape(x, weight, window)) is None:
            return TORCH.convolve_backward(
                grad, x, weight, position, window, gated, input_grad, weight_grad
            )
        kernel, weight = weight.shape[2:], nhwc(weight).flatten(1, 2)
        position = None if position is None else position.contiguous()
        extended, *sums = operands.extend(grad, weight, position, shape)
        grad_x = None
        if input_grad:
            packed, gate = (
                operands.pack(weight, x.shape[3], x.dtype, adjoint=True),
                x if gated else None,
            )
            grad_x = self._products.gather_product(extended, packed, shape, gate=gate, adjoint=True)
        del extended
        if not weight_grad:
            return grad_x, None, None
        partials = self._products.weight_product(grad, x, shape)
        grad_weight, grad_position = operands.finish(
            partials, sums[0], sums[1], weight, position, shape
        )
        return grad_x, nchw(grad_weight.unflatten(1, kernel)), grad_position

    @_on_its_device
    def batch_norm_relu(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        mean, var = batchnorm.moments(x)
        return batchnorm.forward(x, (weight, bias, mean, var), eps, residual), mean, var

    @_on_its_device
    def norm_relu(self, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        return batchnorm.forward(x, norm[:4], norm.eps, residual)

    @_on_its_device
    def norm_relu_backward(
        self, grad: Tensor, x: Tensor, norm: Norm, batch: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        return batchnorm.backward(grad, x, norm[:4], norm.eps, batch)

    @_on_its_device
    def relu_signs(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return bits.relu_signs(x, residual)

    @_on_its_device
    def gate(self, grad: Tensor, signs: Tensor) -> Tensor:
        return bits.gate(grad, signs)


def variants(extension: ModuleType | None, capability: int) -> dict[str, KernelPrimitives]:
    """`auto`'s candidates: the Triton kernels, and both kinds of product in each tiling."""
    found = {"triton": KernelPrimitives(None, capability)}
    for tiling in products.TILINGS:
        found[f"triton-{tiling}"] = KernelPrimitives(None, capability, tiling)
        if extension is not None:
            found[f"cuda-{tiling}"] = KernelPrimitives(extension, capability, tiling)
    return found

"""Convolutions from library calls, in channels-last."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.ops.backends.protocol import PLAIN, ConvolutionGrads, Epilogue, Geometry
from uffc_fast.ops.backends.torch import padding
from uffc_fast.ops.backends.torch import position as position_map
from uffc_fast.ops.backends.torch.epilogue import apply_, pack_signs
from uffc_fast.ops.constants import derived
from uffc_fast.ops.tensors import joined, nchw, nhwc

_LARGE = 1 << 22  # elements, from which a padded copy costs more than mending the border
_THIN = 4  # the most outputs of a head
_STRIP = 8  # pixels along an edge that are enough to compute its outputs again


class AtenGeometry(NamedTuple):
    """A convolution's geometry as ATen takes it, in its order."""

    stride: tuple[int, int]
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    transposed: bool = False
    output_padding: tuple[int, int] = (0, 0)
    groups: int = 1


def _grouping(weight: Tensor, x: Tensor, geometry: Geometry) -> int:
    """How many neighbouring outputs of a row to compute as the channels of one pixel.

    The head's 3 outputs leave most of a matrix unit idle. In channels-last the regrouping is a
    view, so only the weight changes.
    """
    outputs, _, _, side = weight.shape
    thin = outputs <= _THIN and side == 7 and geometry._replace(zero_padded=False) == Geometry()
    return 4 if thin and x.shape[2] % 4 == 0 else 1


def _spread(weight: Tensor, group: int) -> Tensor:
    """[N, K, k, k] -> [group * N, K, k, k + group - 1]: copy i is shifted right by i."""
    return nchw(nhwc(torch.cat([F.pad(weight, (i, group - 1 - i)) for i in range(group)])))


def _spread_backward(grad: Tensor, group: int) -> Tensor:
    side = grad.shape[2]
    copies = [copy[..., i : i + side] for i, copy in enumerate(grad.chunk(group))]
    return torch.stack(copies).sum(0)


def _library_weight(weight: Tensor, x: Tensor, geometry: Geometry, group: int) -> Tensor:
    """Channels-last, in the type of `x`, and without the position map's channel."""
    if group > 1:
        weight = derived(weight, group, functools.partial(_spread, weight, group))
    if not geometry.transposed:
        weight = weight[:, : x.shape[-1]]
    return nchw(nhwc(weight.to(x.dtype)))


def _aten_geometry(weight: Tensor, geometry: Geometry, group: int) -> AtenGeometry:
    """For an input that is already reflected."""
    if geometry.transposed:
        extra = weight.shape[-1] % 2
        return AtenGeometry((2, 2), padding=(1, 1), transposed=True, output_padding=(extra, extra))
    stride = (geometry.stride, geometry.stride * group)
    pad = geometry.padding(weight) if geometry.zero_padded else 0
    return AtenGeometry(stride, (pad, pad), dilation=(geometry.dilation, geometry.dilation))


def _is_worth_not_copying(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """True for the stem, the head and the downsampling of large images."""
    _, height, width, _ = x.shape
    stem_or_head = geometry == Geometry() and weight.shape[-1] == 7
    large = x.numel() >= _LARGE and min(height, width) >= _STRIP
    even = height % 2 == width % 2 == 0
    return (stem_or_head or geometry == Geometry(stride=2)) and large and even


def pair_in_turn(
    convolve: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    other: Tensor,
    other_weight: Tensor,
    geometry: Geometry,
    epilogue: Epilogue,
) -> tuple[Tensor, Tensor]:
    """`Primitives.convolve_pair`, by two calls of a back end's `convolve`."""
    first, rest = convolve(x, weight, None, geometry).tensor_split([len(other_weight)], dim=-1)
    return convolve(other, other_weight, None, geometry, epilogue._replace(addend=first)), rest


class LibraryConvolutions:
    """The convolution primitives. A subclass may replace the library's calls, or the passes."""

    reflect = staticmethod(padding.reflect)
    finish = staticmethod(apply_)

    @staticmethod
    def reflect_backward(grad: Tensor, pad: int, roll: int, epilogue: Epilogue) -> Tensor:
        """The adjoint of `reflect`, and then `epilogue`. It overwrites `grad`."""
        return apply_(padding.reflect_backward(grad, pad, roll), epilogue)

    def product(self, padded: Tensor, kernel: Tensor, aten: AtenGeometry) -> Tensor:
        """The convolution of the image `padded` with `kernel`, which is in its type."""
        return nhwc(torch.convolution(nchw(padded), kernel, None, *aten))

    def product_backward(
        self,
        grad: Tensor,
        padded: Tensor,
        kernel: Tensor,
        aten: AtenGeometry,
        input_grad: bool,
        weight_grad: bool,
    ) -> ConvolutionGrads:
        """The gradients of `product`'s `padded` and `kernel`, where they are asked for."""
        grad_padded, grad_kernel, _ = torch.ops.aten.convolution_backward(
            nchw(grad), nchw(padded), kernel, None, *aten, [input_grad, weight_grad, False]
        )
        return ConvolutionGrads(
            x=nhwc(grad_padded) if input_grad else None, weight=grad_kernel if weight_grad else None
        )

    def _by_padded_copy(self, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        """Without the position map, in rolled order."""
        batch, height, width, _ = x.shape
        group = _grouping(weight, x, geometry)
        padded = self.reflect(x, geometry.reflection(weight), geometry.roll(height))
        kernel = _library_weight(weight, x, geometry, group)
        out = self.product(padded, kernel, _aten_geometry(weight, geometry, group))
        return out.view(batch, height, width, -1) if group > 1 else out

    def _by_mending_border(self, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        """Zero padding needs no copy, and only the border's few outputs are then computed again."""
        group, pad = _grouping(weight, x, geometry), geometry.padding(weight)
        zero_padded = _aten_geometry(weight, geometry, group)._replace(padding=(pad, pad))
        out = self.product(x, _library_weight(weight, x, geometry, group), zero_padded)
        out = out.view(len(x), out.shape[1], -1, len(weight))
        ends = (0, -1) if geometry.stride == 1 else (0,)  # a stride of 2 never reads past the end
        for dim in (1, 2):
            for end in ends:
                strip = x.narrow(dim, end * _STRIP, _STRIP).contiguous()
                mended = self._by_padded_copy(strip, weight, geometry)
                out.narrow(dim, end * pad, pad).copy_(mended.narrow(dim, end * pad, pad))
        return out

    def _halving_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, epilogue: Epilogue
    ) -> ConvolutionGrads:
        """Both gradients of a 3x3 convolution at stride 2, with no padded copies.

        They are those of zero padding, plus what the reflected top row and left column add.
        """
        kernel = _library_weight(weight, x, Geometry(stride=2), group=1)
        grad_x, grad_kernel, _ = self.product_backward(
            grad, x, kernel, AtenGeometry((2, 2), (1, 1)), True, True
        )
        assert grad_x is not None and grad_kernel is not None
        grad_weight = grad_kernel.to(weight.dtype, memory_format=torch.channels_last)

        def add_edge(dim: int, reflected: Tensor, zeros: tuple[int, int]) -> Tensor:
            """Adds the share of the taps that read `reflected`, and returns its gradient."""
            operands = (grad.narrow(dim, 0, 1), reflected, kernel.narrow(dim + 1, 0, 1))
            found = LibraryConvolutions.product_backward(
                self, *operands, AtenGeometry((2, 2), zeros), True, True
            )
            assert found.x is not None and found.weight is not None
            grad_weight.narrow(dim + 1, 0, 1).add_(found.weight)
            return found.x

        top = add_edge(1, torch.cat((x[:, 1:2, 1:2], x[:, 1:2]), dim=2), zeros=(0, 0))
        left = add_edge(2, x[:, :, 1:2].contiguous(), zeros=(1, 0))
        left[:, 1].add_(top[:, :, 0])  # the corner
        grad_x[:, 1:2].add_(top[:, :, 1:])
        grad_x[:, :, 1:2].add_(left)
        return ConvolutionGrads(self.finish(grad_x, epilogue), grad_weight)

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        geometry: Geometry,
        epilogue: Epilogue = PLAIN,
    ) -> Tensor:
        if _is_worth_not_copying(x, weight, geometry):
            out = self._by_mending_border(x, weight, geometry)
        else:
            out = self._by_padded_copy(x, weight, geometry)
        if position is not None:
            out += position_map.forward(position, weight, geometry, like=out)
        out = padding.roll_rows(out, -geometry.roll(x.shape[1]))
        return self.finish(out, epilogue)

    def convolve_with_signs(
        self, x: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue
    ) -> tuple[Tensor, Tensor]:
        out = self.convolve(x, weight, None, geometry, epilogue)
        return out, pack_signs(out)

    def convolve_pair(
        self,
        x: Tensor,
        weight: Tensor,
        other: Tensor,
        other_weight: Tensor,
        geometry: Geometry,
        epilogue: Epilogue,
    ) -> tuple[Tensor, Tensor]:
        return pair_in_turn(self.convolve, x, weight, other, other_weight, geometry, epilogue)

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
        grad, wanted = joined(grad, more), (input_grad, weight_grad)
        if position is None and all(wanted) and _is_worth_not_copying(x, weight, geometry):
            if geometry.stride == 2 and geometry.reflection(weight) == 1:
                return self._halving_backward(grad, x, weight, epilogue)
            if len(weight) <= _THIN and geometry.stride == 1:
                return self._head_backward(grad, x, weight, epilogue)
        return self._copying_backward(grad, x, weight, position, geometry, epilogue, *wanted)

    def _head_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, epilogue: Epilogue
    ) -> ConvolutionGrads:
        """The adjoint of `_by_mending_border` at stride 1, for a `grad` that is cheap to copy."""
        inner, pad, strips = grad.clone(), Geometry().padding(weight), {}
        for dim, end in itertools.product((1, 2), (0, -1)):
            border = inner.narrow(dim, end * pad, pad)
            strips[dim, end] = grad.new_zeros(grad.narrow(dim, 0, _STRIP).shape)
            strips[dim, end].narrow(dim, end * pad, pad).copy_(border)
            border.zero_()
        operands = (weight, None, Geometry(zero_padded=True), PLAIN, True, True)
        whole = self._copying_backward(inner, x, *operands)
        del inner, border
        assert whole.x is not None and whole.weight is not None
        for (dim, end), of_strip in strips.items():
            strip = x.narrow(dim, end * _STRIP, _STRIP).contiguous()
            found = self._copying_backward(
                of_strip, strip, weight, None, Geometry(), PLAIN, True, True
            )
            assert found.x is not None and found.weight is not None
            whole.x.narrow(dim, end * _STRIP, _STRIP).add_(found.x)
            whole.weight.add_(found.weight)
        return whole._replace(x=self.finish(whole.x, epilogue))

    def _copying_backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        geometry: Geometry,
        epilogue: Epilogue,
        input_grad: bool,
        weight_grad: bool,
    ) -> ConvolutionGrads:
        """`convolve_backward`, in which a reflection is a padded copy."""
        roll, pad = geometry.roll(x.shape[1]), geometry.reflection(weight)
        group = _grouping(weight, x, geometry)
        grad = padding.roll_rows(grad, roll)
        batch, height, _, outputs = grad.shape
        grad_x, grad_kernel, _ = self.product_backward(
            grad.view(batch, height, -1, group * outputs),
            # The input's gradient needs only the input's shape.
            padded=self.reflect(x, pad, roll) if weight_grad else padding.empty_padded(x, pad),
            kernel=_library_weight(weight, x, geometry, group),
            aten=_aten_geometry(weight, geometry, group),
            input_grad=input_grad,
            weight_grad=weight_grad,
        )
        if grad_x is not None:
            grad_x = self.reflect_backward(grad_x, pad, roll, epilogue)
        if grad_kernel is None:
            return ConvolutionGrads(grad_x)
        if group > 1:
            grad_kernel = _spread_backward(grad_kernel.to(weight.dtype), group)
        grad_weight = torch.empty_like(weight, memory_format=torch.channels_last)
        grad_weight[:, : grad_kernel.shape[1]] = grad_kernel
        if position is None:
            return ConvolutionGrads(grad_x, grad_weight)
        grad_weight[:, -1], grad_position = position_map.backward(grad, position, weight, geometry)
        return ConvolutionGrads(grad_x, grad_weight, grad_position)

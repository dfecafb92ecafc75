"""What only a card does in Winograd's way: 4x4 kernels, zero padding's gradients, and pairs."""

import torch
from torch import Tensor

from uffc_fast.kernels.winograd import MOST_DILATION, MapTerm, Scaled, Sums, TritonTransforms
from uffc_fast.ops.backends import winograd
from uffc_fast.ops.backends.protocol import PLAIN, ConvolutionGrads, Epilogue, Geometry
from uffc_fast.ops.constants import derived
from uffc_fast.ops.tensors import joined

_TRANSFORMS = TritonTransforms()


def _zero_padded_input_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, epilogue: Epilogue
) -> Tensor:
    """With no reflection to undo, it is a convolution of `grad` by the weights turned round."""
    _, height, width, inputs = x.shape
    tiles = winograd.tiles_of(x, weight, geometry)
    tiles = tiles._replace(height=height, width=width, margin=tiles.taps - 1 - tiles.margin)
    turned = _TRANSFORMS.filters(weight, inputs, adjoint=True, turned=True)
    out = x.new_empty(x.shape)
    for run in winograd.runs(tiles, _TRANSFORMS.forward_run):
        sums = _TRANSFORMS.multiply(_TRANSFORMS.inputs(grad, tiles, run), turned, adjoint=True)
        _TRANSFORMS.outputs(sums, tiles, run, None, epilogue, out, signs=None)
        del sums
    return out


class CardWinograd(winograd.Winograd[Scaled, Scaled, Sums, Sums, MapTerm]):
    """`Winograd` on Triton's transforms."""

    def __init__(self) -> None:
        super().__init__(_TRANSFORMS)

    @staticmethod
    def applies(weight: Tensor, geometry: Geometry) -> bool:
        """Also to the discriminator's 4x4 kernel at stride 1."""
        has_four_taps = weight.shape[2:] == (4, 4) and geometry == Geometry(zero_padded=True)
        return has_four_taps or winograd.applies(weight, geometry)

    @staticmethod
    def has_gradients(geometry: Geometry) -> bool:
        """Whether `convolve_backward` can take a convolution to which it applies."""
        return geometry.zero_padded or geometry.dilation <= MOST_DILATION

    def convolve_backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        position: Tensor | None,
        geometry: Geometry,
        epilogue: Epilogue,
        input_grad: bool,
        weight_grad: bool,
        more: Tensor | None,
    ) -> ConvolutionGrads:
        """`Primitives.convolve_backward`."""
        operands = (x, weight, position, geometry, epilogue)
        if not (geometry.zero_padded and input_grad):
            return super().convolve_backward(grad, *operands, input_grad, weight_grad, more)
        grad_x = _zero_padded_input_gradient(joined(grad, more), x, weight, geometry, epilogue)
        if not weight_grad:
            return ConvolutionGrads(grad_x)
        return super().convolve_backward(grad, *operands, False, True, more)._replace(x=grad_x)

    @staticmethod
    def convolve_pair(
        x: Tensor,
        weight: Tensor,
        other: Tensor,
        other_weight: Tensor,
        geometry: Geometry,
        epilogue: Epilogue,
    ) -> tuple[Tensor, Tensor]:
        """`Primitives.convolve_pair` for constant weights. One product takes both images."""
        shared, tiles = len(other_weight), winograd.tiles_of(x, weight, geometry)

        def transform() -> list[Scaled]:
            parts = (torch.cat((weight[:shared], other_weight), dim=1), weight[shared:])
            return [_TRANSFORMS.filters(part, part.shape[1], adjoint=False) for part in parts]

        for_both, for_x = derived(weight, id(other_weight), transform)
        total, rest = (x.new_empty(*x.shape[:-1], n) for n in (shared, len(weight) - shared))
        for run in winograd.runs(tiles, _TRANSFORMS.forward_run):
            both = _TRANSFORMS.inputs(x, tiles, run, more=other)
            of_x = both._replace(points=both.points[..., : x.shape[-1]])
            for rows, filters, finish, out in (
                (both, for_both, epilogue, total),
                (of_x, for_x, PLAIN, rest),
            ):
                sums = _TRANSFORMS.multiply(rows, filters, adjoint=False)
                _TRANSFORMS.outputs(sums, tiles, run, None, finish, out, signs=None)
        return total, rest

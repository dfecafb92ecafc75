"""A generator for inference only: BatchNorm folded away, and weights in the compute type."""

import copy

import torch
from torch import Tensor, nn

from uffc_fast.models.blocks import FourierLayer
from uffc_fast.models.generator import Generator
from uffc_fast.models.layers import ConvNormRelu, Upsample
from uffc_fast.models.units import FourierUnit, UnbiasedFourierUnit
from uffc_fast.ops.batchnorm import FoldedNorm, folded, is_fusible_norm
from uffc_fast.ops.constants import constant
from uffc_fast.ops.convolution import geometry_of
from uffc_fast.ops.dispatch import is_unmodified

_FOLDED = ("conv", "from_local", "global_to_local", "expand", "norm", "local_norm", "global_norm")


def can_pack(model: Generator) -> bool:
    """False if a hook, a parametrisation or a replaced layer would go astray in a packed copy."""
    for module in model.modules():
        layers = [child for name, child in module.named_children() if name in _FOLDED]
        if not all(geometry_of(layer) or is_fusible_norm(layer) for layer in layers):
            return False
        if not is_unmodified(module, type(module)):
            return False
    return True


@torch.no_grad()
def packed(model: Generator, dtype: torch.dtype) -> Generator:
    """A faster copy of `model` for inference, with its convolutions' weights in `dtype`.

    `can_pack(model)` must hold. The copy does not follow later changes to `model`.
    """
    # Weights that are not replaced below stay shared with `model`.
    twin = copy.deepcopy(model, {id(p): p for p in model.parameters()}).eval()

    def fold(owner: nn.Module, name: str, offset: Tensor | None = None) -> Tensor:
        scale, bias = folded(getattr(owner, name), offset)
        setattr(owner, name, FoldedNorm(bias.to(dtype)))
        return scale[:, None, None, None]

    def rescale(conv: nn.Module, scale: Tensor) -> None:
        assert isinstance(conv.weight, Tensor)
        out = torch.empty_like(conv.weight, dtype=dtype)
        conv.weight = constant(torch.mul(conv.weight, scale, out=out))

    for module in list(twin.modules()):
        if isinstance(module, ConvNormRelu | FourierUnit):
            rescale(module.conv, fold(module, "norm"))
        elif isinstance(module, Upsample):
            rescale(module.conv, fold(module, "norm", module.conv.bias).transpose(0, 1))
            module.conv.bias = None
        elif isinstance(module, FourierLayer):
            local, global_ = fold(module, "local_norm"), fold(module, "global_norm")
            rescale(module.from_local, torch.cat((local, global_)))
            rescale(module.global_to_local, local)
            rescale(module.expand, global_)
        elif isinstance(module, UnbiasedFourierUnit):
            for name, weight in list(module.named_parameters()):
                if weight.dim() == 4:
                    setattr(module, name, constant(weight.to(dtype, copy=True)))
    head = twin.decoder.head
    head.weight = constant(head.weight.to(dtype, copy=True))
    return twin

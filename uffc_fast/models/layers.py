"""The convolution and the normalisation that every part of the generator is made of."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from uffc_fast import ops
from uffc_fast.ops import Activation

Module = TypeVar("Module", bound=nn.Module)

COUNTER = "num_batches_tracked"


class ReflectConv2d(nn.Conv2d):
    """A channels-last convolution with reflect padding. `ops.convolve` runs it on the fast path."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = False
    ) -> None:
        super().__init__(
            inputs,
            outputs,
            kernel,
            stride,
            padding=kernel // 2,
            bias=bias,
            padding_mode="reflect" if kernel > 1 else "zeros",  # reflecting by 0 would still copy
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class BatchNorm(nn.BatchNorm2d):
    """Its batch counter, which a fixed momentum never reads, is neither saved nor loaded."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self._non_persistent_buffers_set.add(COUNTER)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        state.pop(prefix + COUNTER, None)
        nn.Module._load_from_state_dict(self, state, prefix, *args)
        self.num_batches_tracked = self.weight.new_zeros((), dtype=torch.long)


class ConvNormRelu(nn.Module):
    """A convolution with no bias, BatchNorm and ReLU. A call may add a residual to that."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = ReflectConv2d(inputs, outputs, kernel, stride)
        self.norm = BatchNorm(outputs)

    def forward(
        self, x: Tensor | Activation, residual: Tensor | Activation | None = None
    ) -> Activation:
        return ops.conv_norm_relu(x, self.conv, self.norm, residual)


class Upsample(nn.Module):
    """A transposed convolution to twice the size, BatchNorm and ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose2d(
            inputs, outputs, kernel_size=3, stride=2, padding=1, output_padding=1
        )
        self.conv.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.norm = BatchNorm(outputs)

    def forward(self, x: Tensor | Activation) -> Activation:
        return ops.conv_norm_relu(x, self.conv, self.norm)


def evaluating(module: Module) -> Module:
    """A view of `module` in evaluation mode, with the same tensors and hooks.

    Switching the module itself would disturb any other thread that uses it.
    """
    view = object.__new__(type(module))
    vars(view).update(vars(module), training=False, _compiled_call_impl=None)
    view._modules = {
        name: None if child is None else evaluating(child)
        for name, child in module._modules.items()
    }
    return view

"""The convolution and the normalisation that every part of the generator is made of."""

from typing import Any

import torch
from torch import Tensor, nn

from uffc_fast import ops
from uffc_fast.ops import Activation


class Conv(nn.Conv2d):
    """Reflect-padded. A bias is left to the caller, who can fold it into the next operation."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = False
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, kernel // 2, 1, 1, bias, "reflect")
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor | Activation) -> Tensor:
        return ops.convolve(x, self.weight, self.stride[0])


class BatchNorm(nn.BatchNorm2d):
    """Without the batch counter, which a fixed momentum never reads."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.num_batches_tracked = None

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        nn.Module._load_from_state_dict(self, *args, **kwargs)


class ConvNormRelu(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, kernel, stride)
        self.norm = BatchNorm(outputs)

    def forward(self, x: Tensor | Activation, residual: Tensor | None = None) -> Activation:
        return ops.norm_relu(self.conv(x), self.norm, residual)


class Upsample(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, output_padding=1)
        self.conv.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.norm = BatchNorm(outputs)

    def forward(self, x: Tensor | Activation) -> Activation:
        y = ops.convolve(x, self.conv.weight, transposed=True)
        return ops.norm_relu(y, self.norm, offset=self.conv.bias)

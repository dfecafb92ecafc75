"""The residual blocks of the generator's body."""

from torch import Tensor, nn

from uffc_fast import ops
from uffc_fast.models.config import STRIDE, ModelConfig
from uffc_fast.models.layers import BatchNorm, Conv, ConvNormRelu
from uffc_fast.models.units import FourierUnit, UnbiasedFourierUnit
from uffc_fast.ops import Activation


def streams(config: ModelConfig) -> list[int]:
    """The widths of the body's local and global tensors; the spatial baseline has one."""
    width = config.width
    return [STRIDE * width] if config.unit == "spatial" else [2 * width, 6 * width]


def _unit(channels: int, config: ModelConfig) -> nn.Module:
    if config.unit != "uffc":
        return FourierUnit(channels, 3 if config.unit == "inflated-ffc" else 1)
    assert config.position_size is not None
    return UnbiasedFourierUnit(
        channels,
        config.position_size,
        config.range_kernel,
        range_transform=config.range_transform,
        position_map=config.position_map,
        dynamic_skip=config.dynamic_skip,
        adaclip=config.adaclip,
    )


class FourierLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        local, global_ = self.widths = streams(config)
        self.from_local = Conv(local, local + global_, 3)  # to local and to global, as one
        self.global_to_local = Conv(global_, local, 3)
        self.reduce = ConvNormRelu(global_, global_ // 2, 1)
        self.unit = _unit(global_ // 2, config)
        self.expand = Conv(global_ // 2, global_, 1)
        self.local_norm = BatchNorm(local)
        self.global_norm = BatchNorm(global_)

    def forward(
        self,
        local: Tensor | Activation,
        global_: Tensor | Activation,
        skips: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> tuple[Activation, Activation]:
        to_local, to_global = ops.convolve(local, self.from_local).split(self.widths, dim=1)
        h = self.reduce(global_).value
        to_local = ops.convolve(global_, self.global_to_local, plus=to_local)
        new_local = ops.norm_relu(to_local, self.local_norm, skips[0])
        to_global = ops.convolve(h + self.unit(h), self.expand, plus=to_global)
        return new_local, ops.norm_relu(to_global, self.global_norm, skips[1])


class FourierBlock(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.first = FourierLayer(config)
        self.second = FourierLayer(config)

    def forward(self, local: Tensor, global_: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.value for x in self.second(*self.first(local, global_), (local, global_)))


class SpatialBlock(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        (width,) = streams(config)
        self.first = ConvNormRelu(width, width, 3)
        self.second = ConvNormRelu(width, width, 3)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return (self.second(self.first(x), x).value,)

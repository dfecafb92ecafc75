"""The residual blocks of the generator's body."""

from torch import Tensor, nn

from uffc_fast import ops
from uffc_fast.models.config import STRIDE, ModelConfig
from uffc_fast.models.layers import BatchNorm, ConvNormRelu, ReflectConv2d
from uffc_fast.models.units import FourierUnit, UnbiasedFourierUnit
from uffc_fast.ops import Activation
from uffc_fast.ops.dispatch import is_unmodified, uses_reference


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
        adaclip=config.adaclip and config.adaclip_share,
        keep_layout=False,
    )


def _plus_input(unit: nn.Module, given: Activation, lean: bool) -> Tensor:
    """x + unit(x). A unit that has been hooked or replaced is called."""
    x = given.value
    if not uses_reference():
        if isinstance(unit, UnbiasedFourierUnit) and is_unmodified(unit, UnbiasedFourierUnit):
            return unit.plus_input(x, given.origin if lean else None)
        if isinstance(unit, FourierUnit) and is_unmodified(unit, FourierUnit):
            return unit.plus_input(x)
    return x + unit(x)


class FourierLayer(nn.Module):
    """LaMa's FFC layer: a local and a global stream, with a Fourier unit on the global one."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        local, global_ = self.widths = streams(config)
        self.from_local = ReflectConv2d(local, local + global_, 3)  # to local and to global, as one
        self.global_to_local = ReflectConv2d(global_, local, 3)
        self.reduce = ConvNormRelu(global_, global_ // 2, 1)
        self.unit = _unit(global_ // 2, config)
        self.expand = ReflectConv2d(global_ // 2, global_, 1)
        self.local_norm = BatchNorm(local)
        self.global_norm = BatchNorm(global_)

    def forward(
        self,
        local: Tensor | Activation,
        global_: Tensor | Activation,
        local_residual: Activation | None = None,
        global_residual: Activation | None = None,
        lean: bool = False,
    ) -> tuple[Activation, Activation]:
        """The new local and global streams, each plus its residual.

        With `lean`, an unbiased unit makes its spectrum again in the backward pass.
        """
        reduced = self.reduce(global_)
        new_local, to_global = ops.pair_norm_relu(
            local,
            self.from_local,
            global_,
            self.global_to_local,
            self.local_norm,
            local_residual,
            self.widths,
        )
        mixed = _plus_input(self.unit, reduced, lean)
        new_global = ops.conv_norm_relu(
            mixed, self.expand, self.global_norm, global_residual, plus=to_global
        )
        return new_local, new_global


class FourierBlock(nn.Module):
    """Two `FourierLayer`s and a residual, from the two streams to the two streams."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.first = FourierLayer(config)
        self.second = FourierLayer(config)

    def forward(
        self, local: Tensor | Activation, global_: Tensor | Activation, lean: bool = False
    ) -> tuple[Tensor | Activation, ...]:
        """With `lean` the backward pass rebuilds the spectra, and every other block's input.

        For that, a block that was given tensors returns `Activation`s, and the next one tensors.
        """
        inputs = [x if isinstance(x, Activation) else Activation(x) for x in (local, global_)]
        if lean:
            outputs = self.second(*self.first(*inputs, lean=True), *inputs, lean=True)
        else:
            outputs = self.second(*self.first(*inputs), *inputs)
        if lean and isinstance(local, Tensor):
            return outputs
        return tuple(output.value for output in outputs)


def can_be_lean(block: nn.Module) -> bool:
    """Whether `block` is a `FourierBlock` whose `lean` way no hook or wrapper would see."""
    if not (isinstance(block, FourierBlock) and is_unmodified(block, FourierBlock)):
        return False
    return all(is_unmodified(layer, FourierLayer) for layer in (block.first, block.second))


class SpatialBlock(nn.Module):
    """The baseline with no Fourier unit: two 3x3 convolutions and a residual, on one stream."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        (width,) = streams(config)
        self.first = ConvNormRelu(width, width, 3)
        self.second = ConvNormRelu(width, width, 3)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        shared = Activation(x)
        hidden = self.first(shared)
        return (self.second(hidden, residual=shared).value,)

"""LaMa's Fourier unit as a UFFC unit that computes the same.

A layer of LaMa computes expand(r + u), where u is its unit's output for r. Give the UFFC unit
ε·r, let its range transform be LaMa's convolution, BatchNorm and ReLU, and its inverse transform
(1 + λ) / (1 - λ) times the identity. With the skip λ it returns ε·(λ·r + (1 + λ)·u), so the sum is
ε·(1 + λ)·(r + u), and `expand` divides that factor out. Only AdaClip has no counterpart in LaMa.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F

from uffc_fast.models.blocks import FourierLayer
from uffc_fast.models.config import ModelConfig
from uffc_fast.models.generator import Generator
from uffc_fast.models.units import FourierUnit
from uffc_fast.ops.batchnorm import folded
from uffc_fast.weights.tensors import State

UNIT_SCALE = 0.1  # ε. AdaClip's margin does not shrink with it, so its bounds seldom bite.


def can_convert(old: ModelConfig, new: ModelConfig) -> bool:
    """Whether the units of `new` are UFFC ones that can hold the LaMa units of `old`."""
    kernel = {"ffc": 1, "inflated-ffc": 3}.get(old.unit)
    has_room = kernel is not None and kernel <= _range_kernel(new)
    return new.unit == "uffc" and has_room and new.position_map  # the map carries the bias


def as_converted(config: ModelConfig) -> ModelConfig:
    """`config`, for a model whose units have just been converted: scaled, and without AdaClip."""
    return replace(config, unit_scale=UNIT_SCALE, adaclip_share=0.0 if config.adaclip else 1.0)


def expand_scale(config: ModelConfig) -> float:
    """What conversion multiplies the convolution after each unit by."""
    return 1 / (config.unit_scale * (1 + _skip(config)))


def _skip(config: ModelConfig) -> float:
    return 0.5 if config.dynamic_skip else 0.0


def _range_kernel(config: ModelConfig) -> int:
    return config.range_kernel if config.range_transform else 1


def _unit_state(unit: FourierUnit, config: ModelConfig) -> State:
    assert config.position_size is not None
    weight = unit.conv.weight
    scale, bias = folded(unit.norm, offset=None)
    kernel, channels = _range_kernel(config), len(weight)

    def widened(taps: torch.Tensor, side: int) -> torch.Tensor:
        return F.pad(taps, [(side - taps.shape[-1]) // 2] * 4)

    of_spectrum = widened(weight * scale.view(-1, 1, 1, 1), kernel)
    of_map = widened(config.unit_scale * bias.view(-1, 1, 1, 1), kernel)
    height, width = config.position_size
    state = {
        "position": weight.new_ones(height, width // 2 + 1),
        "range_weight": torch.cat((of_spectrum, of_map), dim=1),
    }
    gain = (1 + _skip(config)) / (1 - _skip(config))
    if config.range_transform:
        identity = torch.eye(channels, channels + 1).to(weight)
        state["inverse_weight"] = widened(gain * identity[..., None, None], 3)
    else:  # a positive factor passes through the ReLU
        state["range_weight"] *= gain
    if config.dynamic_skip:
        state["skip_logit"] = weight.new_tensor(_skip(config)).logit()
    return state


@torch.no_grad()
def converted_state(source: Generator, config: ModelConfig) -> State:
    """The state dict of `source`, for the generator of `config`. `source` is not changed.

    Args:
        source: a generator with LaMa's units.
        config: a new generator's, which passes `can_convert` and came from `as_converted`.
    """
    state = {key: t for key, t in source.state_dict().items() if ".unit." not in key}
    factors = {
        "reduce.norm.weight": config.unit_scale,
        "reduce.norm.bias": config.unit_scale,
        "expand.weight": expand_scale(config),
    }
    for name, layer in source.named_modules():
        if isinstance(layer, FourierLayer):
            assert isinstance(layer.unit, FourierUnit)
            state |= {f"{name}.unit.{k}": t for k, t in _unit_state(layer.unit, config).items()}
            state |= {f"{name}.{k}": state[f"{name}.{k}"] * f for k, f in factors.items()}
    return state

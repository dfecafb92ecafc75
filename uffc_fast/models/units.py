"""The two Fourier units: UFFC (Chu et al., ICCV 2023) and LaMa's (Suvorov et al., WACV 2022)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from uffc_fast import ops
from uffc_fast.errors import InputError
from uffc_fast.models.drop_in import also_lamas_call, in_layout_of, warn_of_lamas_weights
from uffc_fast.models.layers import BatchNorm, ReflectConv2d

# Our parameter names, and the UFFC authors'.
ORIGINAL_KEYS = {
    "position": "locMap",
    "range_weight": "conv_layer_down55.weight",
    "inverse_weight": "conv_layer_down55_shift.weight",
    "skip_logit": "lambda_base",
}


class UnbiasedFourierUnit(nn.Module):
    """[B, C, H, W] -> the same, for any H >= 3 and W >= 4.

    It may also be called as LaMa's unit is, `(in_channels, out_channels, groups, ...)`, and it
    loads the UFFC authors' state dict as well as its own.

    Args:
        channels: C.
        size: the height and width that the position map is stored for. It is resampled for others.
        range_kernel: the side of the range transform: 3 as in the paper, or 1 as in its code.
        range_transform, position_map, dynamic_skip, adaclip: the paper's ablations. `adaclip` may
            also be a share between 0 and 1, to ease it in.
        keep_layout: answer in the input's memory layout, by a copy if the back end's is another.

    Raises:
        InputError: a size is out of range, here or in a call.
    """

    @also_lamas_call
    def __init__(
        self,
        channels: int,
        size: tuple[int, int] = (32, 32),
        range_kernel: int = 3,
        *,
        range_transform: bool = True,
        position_map: bool = True,
        dynamic_skip: bool = True,
        adaclip: float = True,
        keep_layout: bool = True,
    ) -> None:
        super().__init__()
        height, width = size
        if channels < 1 or range_kernel not in (1, 3) or height < 3 or width < 4:
            raise InputError(
                "the unit needs channels >= 1, size >= (3, 4) and range_kernel 1 or 3, "
                f"not {channels}, {size} and {range_kernel}"
            )

        def new_weight(kernel: int) -> Tensor:
            return ReflectConv2d(2 * channels + position_map, 2 * channels, kernel).weight

        self.position = nn.Parameter(torch.rand(height, width // 2 + 1)) if position_map else None
        self.range_weight = new_weight(range_kernel if range_transform else 1)
        self.inverse_weight = new_weight(3) if range_transform else None
        self.skip_logit = nn.Parameter(torch.zeros(())) if dynamic_skip else None
        self.adaclip, self.keep_layout = adaclip, keep_layout

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        warn_of_lamas_weights(state, prefix)
        if prefix + ORIGINAL_KEYS["range_weight"] in state:
            for ours, theirs in ORIGINAL_KEYS.items():
                if prefix + theirs in state:
                    state[prefix + ours] = state.pop(prefix + theirs)
            for key in [key for key in state if key.startswith(f"{prefix}norm.")]:
                del state[key]  # the authors' unit has a BatchNorm that it never calls
        super()._load_from_state_dict(state, prefix, *args)

    @classmethod
    def from_original(cls, state_dict: Mapping[str, Tensor]) -> "UnbiasedFourierUnit":
        """The unit of the authors' state dict, in its type and on its device.

        Raises:
            InputError: a tensor is missing, or they do not fit together.
        """
        if missing := [key for key in ORIGINAL_KEYS.values() if key not in state_dict]:
            raise InputError(f"not a UFFC unit's state dict: it lacks {', '.join(missing)}")
        state = {ours: state_dict[theirs] for ours, theirs in ORIGINAL_KEYS.items()}
        try:
            rows, columns = state["position"].shape
            weight = state["range_weight"]
            size = (rows, 2 * columns - 2)
            unit = cls(len(weight) // 2, size, range_kernel=weight.shape[-1]).to(weight)
            unit.load_state_dict(state)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"the unit's tensors do not fit together: {error}") from error
        return unit

    def weights(self) -> ops.UnitWeights:
        """The parameters, as the operations take them."""
        return ops.UnitWeights(
            position=self.position,
            range_weight=self.range_weight,
            inverse_weight=self.inverse_weight,
            skip_logit=self.skip_logit,
        )

    def forward(self, x: Tensor) -> Tensor:
        out = ops.unbiased_unit(x, self.weights(), self.adaclip)
        return in_layout_of(x, out) if self.keep_layout else out

    def plus_input(self, x: Tensor, origin: ops.Origin | None = None) -> Tensor:
        """x + self(x), with no pass for the sum, and without calling any hook.

        Given the `origin` of `x`, it keeps no spectrum for the backward pass.
        """
        return ops.unbiased_unit(x, self.weights(), self.adaclip, residual=True, origin=origin)


class FourierUnit(nn.Module):
    """LaMa's unit in our generator; with `kernel` 3, the UFFC paper's inflated one."""

    def __init__(self, channels: int, kernel: int = 1) -> None:
        super().__init__()
        self.conv = ReflectConv2d(2 * channels, 2 * channels, kernel)
        self.norm = BatchNorm(2 * channels)

    def forward(self, x: Tensor) -> Tensor:
        return ops.ffc_unit(x, self.conv, self.norm)

    def plus_input(self, x: Tensor) -> Tensor:
        """x + self(x), with no pass for the sum, and without calling any hook."""
        return ops.ffc_unit(x, self.conv, self.norm, residual=True)

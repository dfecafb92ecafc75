"""What lets a unit stand in LaMa's own code: its constructor call, its keys and its layouts."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uffc_fast import ops
from uffc_fast.errors import InputError


class LamaCall(NamedTuple):
    """The arguments of `FourierUnit` in LaMa's code, in their order and with their defaults."""

    in_channels: int
    out_channels: int
    groups: int = 1
    spatial_scale_factor: float | None = None
    spatial_scale_mode: str = "bilinear"
    spectral_pos_encoding: bool = False
    use_se: bool = False
    se_kwargs: dict[str, Any] | None = None
    ffc3d: bool = False
    fft_norm: str = "ortho"

    def check(self, *also_fixed: str) -> None:
        """Raise `InputError` for an option that would change what the unit computes."""
        fixed = ("spatial_scale_factor", "spectral_pos_encoding", "use_se", "ffc3d", "fft_norm")
        for name in (*fixed, *also_fixed):
            given, default = getattr(self, name), self._field_defaults[name]
            if given != default:
                raise InputError(f"this unit has only {name}={default!r}, not {given!r}")


def also_lamas_call(init: Callable[..., None]) -> Callable[..., None]:
    """Let the UFFC unit's `__init__` be called as LaMa's is, which its `out_channels` shows.

    That is also the call of the UFFC authors' unit, so it gives theirs: `range_kernel` is 1.
    """
    own_names = inspect.signature(init).parameters

    @functools.wraps(init)
    def either(unit: nn.Module, *args: Any, **kwargs: Any) -> None:
        if not ("out_channels" in kwargs or (len(args) > 1 and isinstance(args[1], int))):
            return init(unit, *args, **kwargs)
        own = {name: kwargs.pop(name) for name in own_names if name in kwargs}
        call = LamaCall(*args, **kwargs)
        call.check("groups")
        if call.in_channels != call.out_channels:
            raise InputError(
                "the unit's skip needs out_channels equal to in_channels, "
                f"not {call.out_channels} and {call.in_channels}"
            )
        return init(unit, call.in_channels, **{"range_kernel": 1} | own)

    return either


def warn_of_lamas_weights(state: Mapping[str, Tensor], prefix: str) -> None:
    """For the UFFC unit, which cannot take them. With `strict=False` nothing else would say so."""
    if f"{prefix}conv_layer.weight" in state:
        warnings.warn(
            "these are the weights of LaMa's Fourier unit; UnbiasedFourierUnit is another "
            "function, and keeps the weights that it had. uf.FourierUnit loads them, and "
            "`uffc train --init MODEL --preset uffc` converts a whole LaMa model to UFFC",
            stacklevel=1,  # so that it is shown once, however many units there are
        )


def in_layout_of(x: Tensor, out: Tensor) -> Tensor:
    """`out`, channels-last if `x` is or is cut from such a tensor, and otherwise contiguous."""
    is_last = x.stride(1) == 1 and not x.is_contiguous()
    return out.contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)


class FourierUnit(nn.Module):
    """LaMa's unit, with its arguments (see `LamaCall`), its layers and its state dict.

    It takes [B, in_channels, H, W], and answers in the same type and memory layout. Our own
    generator has `units.FourierUnit` instead, under the names that our files store.

    Raises:
        InputError: an option that it lacks is asked for, or a call has the wrong shape.
    """

    def __init__(self, in_channels: int, out_channels: int, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        call = LamaCall(in_channels, out_channels, *args, **kwargs)
        call.check()
        self.in_channels, self.groups = in_channels, call.groups
        self.conv_layer = nn.Conv2d(
            2 * in_channels, 2 * out_channels, 1, groups=call.groups, bias=False
        )
        # The same bytes, with the strides that its gradient has, which DDP compares.
        self.conv_layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.bn = nn.BatchNorm2d(2 * out_channels)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 4 or x.shape[1] != self.in_channels:
            raise InputError(f"the unit takes [B, {self.in_channels}, H, W], not {list(x.shape)}")
        # The fast path does not count batches, and `bn` does when it is called: set, not add.
        counter = getattr(self.bn, "num_batches_tracked", None) if self.bn.training else None
        counted = None if counter is None else counter + 1
        out = ops.ffc_unit(x, self.conv_layer, self.bn)
        if counter is not None:
            counter.copy_(counted)
        return in_layout_of(x, out)

"""What a generator is, as stored in its file, and the named architectures."""

from dataclasses import dataclass, replace
from typing import Literal

from uffc_fast.errors import InputError
from uffc_fast.hardware import Precision
from uffc_fast.settings import check_ranges, suggestion

STRIDE = 8  # of the bottleneck
MIN_SIDE = 32
MAX_SIDE = 8192


@dataclass(frozen=True)
class ModelConfig:
    unit: Literal["uffc", "ffc", "inflated-ffc", "spatial"] = "uffc"
    width: int = 64
    blocks: int = 9
    range_kernel: int = 3
    # The paper's five ablations.
    range_transform: bool = True
    position_map: bool = True
    dynamic_skip: bool = True
    adaclip: bool = True
    equalize: bool = True
    # How it was last trained, which sets the defaults for inference.
    size: int = 256
    precision: Precision = "float32"
    # The bottleneck at which the position maps are stored; by default, that of `size`.
    position_size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        check_ranges(self, width=(1, 512), blocks=(1, 64), size=(MIN_SIDE, MAX_SIDE))
        if self.size % STRIDE:
            raise InputError(f"size must be a multiple of {STRIDE}, not {self.size}")
        if self.range_kernel not in (1, 3):
            raise InputError(f"range_kernel must be 1 or 3, not {self.range_kernel}")


_LAMA = ModelConfig(unit="ffc", equalize=False)
_TINY = ModelConfig(width=16, blocks=3, size=128)
PRESETS = {
    "uffc": ModelConfig(),
    "big-uffc": ModelConfig(blocks=18),
    "lama": _LAMA,
    "big-lama": replace(_LAMA, blocks=18),
    "tiny": _TINY,
    "tiny-lama": replace(_TINY, unit="ffc"),
}


def preset(name: str) -> ModelConfig:
    if name not in PRESETS:
        raise InputError(
            f"unknown preset {name!r}; {suggestion(name, PRESETS)} There are {', '.join(PRESETS)}"
        )
    return PRESETS[name]

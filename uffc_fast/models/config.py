"""What a generator is, as stored in its file, and the named architectures."""

from dataclasses import dataclass, replace
from typing import Literal

from uffc_fast.errors import InputError
from uffc_fast.hardware import Precision
from uffc_fast.settings import check_ranges, suggestion

STRIDE = 8  # of the bottleneck
MIN_SIDE = 32
MAX_SIDE = 8192
MAE = "facebook/vit-mae-base"
CONVERSION = ("unit_scale", "adaclip_share")  # the fields that only conversion sets


@dataclass(frozen=True)
class ModelConfig:
    """The `model` settings of docs/settings.md. A value out of range raises `InputError`."""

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
    # Priors from a masked autoencoder.
    prior_features: bool = False
    prior_attention: int = 0  # how many of the decoder's layers to average
    mae: str = MAE
    mae_width: int = 512  # of its decoder
    mae_digest: str = ""  # of its weights; empty until the model has been given one
    # How it was last trained, which sets the defaults for inference.
    size: int = 256
    precision: Precision = "float32"
    # Of a model that was converted from LaMa's units; see weights/conversion.py.
    unit_scale: float = 1.0  # what each unit's input was multiplied by
    adaclip_share: float = 1.0  # how much of AdaClip has been eased in
    # The bottleneck at which the position maps are stored; by default, that of `size`.
    position_size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        check_ranges(self, width=(1, 512), blocks=(1, 64), size=(MIN_SIDE, MAX_SIDE))
        check_ranges(self, prior_attention=(0, 64), mae_width=(1, 8192))
        check_ranges(self, unit_scale=(1e-6, 1), adaclip_share=(0, 1))
        if self.size % STRIDE:
            raise InputError(f"size must be a multiple of {STRIDE}, not {self.size}")
        if self.range_kernel not in (1, 3):
            raise InputError(f"range_kernel must be 1 or 3, not {self.range_kernel}")

    def has_units_of(self, other: "ModelConfig") -> bool:
        """Whether the units of both are of one kind, so that their weights carry over."""
        return (self.unit, self.range_kernel) == (other.unit, other.range_kernel)

    @property
    def has_priors(self) -> bool:
        """Whether the generator needs an MAE."""
        return self.prior_features or self.prior_attention > 0


_LAMA = ModelConfig(unit="ffc", equalize=False)
_TINY = ModelConfig(width=16, blocks=3, size=128)
PRESETS = {
    "uffc": ModelConfig(),
    "big-uffc": ModelConfig(blocks=18),
    "lama": _LAMA,
    "big-lama": replace(_LAMA, blocks=18),
    "tiny": _TINY,
    "tiny-lama": replace(_TINY, unit="ffc"),
    "far": replace(_LAMA, prior_features=True, prior_attention=8),
    "uffc-far": ModelConfig(prior_features=True, prior_attention=8),
}


def preset(name: str) -> ModelConfig:
    """The architecture of that name. Raises `InputError` if there is none."""
    if name not in PRESETS:
        raise InputError(
            f"unknown preset {name!r}; {suggestion(name, PRESETS)} There are {', '.join(PRESETS)}"
        )
    return PRESETS[name]

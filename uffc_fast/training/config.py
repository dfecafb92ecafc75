"""Every setting of a run, and the presets' recipes. docs/settings.md explains each key."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from uffc_fast.data.crops import Augmentation
from uffc_fast.data.masks import MaskKind
from uffc_fast.errors import InputError
from uffc_fast.models import config as models
from uffc_fast.models.config import MAE, MAX_SIDE, MIN_SIDE, STRIDE, ModelConfig
from uffc_fast.settings import check_ranges
from uffc_fast.weights.pretrained import RESNET

_MANY = 1e9
TERMS = (
    *("adversarial", "feature_matching", "l1", "l1_known", "frequency", "wavelet", "grain"),
    *("resnet", "mae", "self_perceptual"),
)


@dataclass(frozen=True)
class LossConfig:
    """The terms' weights and options. Raises `InputError` for one that is out of range."""

    adversarial: float = 0.0
    feature_matching: float = 0.0
    l1: float = 0.0
    l1_known: float = 0.0
    frequency: float = 0.0
    wavelet: float = 0.0
    grain: float = 0.0
    resnet: float = 0.0
    mae: float = 0.0
    self_perceptual: float = 0.0
    self_perceptual_start: int | None = None  # halfway
    feature_distance: Literal["squared", "l1"] = "squared"
    r1: float = 0.001
    r1_every: int = 16
    resnet_weights: str = RESNET
    mae_weights: str = MAE

    def __post_init__(self) -> None:
        check_ranges(self, self_perceptual_start=(0, _MANY))
        check_ranges(self, r1_every=(1, _MANY), **dict.fromkeys((*TERMS, "r1"), (0, _MANY)))

    @property
    def needs_discriminator(self) -> bool:
        """Whether any term in use comes from the discriminator."""
        return bool(self.adversarial or self.feature_matching)


@dataclass(frozen=True)
class TrainConfig:
    """The settings of a run. Raises `InputError` for one that is out of range."""

    preset: str = "uffc"
    size: int = 256
    batch: int = 10  # for each process
    steps: int = 1_000_000
    seed: int = 0

    lr: float = 1e-3
    # A schedule that is None follows `steps`; see `schedule.scheduled`.
    warmup: int | None = None
    max_warmup: int = 0
    decay_steps: int | None = 0
    clip: float = 1.0
    average: float = 0.998
    freeze_norm: bool = False
    gentle_start: bool = False
    outer_tap_rate: float = 1.0
    discriminator_lr: float = 1e-4
    discriminator_width: int = 64
    discriminator_warmup: int | None = 0

    masks: MaskKind = "uffc"
    mask_folder: str | None = None
    invert_masks: bool = False
    large_holes: bool = False
    min_size: int | None = None
    size_cycle: int = 1024
    val: str | None = None
    val_images: int = 64
    workers: int | None = None

    log_every: int = 10
    val_every: int = 1000
    checkpoint_every: int = 1000

    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    backend: Literal["auto", "reference", "torch", "triton", "cuda"] = "auto"
    memory: float | None = None  # GiB
    cuda_graphs: bool = True

    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    augment: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        counts = ("steps", "size_cycle", "log_every", "val_every", "checkpoint_every")
        amounts = ("warmup", "max_warmup", "decay_steps", "discriminator_warmup")
        check_ranges(
            self, **dict.fromkeys(counts, (1, _MANY)), **dict.fromkeys(amounts, (0, _MANY))
        )
        check_ranges(self, size=(MIN_SIDE, MAX_SIDE), min_size=(MIN_SIDE, self.size))
        check_ranges(self, batch=(1, 4096), seed=(0, 2**32), val_images=(1, 4096), workers=(0, 256))
        check_ranges(
            self, lr=(0, 1), discriminator_lr=(0, 1), average=(0, 0.999999), outer_tap_rate=(0, 1)
        )
        check_ranges(self, clip=(1e-9, _MANY), discriminator_width=(1, 512), memory=(1e-3, 1e6))
        if self.size % STRIDE:
            raise InputError(f"size must be a multiple of {STRIDE}, not {self.size}")


_LAMA_LOSS = LossConfig(adversarial=10, feature_matching=100, l1_known=10, resnet=30)
_UFFC_LOSS = replace(
    _LAMA_LOSS, l1_known=0, l1=10, frequency=10, wavelet=10, mae=1, self_perceptual=1
)
_UFFC: dict[str, Any] = {"loss": _UFFC_LOSS}
_LAMA: dict[str, Any] = {"loss": _LAMA_LOSS, "masks": "lama"}
_TINY: dict[str, Any] = {
    "loss": LossConfig(l1=10),
    "masks": "mixed",
    "batch": 8,
    "steps": 1200,
    "lr": 7e-3,
    "gentle_start": True,
    "outer_tap_rate": 0.1,
    "max_warmup": 50,
    "decay_steps": None,
    "average": 0.99,
    "val_every": 200,
    "checkpoint_every": 200,
    "discriminator_width": 16,
}
_RECIPES = {
    "uffc": _UFFC,
    "big-uffc": _UFFC,
    "lama": _LAMA,
    "big-lama": _LAMA,
    "tiny": _TINY,
    "tiny-lama": _TINY,
    "far": {"loss": replace(_LAMA_LOSS, feature_distance="l1"), "masks": "mixed"},
    "uffc-far": _UFFC,
}


def preset(name: str) -> TrainConfig:
    """The architecture and recipe called `name`. Raises `InputError` if there is none."""
    model = models.preset(name)
    return TrainConfig(preset=name, model=model, size=model.size, **_RECIPES[name])

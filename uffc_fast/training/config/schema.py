"""Every setting of a run. docs/settings.md explains each key."""

from dataclasses import dataclass, field, fields
from typing import Literal

from uffc_fast.data.crops import Augmentation
from uffc_fast.data.masks import MaskKind
from uffc_fast.errors import InputError
from uffc_fast.hardware import Precision
from uffc_fast.models.config import MAE, MAX_SIDE, MIN_SIDE, STRIDE, ModelConfig
from uffc_fast.settings import check_ranges
from uffc_fast.weights.pretrained import RESNET

_MANY = 1e9
_AT_LEAST_0 = (0, _MANY)
_AT_LEAST_1 = (1, _MANY)


@dataclass(frozen=True)
class LossWeights:
    """The terms of the generator's loss. One of weight 0 is not computed."""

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


TERMS = tuple(term.name for term in fields(LossWeights))


@dataclass(frozen=True)
class LossConfig(LossWeights):
    """The terms' weights and options. Raises `InputError` for one that is out of range."""

    self_perceptual_start: int | None = None  # halfway
    feature_distance: Literal["squared", "l1"] = "squared"
    r1: float = 0.001
    r1_every: int = 16
    resnet_weights: str = RESNET
    mae_weights: str = MAE

    def __post_init__(self) -> None:
        check_ranges(self, self_perceptual_start=_AT_LEAST_0, r1_every=_AT_LEAST_1)
        check_ranges(self, **dict.fromkeys(TERMS, _AT_LEAST_0), r1=_AT_LEAST_0)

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
    average: float = 0.998  # the EMA's decay
    freeze_norm: bool = False
    gentle_start: bool = False
    outer_tap_rate: float = 1.0
    adaclip_warmup: int = 500  # for a model that has only a share of AdaClip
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
    precision: Literal["auto", Precision] = "auto"
    backend: Literal["auto", "reference", "torch", "triton", "cuda"] = "auto"
    memory: float | None = None  # GiB
    cuda_graphs: bool = True

    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    augment: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        check_ranges(
            self,
            steps=_AT_LEAST_1,
            size_cycle=_AT_LEAST_1,
            log_every=_AT_LEAST_1,
            val_every=_AT_LEAST_1,
            checkpoint_every=_AT_LEAST_1,
            warmup=_AT_LEAST_0,
            adaclip_warmup=_AT_LEAST_0,
            max_warmup=_AT_LEAST_0,
            decay_steps=_AT_LEAST_0,
            discriminator_warmup=_AT_LEAST_0,
            size=(MIN_SIDE, MAX_SIDE),
            min_size=(MIN_SIDE, self.size),
            batch=(1, 4096),
            seed=(0, 2**32),
            val_images=(1, 4096),
            workers=(0, 256),
            lr=(0, 1),
            discriminator_lr=(0, 1),
            average=(0, 0.999999),
            outer_tap_rate=(0, 1),
            clip=(1e-9, _MANY),
            discriminator_width=(1, 512),
            memory=(1e-3, 1e6),
        )
        if self.size % STRIDE:
            raise InputError(f"size must be a multiple of {STRIDE}, not {self.size}")

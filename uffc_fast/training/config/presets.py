"""The recipe that each preset's architecture is trained with."""

from dataclasses import replace

from uffc_fast.models import config as models
from uffc_fast.training.config.schema import LossConfig, TrainConfig

_LAMA_LOSS = LossConfig(adversarial=10, feature_matching=100, l1_known=10, resnet=30)
_UFFC_LOSS = replace(
    _LAMA_LOSS, l1_known=0, l1=10, frequency=10, wavelet=10, mae=1, self_perceptual=1
)

_UFFC = TrainConfig(loss=_UFFC_LOSS)
_LAMA = TrainConfig(loss=_LAMA_LOSS, masks="lama")
_FAR = TrainConfig(loss=replace(_LAMA_LOSS, feature_distance="l1"), masks="mixed")
_TINY = TrainConfig(
    loss=LossConfig(l1=10),
    masks="mixed",
    batch=8,
    steps=1200,
    lr=7e-3,
    gentle_start=True,
    outer_tap_rate=0.1,
    max_warmup=50,
    decay_steps=None,
    average=0.99,
    val_every=200,
    checkpoint_every=200,
    discriminator_width=16,
)
_RECIPES = {
    "uffc": _UFFC,
    "big-uffc": _UFFC,
    "lama": _LAMA,
    "big-lama": _LAMA,
    "tiny": _TINY,
    "tiny-lama": _TINY,
    "far": _FAR,
    "uffc-far": _UFFC,
}


def preset(name: str) -> TrainConfig:
    """The architecture and recipe called `name`.

    Raises:
        InputError: there is no such preset.
    """
    model = models.preset(name)
    return replace(_RECIPES[name], preset=name, model=model, size=model.size)

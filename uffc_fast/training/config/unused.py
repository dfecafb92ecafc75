"""Refusing a setting that was asked for and that the run would never read.

Only flags and keywords are held to this. A config file may hold anything, as a saved one does.
"""

from collections.abc import Iterable, Mapping

from uffc_fast.errors import InputError
from uffc_fast.settings import dotted
from uffc_fast.training.config.schema import TrainConfig

_OF_THE_UFFC_UNIT = (
    "model.range_kernel",
    "model.range_transform",
    "model.position_map",
    "model.dynamic_skip",
    "model.adaclip",
)
_NOT_FOR_THE_MAE = (
    "preset",
    "model.",
    "loss.",
    "discriminator_",
    "freeze_norm",
    "gentle_start",
    "outer_tap_rate",
    "backend",
    "cuda_graphs",
)


def _asked(overrides: Mapping[str, object]) -> list[str]:
    """The dotted keys that are given a value. Taking one away is never refused."""
    return [key for key, item in dotted(TrainConfig, overrides).items() if item is not None]


def _refuse(asked: Iterable[str], keys: Iterable[str], reason: str) -> None:
    if unused := sorted(set(asked) & set(keys)):
        raise InputError(f"{unused[0]} has no effect {reason}; leave it out")


def check(config: TrainConfig, overrides: Mapping[str, object]) -> None:
    """Raise `InputError` if one of `overrides` cannot change the run that `config` describes."""
    asked = _asked(overrides)
    if config.mask_folder:
        _refuse(asked, ["masks"], "with mask_folder")
    else:
        switched_on = [key for key in ("invert_masks", "large_holes") if getattr(config, key)]
        _refuse(asked, switched_on, "without mask_folder")
    if config.min_size is None:
        _refuse(asked, ["size_cycle"], "without min_size")
    if config.warmup is not None:
        _refuse(asked, ["max_warmup"], "when warmup is set")
    if not config.loss.needs_discriminator:
        reason = "without loss.adversarial or loss.feature_matching"
        _refuse(asked, ["discriminator_lr", "discriminator_warmup", "loss.r1"], reason)
    if not config.loss.feature_matching:
        _refuse(asked, ["loss.feature_distance"], "without loss.feature_matching")
    if config.model.unit != "uffc":
        _refuse(asked, _OF_THE_UFFC_UNIT, f"on the {config.model.unit} unit")
    if config.model.adaclip_share == 1:
        _refuse(asked, ["adaclip_warmup"], "on a model that is not being converted from LaMa's")
    if not config.model.has_priors:
        _refuse(asked, ["model.mae"], "on a model without priors")


def check_for_mae(config: TrainConfig, overrides: Mapping[str, object]) -> None:
    """Like `check`, for a run that trains the masked autoencoder."""
    asked = _asked(overrides)
    _refuse(asked, [key for key in asked if key.startswith(_NOT_FOR_THE_MAE)], "on train-mae")
    check(config, overrides)

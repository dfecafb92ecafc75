"""From a preset, a YAML file, overrides and perhaps a model to start from, to one config."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from uffc_fast.errors import InputError
from uffc_fast.files import atomic_write
from uffc_fast.models.config import PRESETS, ModelConfig
from uffc_fast.settings import dotted, read_yaml, updated
from uffc_fast.training import config as configs
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.schedule import scheduled

_log = logging.getLogger("uffc_fast")

CONFIG_VERSION = 2  # in version 1, which is read as it stands, no schedule is null
_DERIVED = ("size", "precision")  # of the model, from the run's own
_PATHS = ("val", "mask_folder", "loss.resnet_weights", "loss.mae_weights", "model.mae")
_PRIORS = ("prior_features", "prior_attention", "mae", "mae_width")
_FIXED = ("preset", "discriminator_width", "gentle_start", "model.")  # once a run has begun
_FINE_TUNING_RATE = 0.1
_SMALLEST_NORM_BATCH = 4


def requested(
    preset: str | None, file: str | Path | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """What the user set, as dotted keys with typed values."""
    content = read_yaml(Path(file)) if file else {}
    version = content.pop("format_version", "1")
    if version not in [str(known) for known in range(1, CONFIG_VERSION + 1)]:
        raise InputError(
            f"{file} has format version {version}; this release reads up to {CONFIG_VERSION}"
        )
    given = dotted(TrainConfig, content)
    given |= dotted(TrainConfig, {"preset": preset} if preset else {})
    given |= dotted(TrainConfig, overrides)
    for name in _DERIVED:
        if f"model.{name}" in given:
            raise InputError(f"model.{name} follows the run's own; did you mean {name!r}?")
    for key in _PATHS:  # so that a run resumes from any folder
        if given.get(key) and (path := Path(given[key]).expanduser()).exists():
            given[key] = str(path.resolve())
    return given


def _settled(base: TrainConfig, given: Mapping[str, Any]) -> TrainConfig:
    config = updated(base, given)
    return updated(config, {"model.size": config.size})


def from_scratch(given: Mapping[str, Any]) -> TrainConfig:
    """The preset in `given`, with the rest of `given`. Raises `InputError` for a bad value."""
    return _settled(configs.preset(given.get("preset", "uffc")), given)


def _nearest_preset(model: ModelConfig) -> str:
    def likeness(name: str) -> tuple[float, ...]:
        other = PRESETS[name]
        return (
            other.has_priors == model.has_priors,
            -abs(other.width - model.width),
            (other.unit == "uffc") == (model.unit == "uffc"),
            -abs(other.blocks - model.blocks),
        )

    return max(PRESETS, key=likeness)


def fine_tuning(given: Mapping[str, Any], model: ModelConfig, has_critic: bool) -> TrainConfig:
    """The file's architecture, plus what a named preset adds to it, with a gentle recipe."""
    base = configs.preset(given.get("preset") or _nearest_preset(model))
    if "preset" in given:
        wanted = base.model
        if wanted.unit == "uffc" != model.unit:
            model = replace(model, unit="uffc", equalize=wanted.equalize, position_size=None)
        if wanted.has_priors and not model.has_priors:
            model = replace(model, **{name: getattr(wanted, name) for name in _PRIORS})
    base = replace(
        base,
        model=model,
        size=model.size,
        steps=min(base.steps, 20_000),
        lr=base.lr * _FINE_TUNING_RATE,
        max_warmup=100,  # Adam's first steps move every weight by the full rate
        freeze_norm=given.get("batch", base.batch) < _SMALLEST_NORM_BATCH,
        discriminator_warmup=0 if has_critic else None,
    )
    return _settled(base, given)


def resumed(stored: Mapping[str, Any], given: Mapping[str, Any], step: int = 0) -> TrainConfig:
    """The `stored` settings of a run that stands at `step`, with the changes in `given`.

    Raises `InputError` for a change that resuming cannot make.
    """
    earlier = updated(TrainConfig(), stored)
    before = dotted(TrainConfig, asdict(earlier))
    changes = {key: item for key, item in given.items() if before[key] != item}
    if changes.get("model.position_size") is None:  # null asks for the size that it was given
        changes.pop("model.position_size", None)
    for key, item in changes.items():
        # An MAE may move: its digest says whether it is the same one.
        if key.startswith(_FIXED) and key != "model.mae":
            raise InputError(
                f"this run has {key} = {before[key]}, and resuming cannot make it {item}; "
                "start a new run from its checkpoint with --init"
            )
    config = updated(earlier, changes)
    if config.steps < step:
        raise InputError(f"the run is at step {step} already, so it cannot stop at {config.steps}")
    for key, item in changes.items():
        _log.warning("%s changes from %s to %s", key, before[key], item)

    # A generator that has begun to train is not stopped again for a longer warm-up.
    alone = scheduled(earlier).discriminator_warmup
    began = step > alone and "discriminator_warmup" not in changes
    if began and scheduled(config).discriminator_warmup > step:
        return replace(config, discriminator_warmup=alone)
    return config


def write_config(config: TrainConfig, path: Path) -> None:
    """In the form that `--config` reads."""
    content: dict[str, Any] = {"format_version": CONFIG_VERSION} | asdict(config)
    content["model"] = {k: v for k, v in content["model"].items() if k not in _DERIVED}
    with atomic_write(path) as temporary:
        temporary.write_bytes(
            yaml.safe_dump(content, sort_keys=False, encoding="utf-8", allow_unicode=True)
        )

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

_log = logging.getLogger("uffc_fast")

CONFIG_VERSION = 1
_DERIVED = ("size", "precision")  # of the model, from the run's own
_PATHS = ("val", "mask_folder", "loss.resnet_weights", "loss.mae_weights", "model.mae")
_PRIORS = ("prior_features", "prior_attention", "mae", "mae_width")
_FINE_TUNING_RATE = 0.1
_SMALLEST_NORM_BATCH = 4


def requested(
    preset: str | None, file: str | Path | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """What the user set, as dotted keys with typed values."""
    content = read_yaml(Path(file)) if file else {}
    if (version := content.pop("format_version", "1")) != str(CONFIG_VERSION):
        raise InputError(
            f"{file} has format version {version}; this release reads {CONFIG_VERSION}"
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
    defaults: dict[str, Any] = {"model.size": config.size}
    if config.loss.self_perceptual_start is None:
        defaults["loss.self_perceptual_start"] = config.steps // 2
    if config.decay_steps and "decay_steps" not in given:
        defaults["decay_steps"] = max(config.decay_steps, config.steps)
    return updated(config, defaults)


def from_scratch(given: Mapping[str, Any]) -> TrainConfig:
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
    steps = given.get("steps", min(base.steps, 20_000))
    base = replace(
        base,
        model=model,
        size=model.size,
        steps=steps,
        lr=base.lr * _FINE_TUNING_RATE,
        warmup=100,  # Adam's first steps move every weight by the full rate
        freeze_norm=given.get("batch", base.batch) < _SMALLEST_NORM_BATCH,
        discriminator_warmup=0 if has_critic else max(1, min(500, steps // 10)),
    )
    return _settled(base, given)


def resumed(stored: Mapping[str, Any], given: Mapping[str, Any]) -> TrainConfig:
    before = dotted(TrainConfig, stored)
    changes = {
        key: item for key, item in given.items() if item is not None and before.get(key) != item
    }
    for key, item in changes.items():
        # An MAE may move: its digest says whether it is the same one.
        if (key.startswith("model.") and key != "model.mae") or key in (
            "preset",
            "discriminator_width",
        ):
            raise InputError(
                f"this run has {key} = {before.get(key)}, and resuming cannot make it {item}; "
                "start a new run from its checkpoint with --init"
            )
        _log.warning("%s changes from %s to %s", key, before.get(key), item)
    return updated(TrainConfig(), before | changes)


def write_config(config: TrainConfig, path: Path) -> None:
    """In the form that `--config` reads."""
    content: dict[str, Any] = {"format_version": CONFIG_VERSION} | asdict(config)
    content["model"] = {k: v for k, v in content["model"].items() if k not in _DERIVED}
    with atomic_write(path) as temporary:
        temporary.write_bytes(
            yaml.safe_dump(content, sort_keys=False, encoding="utf-8", allow_unicode=True)
        )

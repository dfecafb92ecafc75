"""From a preset, a YAML file, overrides and perhaps a model to start from, to one config."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import yaml

from uffc_fast.errors import InputError
from uffc_fast.files import atomic_write
from uffc_fast.models.config import CONVERSION, PRESETS, ModelConfig
from uffc_fast.settings import Value, dotted, read_yaml, updated
from uffc_fast.training.config import presets
from uffc_fast.training.config.schedule import scheduled
from uffc_fast.training.config.schema import TrainConfig
from uffc_fast.weights.conversion import as_converted, can_convert

_log = logging.getLogger("uffc_fast")

# What the user set, as dotted keys.
Given = Mapping[str, Value]

CONFIG_VERSION = 2  # in version 1, which is read as it stands, no schedule is null
_DERIVED = ("size", "precision")  # of the model, from the run's own
_PATHS = ("val", "mask_folder", "loss.resnet_weights", "loss.mae_weights", "model.mae")
_PRIORS = ("prior_features", "prior_attention", "mae", "mae_width")
_FIXED = ("preset", "discriminator_width", "gentle_start", "model.")  # once a run has begun
_FINE_TUNING_RATE = 0.1
_CONVERTED_TAP_RATE = (
    0.1  # eight outer taps that start at zero would drown the one that has learned
)
_SMALLEST_NORM_BATCH = 4


def requested(
    preset: str | None, file: str | Path | None, overrides: Mapping[str, object]
) -> dict[str, Value]:
    """What the user set, as dotted keys with typed values.

    Args:
        preset: its name takes precedence over one in `file`.
        file: a YAML file of settings.
        overrides: nested or dotted. They take precedence over both.

    Raises:
        InputError: `file` cannot be read, a key is unknown, or a value has the wrong type.
    """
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
    for name in CONVERSION:
        if f"model.{name}" in given:
            raise InputError(f"model.{name} is recorded when --init converts a model; leave it out")
    for key in _PATHS:  # so that a run resumes from any folder
        if given.get(key) and (path := Path(given[key]).expanduser()).exists():
            given[key] = str(path.resolve())
    return given


def _settled(base: TrainConfig, given: Given) -> TrainConfig:
    config = updated(base, given)
    return updated(config, {"model.size": config.size})


def from_scratch(given: Given) -> TrainConfig:
    """The preset in `given`, with the rest of `given`. Raises `InputError` for a bad value."""
    return _settled(presets.preset(given.get("preset", "uffc")), given)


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


def fine_tuning(given: Given, model: ModelConfig, has_discriminator: bool) -> TrainConfig:
    """A model file's architecture, plus what a named preset adds to it, at a lower rate.

    Args:
        given: what the user set.
        model: the file's architecture.
        has_discriminator: whether the file holds one. A new one is warmed up first.

    Raises:
        InputError: a value is out of range.
    """
    base = presets.preset(given.get("preset") or _nearest_preset(model))
    original = model
    if "preset" in given:
        wanted = base.model
        if wanted.unit == "uffc" and model.unit != "uffc":
            model = replace(model, unit="uffc", position_size=None)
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
        discriminator_warmup=0 if has_discriminator else None,
    )
    config = _settled(base, given)
    model = _with_origin(config.model, original)
    if model.unit_scale != 1 and "outer_tap_rate" not in given:
        config = replace(config, outer_tap_rate=_CONVERTED_TAP_RATE)
    return replace(config, model=model)


def _with_origin(model: ModelConfig, original: ModelConfig) -> ModelConfig:
    """`model`, with a record of where its units come from when it starts from `original`."""
    if can_convert(original, model):
        return as_converted(model)
    return (
        model if model.has_units_of(original) else replace(model, unit_scale=1.0, adaclip_share=1.0)
    )


def resumed(stored: Mapping[str, object], given: Given, step: int = 0) -> TrainConfig:
    """The `stored` settings of a run that stands at `step`, with the changes in `given`.

    Raises `InputError` for a change that resuming cannot make.
    """
    earlier = updated(TrainConfig(), stored)
    old = dotted(TrainConfig, asdict(earlier))
    changes = {key: item for key, item in given.items() if old[key] != item}
    if changes.get("model.position_size") is None:  # null asks for the size that it was given
        changes.pop("model.position_size", None)
    for key, item in changes.items():
        # An MAE may move: its digest says whether it is the same one.
        if key.startswith(_FIXED) and key != "model.mae":
            raise InputError(
                f"this run has {key} = {old[key]}, and resuming cannot make it {item}; "
                "start a new run from its checkpoint with --init"
            )
    config = updated(earlier, changes)
    if config.steps < step:
        raise InputError(f"the run is at step {step} already, so it cannot stop at {config.steps}")
    for key, item in changes.items():
        _log.warning("%s changes from %s to %s", key, old[key], item)

    # A generator that has begun to train is not stopped again for a longer warm-up.
    warmup = scheduled(earlier).discriminator_warmup
    began = step > warmup and "discriminator_warmup" not in changes
    if began and scheduled(config).discriminator_warmup > step:
        return replace(config, discriminator_warmup=warmup)
    return config


def write_config(config: TrainConfig, path: Path) -> None:
    """Write `config` to `path`, in the form that `--config` reads."""
    content = {"format_version": CONFIG_VERSION, **asdict(config)}
    content["model"] = {k: v for k, v in content["model"].items() if k not in _DERIVED + CONVERSION}
    text = yaml.safe_dump(content, sort_keys=False, encoding="utf-8", allow_unicode=True)
    with atomic_write(path) as temporary:
        temporary.write_bytes(text)

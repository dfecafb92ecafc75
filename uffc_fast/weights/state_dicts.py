"""The architecture behind `model.state_dict()`.

No tensor shows some of it, such as equalization. So a state dict carries it in its `_metadata`,
which `torch.save` keeps. One that has lost that is judged by its shapes.
"""

import json
import logging
from dataclasses import asdict, replace

from uffc_fast.errors import InputError
from uffc_fast.models.config import CONVERSION, MIN_SIDE, PRESETS, STRIDE, ModelConfig
from uffc_fast.models.generator import Generator
from uffc_fast.weights.pickles import RECORD
from uffc_fast.weights.tensors import State, under

_log = logging.getLogger("uffc_fast")

FIRST_KEY = "encoder.stages.0.conv.weight"


def architecture(config: ModelConfig) -> dict[str, object]:
    """`config` as a file holds it. Only a converted model needs more than format 1 had."""
    return {k: v for k, v in asdict(config).items() if k not in CONVERSION or v != 1}


def _record(model: Generator, state: State, prefix: str, metadata: dict[str, object]) -> None:
    metadata[RECORD] = json.dumps(architecture(model.config))


def new_generator(config: ModelConfig) -> Generator:
    """A generator whose state dicts record its architecture."""
    model = Generator(config)
    model.register_state_dict_post_hook(_record)
    return model


def _by_shapes(state: State) -> ModelConfig:
    blocks = len({key.split(".")[1] for key in state if key.startswith("blocks.")})
    config = ModelConfig(unit="spatial", width=len(state[FIRST_KEY]), blocks=blocks)
    unit = under(state, "blocks.0.first.unit.")
    if not unit:
        return config
    if "conv.weight" in unit:
        return replace(config, unit="inflated-ffc" if unit["conv.weight"].shape[-1] == 3 else "ffc")
    config = replace(
        config,
        unit="uffc",
        range_kernel=unit["range_weight"].shape[-1],
        range_transform="inverse_weight" in unit,
        position_map="position" in unit,
        dynamic_skip="skip_logit" in unit,
    )
    if not config.position_map:
        return config
    rows, columns = unit["position"].shape
    return replace(config, size=max(MIN_SIDE, STRIDE * rows), position_size=(rows, 2 * columns - 2))


def inferred_architecture(state: State, source: object) -> ModelConfig:
    """What the shapes in `state` show. The rest is taken from a like preset, and that is logged.

    Raises:
        InputError: the model has priors, or is not whole. The message names `source`.
    """
    remedy = "use uf.create_model(preset, ...).load_state_dict(state)"
    if under(state, "priors."):
        raise InputError(f"{source} has priors, but no record of their MAE; {remedy}")
    try:
        config = _by_shapes(state)
    except (LookupError, ValueError, TypeError) as error:
        raise InputError(f"{source} is not a whole generator: {error}") from error
    alike = (p for p in PRESETS.values() if (p.unit, p.width) == (config.unit, config.width))
    preset = next(alike, PRESETS["uffc" if config.unit == "uffc" else "lama"])
    config = replace(config, equalize=preset.equalize)
    _log.warning(
        "%s has no record of its architecture, so equalize=%s and adaclip=True are assumed; "
        "for anything else, %s.",
        source,
        config.equalize,
        remedy,
    )
    return config

"""LaMa's key layout, in both directions."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from uffc_fast.errors import InputError
from uffc_fast.models.config import MIN_SIDE, STRIDE, ModelConfig
from uffc_fast.models.generator import Generator
from uffc_fast.models.units import ORIGINAL_KEYS
from uffc_fast.weights.parts import generator_part
from uffc_fast.weights.state_dicts import new_generator
from uffc_fast.weights.tensors import State, check_shapes, fill

_STEM = "1.ffc.convl2l.weight"
_UNIT = "5.conv1.ffc.convg2g.fu."
_OTHER_FORMATS = "export to .pt with --format torchscript, or to .onnx"
_UNUSED = re.compile(r"num_batches_tracked$|\.fu\.norm\.")
# LaMa's generator is one `Sequential`. It starts with a padding and the encoder's stages, so these
# are the places of the first block and, counted from the end of the blocks, of the decoder's parts.
_FIRST_BLOCK, _DECODER, _HEAD = 5, 1, 11
_ENCODER_STAGES, _DECODER_STAGES = 4, 3
_LAYER = {
    "from_local": ["ffc.convl2l", "ffc.convl2g"],
    "global_to_local": ["ffc.convg2l"],
    "reduce.conv": ["ffc.convg2g.conv1.0"],
    "reduce.norm": ["ffc.convg2g.conv1.1"],
    "unit.conv": ["ffc.convg2g.fu.conv_layer"],
    "unit.norm": ["ffc.convg2g.fu.bn"],
    "unit": ["ffc.convg2g.fu"],
    "expand": ["ffc.convg2g.conv2"],
    "local_norm": ["bn_l"],
    "global_norm": ["bn_g"],
}


def _modules(blocks: int) -> dict[str, list[str]]:
    """Each of our modules and LaMa's: two where ours holds a local and a global part as one."""
    after_blocks = _FIRST_BLOCK + blocks
    names = {"decoder.head": [f"{after_blocks + _HEAD}"]}
    for i in range(_ENCODER_STAGES):
        sides = "lg" if i == _ENCODER_STAGES - 1 else "l"
        names[f"encoder.stages.{i}.conv"] = [f"{i + 1}.ffc.convl2{side}" for side in sides]
        names[f"encoder.stages.{i}.norm"] = [f"{i + 1}.bn_{side}" for side in sides]
    for i in range(blocks):
        for ours, theirs in (("first", "conv1"), ("second", "conv2")):
            for part, originals in _LAYER.items():
                layer = f"{_FIRST_BLOCK + i}.{theirs}"
                names[f"blocks.{i}.{ours}.{part}"] = [f"{layer}.{name}" for name in originals]
    for i in range(_DECODER_STAGES):
        conv = after_blocks + _DECODER + 3 * i  # a stage is a convolution, a BatchNorm and a ReLU
        names[f"decoder.stages.{i}.conv"] = [f"{conv}"]
        names[f"decoder.stages.{i}.norm"] = [f"{conv + 1}"]
    return names


def _keys(model: Generator) -> dict[str, list[str]]:
    """Each key of our state dict, and the one or two that LaMa has for it."""
    modules = _modules(model.config.blocks)
    keys = {}
    for key in model.state_dict():
        module, _, leaf = key.rpartition(".")
        keys[key] = [f"{theirs}.{ORIGINAL_KEYS.get(leaf, leaf)}" for theirs in modules[module]]
    return keys


def _split(model: Generator) -> State:
    """The weights under LaMa's keys. Of a joined tensor, the first quarter is the local part."""
    state = model.state_dict()
    parts: State = {}
    for key, theirs in _keys(model).items():
        tensor = state[key]
        pieces = tensor.tensor_split([len(tensor) // 4]) if len(theirs) == 2 else [tensor]
        parts.update(zip(theirs, pieces, strict=True))
    return parts


def _architecture(state: State) -> ModelConfig:
    blocks = sum(key.endswith(".conv1.bn_g.weight") for key in state)
    width = len(state[_STEM])
    if _UNIT + "locMap" not in state:
        inflated = state[_UNIT + "conv_layer.weight"].shape[-1] == 3
        return ModelConfig(
            unit="inflated-ffc" if inflated else "ffc", width=width, blocks=blocks, equalize=False
        )
    rows, columns = state[_UNIT + "locMap"].shape
    return ModelConfig(
        unit="uffc",
        width=width,
        blocks=blocks,
        range_kernel=state[_UNIT + ORIGINAL_KEYS["range_weight"]].shape[-1],
        equalize=False,
        size=max(MIN_SIDE, STRIDE * rows),
        position_size=(rows, 2 * columns - 2),
    )


def from_lama(state: Mapping[str, Tensor], source: object) -> Generator:
    """The generator in `state`, under any prefix, with either unit.

    Raises:
        InputError: a tensor is missing or would be dropped. The message names `source`.
    """
    part = generator_part(state, _STEM, source)
    theirs = {key: tensor for key, tensor in part.items() if not _UNUSED.search(key)}
    try:
        config = _architecture(theirs)
    except (LookupError, ValueError, TypeError) as error:
        raise InputError(f"{source} is not a whole LaMa or UFFC generator: {error}") from error
    with torch.device("meta"):
        model = new_generator(config)
    check_shapes(_split(model), theirs, source)
    ours = {
        key: torch.cat([theirs[p] for p in parts]) if len(parts) == 2 else theirs[parts[0]]
        for key, parts in _keys(model).items()
    }
    fill(model, ours, source)
    return model


def to_lama(model: Generator) -> State:
    """Copies of `model`'s weights, on the CPU and under the keys of LaMa's checkpoints.

    Raises:
        InputError: LaMa cannot run this model.
    """
    config = model.config
    if config.unit != "ffc" or config.has_priors:
        what = "a model with priors" if config.has_priors else f"the {config.unit} unit"
        raise InputError(f"LaMa's key layout cannot hold {what}; {_OTHER_FORMATS}")
    if config.equalize:
        raise InputError(
            "this model was trained with statistical equalization, which LaMa's layout cannot "
            f"hold, and it would fill holes wrongly without it; {_OTHER_FORMATS}"
        )
    state = {
        f"generator.model.{key}": tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, tensor in _split(model).items()
    }
    for key in [key for key in state if key.endswith("running_mean")]:
        state[key.replace("running_mean", "num_batches_tracked")] = torch.tensor(0)
    return state

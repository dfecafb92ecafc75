"""Finding the generator among the other tensors of a checkpoint."""

import re
from collections.abc import Mapping

from torch import Tensor

from uffc_fast.errors import InputError
from uffc_fast.weights.tensors import State, under

# Words in the names of what trainers save beside a generator, and a fill does not depend on.
_FOR_TRAINING_ONLY = re.compile(
    r"(?<![a-z])(d|dis|disc|netd|discriminator|critic|loss|losses|criterion|perceptual|lpips|vgg"
    r"|evaluator|metric|opt|optim|optimi[sz]er|scheduler|scaler|callback|loop|rng"
    r"|epoch|step|iteration|best|averaged|update)s?(?![a-z])",
    re.IGNORECASE,
)


def prefixes_of(state: Mapping[str, Tensor], key: str) -> list[str]:
    """Each prefix under which `state` holds `key`; the empty one counts."""
    return [k.removesuffix(key) for k in state if k == key or k.endswith(f".{key}")]


def _refuse_other_parts(state: Mapping[str, Tensor], prefixes: list[str], source: object) -> None:
    others = [
        key
        for key in state
        if not key.startswith(tuple(prefixes)) and not _FOR_TRAINING_ONLY.search(key)
    ]
    if others:
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        raise InputError(
            f"{source} has parts that this generator has no place for, and may fill holes wrongly "
            f"without: {', '.join(others[:3])}{more}. If they play no part in a fill, save the "
            "generator's state dict alone"
        )


def generator_part(state: Mapping[str, Tensor], first_key: str, source: object) -> State:
    """The tensors of the generator that has `first_key`, without their prefix.

    Raises:
        InputError: `state` has no such generator or several, or holds something else that does not
            only serve to train it. The message names `source`.
    """
    every = prefixes_of(state, first_key)
    if not every:
        sample = f"its keys start with {next(iter(state))!r}" if state else "it holds no tensors"
        raise InputError(f"{source} is not a LaMa or UFFC generator: {sample}")
    # LaMa's trainer may keep an average beside the generator.
    chosen = [prefix for prefix in every if "generator" in prefix.split(".")] or every
    if len(chosen) > 1:
        raise InputError(f"{source} holds several generators, under {', '.join(chosen)}")
    _refuse_other_parts(state, every, source)
    (prefix,) = chosen
    return under(state, prefix)

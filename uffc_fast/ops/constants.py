"""Weights that will never change, so that what is computed from them can be kept."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from uffc_fast.hardware import is_capturing

Result = TypeVar("Result")

_derived = WeakIdKeyDictionary()  # for each constant, its results by key


def constant(values: Tensor) -> nn.Parameter:
    """`values` as a parameter for inference, which the caller promises never to write to.

    Watching its version would not do: a CUDA graph replays with no Python to look.
    """
    parameter = nn.Parameter(values, requires_grad=False)
    _derived[parameter] = {}
    return parameter


def is_constant(weight: Tensor) -> bool:
    """Whether `constant` made `weight`."""
    return weight in _derived


def derived(weight: Tensor, key: Hashable, compute: Callable[[], Result]) -> Result:
    """What `compute` makes of `weight`. A constant keeps it, under `key`."""
    if not is_constant(weight):
        return compute()
    known = _derived[weight]
    if key in known:
        return known[key]
    result = compute()
    if not is_capturing(weight.device):  # there it would have no values until a replay
        known[key] = result
    return result

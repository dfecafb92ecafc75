"""Which part of a step a launch belongs to."""

import inspect
from collections.abc import Sequence

import torch
from torch import nn

R1 = "R1"
UNITS, BODY, ENDS = "Fourier units", "the rest of the body", "encoder and decoder"
PRIORS, RESNET, MAE, DISCRIMINATOR = "priors", "ResNet", "MAE", "discriminator"
OTHER_LOSSES, UPDATE = "self-perceptual and pixel losses", "Adam and the weights' average"
ORDER = (UNITS, BODY, ENDS, PRIORS, RESNET, MAE, DISCRIMINATOR, OTHER_LOSSES, R1, UPDATE)

GENERATOR = "generator"
# By the first word of the step's own `record_function` ranges. Any other range is a loss term.
_RANGES = {"resnet": RESNET, "mae": MAE, "discriminator": DISCRIMINATOR, "r1": R1, "adam": UPDATE}


def of_modules(classes: Sequence[str]) -> str | None:
    """The part of the generator, from the class names of the modules that are running."""
    if any(name.endswith("FourierUnit") for name in classes):
        return UNITS
    if any(name.endswith(("Block", "FourierLayer")) for name in classes):
        return BODY
    return PRIORS if {"FrozenMae", "Priors"} & set(classes) else None


def _running_classes() -> list[str]:
    classes, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in (
            "forward",
            "_call_impl",
            "plus_input",
            "extract_priors",
            "attend",
        ):
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) or frame.f_code.co_name == "extract_priors":
                classes.append(type(owner).__name__)
        frame = frame.f_back
    return classes


class Parts:
    """Follows the profiler's ranges and, inside the generator, the modules.

    No module is running in a backward pass. There a launch takes the part that was running when
    its autograd node was made.
    """

    def __init__(self) -> None:
        self.ranges: list[str] = []
        self._of_node: dict[int, str] = {}

    def now(self, hint: str | None = None) -> str:
        """`hint` is the generator's part, where the caller knows it."""
        if not self.ranges:
            return UPDATE
        word = self.ranges[0].split()[0]
        if word.startswith("Optimizer"):
            return UPDATE
        if word != GENERATOR:
            return _RANGES.get(word, OTHER_LOSSES)
        part = hint or of_modules(_running_classes())
        if (node := torch._C._current_autograd_node()) is None:
            self._of_node.setdefault(torch.autograd._get_sequence_nr() - 1, part or ENDS)
            return part or ENDS
        if part is None and (made := node._sequence_nr()) in self._of_node:
            return self._of_node[made]
        return part or ENDS

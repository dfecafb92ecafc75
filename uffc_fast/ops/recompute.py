"""Trading a second forward pass for the memory that a part of a network would keep."""

import contextlib
from collections.abc import Callable
from typing import Self, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from uffc_fast.ops import backends

Result = TypeVar("Result")


class _SecondPass(contextlib.ExitStack):
    """The first pass's back end, and no momentum. Each backward pass enters it anew."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module, self._backend = module, backends.current()

    def __enter__(self) -> Self:
        for norm in self._module.modules():
            if isinstance(norm, _BatchNorm):
                self.callback(setattr, norm, "momentum", norm.momentum)
                norm.momentum = 0.0
        self.enter_context(backends.use_backend(self._backend))
        return self


def recomputed(module: nn.Module, part: Callable[..., Result], *inputs: object) -> Result:
    """`part(*inputs)`, run again in the backward pass without moving `module`'s statistics."""
    if torch.compiler.is_compiling():  # the compiler repeats no change to a buffer
        return checkpoint(part, *inputs, use_reentrant=False)
    contexts = (contextlib.nullcontext(), _SecondPass(module))
    return checkpoint(
        part, *inputs, use_reentrant=False, preserve_rng_state=False, context_fn=lambda: contexts
    )

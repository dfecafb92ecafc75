"""Trading a second forward pass for the memory that a part of a network would keep."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from uffc_fast.ops import backends

Result = TypeVar("Result")


def recomputed(module: nn.Module, part: Callable[..., Result], *inputs: object) -> Result:
    """`part(*inputs)`, run again in the backward pass without moving `module`'s statistics."""
    backend = backends.current()

    @contextlib.contextmanager
    def second_pass() -> Iterator[None]:
        momenta = {m: m.momentum for m in module.modules() if isinstance(m, _BatchNorm)}
        for norm in momenta:
            norm.momentum = 0.0
        try:
            with backends.use_backend(backend):
                yield
        finally:
            for norm, momentum in momenta.items():
                norm.momentum = momentum

    return checkpoint(
        part,
        *inputs,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (contextlib.nullcontext(), second_pass()),
    )

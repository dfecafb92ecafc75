"""The `auto` back end: each primitive goes to whichever implementation won its trial on this card.

Kernels cost time before they save any, so a process earns them by the work that it has done.
"""

import enum
import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from uffc_fast.hardware import is_capturing, is_out_of_memory
from uffc_fast.ops.primitives import Window, allows_tf32
from uffc_fast.ops.torch_primitives import TORCH
from uffc_fast.ops.trial import Outcome, trial
from uffc_fast.ops.verdicts import Verdicts

_log = logging.getLogger("uffc_fast")

# Seconds of work before kernels are loaded, which takes about two, and before new ones are compiled
# and tried, which takes about forty.
LOAD_AFTER, TRY_AFTER = 10.0, 120.0
_LONGEST_GAP = 1.0  # between two calls; the rest of a longer one is idleness


class Stage(enum.IntEnum):
    """What `auto` may do."""

    LIBRARY = 0  # use `torch` alone
    KNOWN = 1  # also use the kernels that won in earlier processes
    TRIALS = 2  # also compile and try the others


class Workload:
    """How long this process has been busy with the networks."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.tuning = False  # trials are wanted at once
        self._last: float | None = None

    def tick(self) -> Stage:
        """Note that work goes on, and return the stage that has been earned."""
        now = time.monotonic()
        if self._last is not None:
            self.seconds += min(now - self._last, _LONGEST_GAP)
        self._last = now
        if self.tuning or self.seconds >= TRY_AFTER:
            return Stage.TRIALS
        return Stage.KNOWN if self.seconds >= LOAD_AFTER else Stage.LIBRARY


class Candidate(Protocol):
    """A set of `Primitives` with one tiling for each call, so that what is tried is what runs."""

    def has_kernel(self, name: str, args: tuple[Any, ...]) -> bool:
        """Whether it has code of its own for this call."""


def _kind(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """What selects a kernel's code, and the size to within a factor of four."""
    first = args[0]
    kind: list[Any] = [name, first.numel().bit_length() // 2, allows_tf32(first), first.shape[-1]]
    for index, arg in enumerate(args):
        if isinstance(arg, Tensor):
            kind.append(arg.dtype)
        elif isinstance(arg, Window):
            weight = args[index - 2]  # a convolution takes its weight, its map, then its window
            kind.append((*arg, *weight.shape))
        elif arg is None or isinstance(arg, bool | torch.dtype):
            kind.append(arg)
    return tuple(kind)


class Auto:
    """Stands in for `Primitives`. `candidates` is not called until kernels have been earned."""

    def __init__(
        self,
        candidates: Callable[[], Mapping[str, Candidate]],
        verdicts: Verdicts,
        workload: Workload,
    ) -> None:
        self._candidates = functools.cache(candidates)
        self._verdicts = verdicts
        self._workload = workload
        self._chosen: dict[tuple[Any, ...], Any] = {}
        self._said: set[object] = set()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, name)

    def _call(self, name: str, *args: Any) -> Any:
        kind, stage = _kind(name, args), self._workload.tick()
        if kind not in self._chosen and stage > Stage.LIBRARY and not is_capturing(args[0].device):
            self._choose(kind, name, args, stage)
        return getattr(self._chosen.get(kind, TORCH), name)(*args)

    def _choose(
        self, kind: tuple[Any, ...], name: str, args: tuple[Any, ...], stage: Stage
    ) -> None:
        label = " ".join(map(str, kind)).replace("torch.", "")
        if label not in self._verdicts.known and stage == Stage.TRIALS:
            kernels = {
                backend: getattr(candidate, name)
                for backend, candidate in self._candidates().items()
                if candidate.has_kernel(name, args)
            }
            if not kernels:
                self._chosen[kind] = TORCH
                return
            try:
                outcome = trial(getattr(TORCH, name), kernels, args)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._chosen[kind] = TORCH
                return
            if outcome is not None:
                self._report(name, label, outcome)
                self._verdicts.record(label, outcome.winner, outcome.describe())
        if label in self._verdicts.known:
            winner = self._verdicts.known[label][0]
            self._chosen[kind] = (
                TORCH if winner == "torch" else self._candidates().get(winner, TORCH)
            )

    def _report(self, name: str, label: str, outcome: Outcome) -> None:
        for backend, fault in outcome.faults.items():
            topic = (backend, name) if fault == "disagreed" else backend
            if topic in self._said:
                continue
            self._said.add(topic)
            if fault == "disagreed":
                _log.error(
                    "WRONG RESULT from the %s kernel for `%s`. It will not be used, and your "
                    "results are not affected. Please report this, with what `uffc doctor` says.",
                    backend,
                    label,
                )
            else:
                _log.warning(
                    "Going on without the %s kernel for `%s`, which %s", backend, name, fault
                )

"""The `auto` back end: each primitive goes to whichever implementation won its trial on this card.

Kernels cost time before they save any, so a process earns them by the work that it has done.
"""

import enum
import functools
import logging
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

from uffc_fast.hardware import is_capturing, is_out_of_memory
from uffc_fast.ops.backends.call import Call, Router
from uffc_fast.ops.backends.torch import TORCH
from uffc_fast.ops.backends.trial import DISAGREED, Outcome, trial
from uffc_fast.ops.backends.verdicts import Verdicts

_log = logging.getLogger("uffc_fast")

# Seconds of work before kernels are loaded, which takes about two; before one is compiled for each
# kind of call; and before they all are compiled and tried, which takes about forty.
LOAD_AFTER, FAVOURITES_AFTER, TRY_AFTER = 10.0, 40.0, 120.0
_LONGEST_GAP = 1.0  # between two calls; the rest of a longer one is idleness


class Stage(enum.IntEnum):
    """What `auto` may do."""

    LIBRARY = 0  # use `torch` alone
    KNOWN = 1  # also use the kernels that won in earlier processes
    FAVOURITES = 2  # where none has, try the one that the counts favour
    TRIALS = 3  # there, try them all


class Workload:
    """How long this process has been busy with the networks."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.choices = 0  # of a kernel, for some kind of call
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
        if self.seconds >= FAVOURITES_AFTER:
            return Stage.FAVOURITES
        return Stage.KNOWN if self.seconds >= LOAD_AFTER else Stage.LIBRARY


class Candidate(Protocol):
    """A set of `Primitives` with one tiling for each call, so that what is tried is what runs."""

    def has_kernel(self, call: Call) -> bool:
        """Whether it has code of its own for `call`."""

    def is_favourite(self, call: Call) -> bool:
        """Whether counts of arithmetic and traffic would choose it for `call`."""


@functools.cache
def _label(kind: tuple[Hashable, ...]) -> str:
    """A verdict's key. Until the trials begin, every call of a kind that has none asks for it."""
    return " ".join(map(str, kind)).replace("torch.", "")


class Auto(Router):
    """`Primitives` that send each kind of call to the winner of its trial, or else to `torch`.

    Args:
        candidates: loads the kernels. It is not called until they have been earned.
        verdicts: the trials of earlier processes, to which this one's are added.
        workload: decides when kernels have been earned.
    """

    def __init__(
        self,
        candidates: Callable[[], Mapping[str, Candidate]],
        verdicts: Verdicts,
        workload: Workload,
    ) -> None:
        self._candidates = functools.cache(candidates)
        self._verdicts = verdicts
        self._workload = workload
        self._chosen: dict[Hashable, object] = {}
        self._favourites: dict[Hashable, object] = {}  # they serve until there is a verdict
        self._reported: set[Hashable] = set()

    def route(self, call: Call) -> Any:
        kind = call.kind()
        stage = self._workload.tick()
        may_choose = stage > Stage.LIBRARY and not is_capturing(call.first.device)
        if kind not in self._chosen and may_choose:
            choice = self._choose(call, _label(kind), stage)
            if choice is not None:
                self._chosen[kind] = choice
            elif stage == Stage.FAVOURITES and kind not in self._favourites:
                winner = self._try(call, _label(kind), only_the_favourite=True)
                if winner is not None:
                    self._favourites[kind] = self._adopt(winner)
        return call.on(self._chosen.get(kind) or self._favourites.get(kind, TORCH))

    def _adopt(self, winner: str) -> object:
        self._workload.choices += winner != "torch"
        return TORCH if winner == "torch" else self._candidates().get(winner, TORCH)

    def _choose(self, call: Call, label: str, stage: Stage) -> object | None:
        """The back end for calls of this kind; None if a later call has to settle that."""
        if label in self._verdicts.known:
            winner, _ = self._verdicts.known[label]
        elif stage == Stage.TRIALS and (tried := self._try(call, label)):
            winner = tried
        else:
            return None
        return self._adopt(winner)

    def _try(self, call: Call, label: str, only_the_favourite: bool = False) -> str | None:
        """The winner of a trial; None if the call's values would prove nothing."""
        kernels = {name: c for name, c in self._candidates().items() if c.has_kernel(call)}
        if only_the_favourite:
            kernels = dict([pair for pair in kernels.items() if pair[1].is_favourite(call)][:1])
        if not kernels:
            return "torch"
        try:
            outcome = trial(call, kernels)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return "torch"  # for this process alone, since it says nothing of the kernels
        if outcome is None:
            return None
        self._report(call.name, label, outcome)
        if not only_the_favourite:
            self._verdicts.record(label, outcome.winner, outcome.describe())
        return outcome.winner

    def _report(self, primitive: str, label: str, outcome: Outcome) -> None:
        for backend, fault in outcome.faults.items():
            topic = (backend, primitive) if fault == DISAGREED else backend
            if topic in self._reported:
                continue
            self._reported.add(topic)
            if fault == DISAGREED:
                _log.error(
                    "WRONG RESULT from the %s kernel for `%s`. It will not be used, and your "
                    "results are not affected. Please report this, with what `uffc doctor` says.",
                    backend,
                    label,
                )
            else:
                _log.warning(
                    "Going on without the %s kernel for `%s`, which %s", backend, primitive, fault
                )

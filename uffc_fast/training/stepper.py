"""One whole step: as a CUDA graph where there is room, and leaner if memory runs out."""

import logging
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from uffc_fast.data.batches import Batch
from uffc_fast.errors import NoRoomError
from uffc_fast.graphs import Graphed
from uffc_fast.hardware import is_out_of_memory
from uffc_fast.training import distributed
from uffc_fast.training.learner import Learner, Savings
from uffc_fast.training.memory import allocator

_log = logging.getLogger("uffc_fast")

Result = TypeVar("Result")


class Stepper:
    """Call it with a batch and its step to train on it; that returns the loss's terms.

    The call raises `NoRoomError` if the leanest settings do not fit in memory.
    """

    def __init__(
        self, learner: Learner[Any], leaner: Iterable[Savings] = (), graphs: bool = False
    ) -> None:
        """`leaner` are the settings to try, in order, when a step runs out of memory."""
        self._learner, self._leaner = learner, iter(leaner)
        self._alone = distributed.ranks() == 1
        self._graphed = Graphed(self._local_part) if graphs else None

    def _local_part(
        self, image: Tensor, mask: Tensor, valid: Tensor | None, phase: Hashable
    ) -> Any:
        """All that needs no other process, and so can be captured or tried again."""
        part = self._learner.update if self._alone else self._learner.differentiate
        return part(Batch(image, mask, valid), phase)

    def __call__(self, batch: Batch, step: int) -> dict[str, Tensor]:
        learner, phase = self._learner, self._learner.phase(step)

        def attempt() -> Any:
            tensors = batch.to(learner.device)
            if self._graphed is None:
                return self._local_part(*tensors, phase)
            return self._graphed(*tensors, key=phase)

        learner.before(step)
        result = self._retrying(attempt, self._economise)
        terms = result if self._alone else learner.apply(result)
        learner.after(step)
        return terms

    def between_steps(self, work: Callable[[], Result]) -> Result:
        """Run other work on the device, such as validation, with all the room that can be made.

        Raises `NoRoomError` if that is not enough.
        """
        remedies = iter(["with the caches emptied"])
        return self._retrying(work, lambda: next(remedies, None))

    def _economise(self) -> str | None:
        if (savings := next(self._leaner, None)) is None:
            return None
        self._learner.savings = savings
        return f"with {savings.describe()}"

    def _retrying(self, work: Callable[[], Result], remedy: Callable[[], str | None]) -> Result:
        """Graphs go first. After that, `remedy` saves something and says what, or gives None."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                cause = str(error).partition(". ")[0] or "no memory"
            # Outside that clause, the traceback no longer holds the step's tensors.
            how = remedy() if self._graphed is None else "without CUDA graphs"
            self._graphed = None
            allocator.release(self._learner.device)
            if how is None:
                raise NoRoomError(
                    f"out of memory with the leanest settings ({cause}); lower --size or --batch"
                )
            _log.warning("Out of memory; trying again %s.", how)

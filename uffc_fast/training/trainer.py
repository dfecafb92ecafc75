"""One whole step: as a CUDA graph where there is room, and leaner if memory runs out."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from uffc_fast.data.batches import Batch
from uffc_fast.errors import NoRoomError
from uffc_fast.graphs import Graphed
from uffc_fast.hardware import is_out_of_memory
from uffc_fast.training import distributed
from uffc_fast.training.memory import allocator
from uffc_fast.training.optimiser import Optimiser, PendingStep
from uffc_fast.training.tasks.protocol import FASTEST, MemorySettings, Task, TaskPhase, Terms

_log = logging.getLogger("uffc_fast")

Result = TypeVar("Result")


class Trainer:
    """A task with an optimiser of its own.

    Args:
        task: what is learned.
        memory: the settings that the steps start with.
        fallbacks: leaner ones to move on to, in order, when a step runs out of memory.
        graphs: whether to replay the steps as CUDA graphs.
    """

    def __init__(
        self,
        task: Task,
        *,
        memory: MemorySettings = FASTEST,
        fallbacks: Sequence[MemorySettings] = (),
        graphs: bool = False,
    ) -> None:
        self.task = task
        self.optimiser = Optimiser(task)
        self.memory = memory
        self.fallbacks = list(fallbacks)
        self._graphed = Graphed(self._local_step) if graphs else None

    def step(self, batch: Batch, step: int) -> Terms:
        """Train on `batch`, and return what `Optimiser.step` does.

        Args:
            batch: on any device.
            step: how many have been taken before.

        Raises:
            NoRoomError: the leanest settings do not fit in memory. No weight has changed.
        """
        is_easing = self.task.ease(step)
        phase = self.task.phase(step)

        def attempt() -> Terms | PendingStep:
            image, mask, valid = batch.to(self.task.device)
            if self._graphed is None or is_easing:
                return self._local_step(image, mask, valid, phase)
            return self._graphed(image, mask, valid, key=phase)

        self.optimiser.set_rates(step)
        result = self._retry_out_of_memory(attempt, remedy=self._fall_back)
        terms = self.optimiser.step(result) if isinstance(result, PendingStep) else result
        self.optimiser.update_ema(step)
        return terms

    def _local_step(
        self, image: Tensor, mask: Tensor, valid: Tensor | None, phase: TaskPhase
    ) -> Terms | PendingStep:
        """All of a step that needs no other process, and so can be captured or tried again."""
        pending = self.backward(Batch(image, mask, valid), phase)
        return self.optimiser.step(pending) if distributed.ranks() == 1 else pending

    def backward(self, batch: Batch, phase: TaskPhase) -> PendingStep:
        """The gradients of `batch`, already on the device, in `phase`. Failure changes nothing."""
        optimiser = self.optimiser
        old_statistics = optimiser.statistics.clone()
        optimiser.zero_grad()
        try:
            terms = self.task.backward(batch, phase, optimiser.scale, self.memory)
        except BaseException:
            optimiser.statistics.copy_(old_statistics)
            optimiser.zero_grad()
            raise
        has_grad = {name: bucket.collect() for name, bucket in optimiser.buckets.items()}
        return PendingStep(terms, old_statistics, has_grad)

    def between_steps(self, work: Callable[[], Result]) -> Result:
        """The result of other `work` on the device, with all the room that can be made for it.

        Raises:
            NoRoomError: that is not enough.
        """
        remedies = iter(["with the caches emptied"])
        return self._retry_out_of_memory(work, remedy=lambda: next(remedies, None))

    def _fall_back(self) -> str | None:
        if not self.fallbacks:
            return None
        self.memory = self.fallbacks.pop(0)
        return f"with {self.memory.describe()}"

    def _retry_out_of_memory(
        self, work: Callable[[], Result], remedy: Callable[[], str | None]
    ) -> Result:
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
            allocator.release(self.task.device)
            if how is None:
                raise NoRoomError(
                    f"out of memory with the leanest settings ({cause}); lower --size or --batch"
                )
            _log.warning("Out of memory; trying again %s.", how)

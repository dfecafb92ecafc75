"""One whole step: as a CUDA graph where there is room, and leaner if memory runs out."""

import gc
import logging
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from uffc_fast.data.batches import Batch
from uffc_fast.errors import TrainingError
from uffc_fast.graphs import Graphed
from uffc_fast.training.learner import Learner, Savings

_log = logging.getLogger("uffc_fast")


class Stepper:
    def __init__(
        self, learner: Learner[Any], leaner: Iterable[Savings] = (), graphs: bool = False
    ) -> None:
        """`leaner` are the settings to try, in order, when a step runs out of memory."""
        self._learner, self._leaner = learner, iter(leaner)
        self._graphed = Graphed(self._update) if graphs else None

    def _update(self, image: Tensor, mask: Tensor, phase: Hashable) -> dict[str, Tensor]:
        return self._learner.update(Batch(image, mask), phase)

    def __call__(self, batch: Batch, step: int) -> dict[str, Tensor]:
        learner = self._learner
        batch, phase = batch.to(learner.device), learner.phase(step)
        learner.before(step)
        while True:
            try:
                if self._graphed is not None:
                    terms = self._graphed(batch.image, batch.mask, key=phase)
                else:
                    terms = learner.update(batch, phase)
                break
            except torch.OutOfMemoryError:
                pass  # outside this clause, the traceback no longer holds the step's tensors
            self._retreat()
        learner.after(step)
        return terms

    def _retreat(self) -> None:
        if self._graphed is not None:
            self._graphed = None
        elif savings := next(self._leaner, None):
            self._learner.savings = savings
        else:
            raise TrainingError("out of memory with the leanest settings; lower --size or --batch")
        _log.warning("Out of memory; trying again with %s.", self._learner.savings.describe())
        gc.collect()
        torch.cuda.empty_cache()

"""The training loop."""

import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from uffc_fast.data.batches import Batch
from uffc_fast.errors import InputError, Interrupted, NoRoomError, TrainingError
from uffc_fast.training import checkpoint, distributed, signals
from uffc_fast.training.checkpoint import Position
from uffc_fast.training.feed import Feed
from uffc_fast.training.learner import Learner
from uffc_fast.training.report import Report, reporting
from uffc_fast.training.resolve import write_config
from uffc_fast.training.stepper import Stepper
from uffc_fast.training.validation import validate

_log = logging.getLogger("uffc_fast")

_CHECKPOINT_SECONDS = 600  # the most work that a kill can cost
_UNREAD = 1000  # a reason to stop that is no signal's number: a process could not read its batch


class _Keeper:
    """The leading process's duties: validation, the best model and checkpoints."""

    def __init__(
        self, learner: Learner[Any], stepper: Stepper, feed: Feed, out: Path, position: Position
    ) -> None:
        self._learner = learner
        self._stepper = stepper
        self._feed = feed
        self._out = out
        self._position = position
        self._held_out = feed.validation()
        self._write()
        write_config(learner.settings, out / checkpoint.CONFIG)

    def _write(self) -> None:
        self._position.unreadable = sorted(self._feed.unreadable)
        checkpoint.write(self._out, self._learner, self._position)
        self._saved_step = self._position.step
        self._saved_time = time.monotonic()

    def save(self) -> None:
        if self._position.step > self._saved_step:
            self._write()

    def overdue(self) -> bool:
        return time.monotonic() > self._saved_time + _CHECKPOINT_SECONDS

    def validate(self, report: Report) -> None:
        """Training goes on even if there is no memory for this."""
        step, best = self._position.step, self._position.best
        preview = checkpoint.preview(self._out, step)
        try:
            scores = self._stepper.between_steps(
                lambda: validate(self._learner, self._held_out(), preview)
            )
        except NoRoomError:
            _log.warning("No validation at step %d: out of memory.", step)
            return
        if scores["perceptual"] < (float("inf") if best is None else best):
            self._learner.save(self._out / checkpoint.BEST)
            self._position.best = scores["perceptual"]
        report.validated(step, scores)

    @contextlib.contextmanager
    def saving_on(self, *errors: type[BaseException]) -> Iterator[None]:
        """Save before one of `errors` goes on its way. Each must leave the state whole."""
        try:
            yield
        except errors:
            self.save()
            raise

    def after_step(self, report: Report, terms: dict[str, Tensor], log: bool, end: bool) -> None:
        """Log, validate and save, as each is due. `end` says that no step follows."""
        config, step = self._learner.config, self._position.step
        # Whatever fails here fails between steps. rich exits when its output's pipe is closed.
        with self.saving_on(Exception, SystemExit):
            report.add(terms, config.batch * distributed.ranks())
            if log:
                report.flush(step, self._learner.rates(step - 1), len(self._feed.unreadable))
            if step % config.val_every == 0 or step == config.steps:
                self.validate(report)
        if step % config.checkpoint_every == 0 or end or self.overdue():
            self.save()


def _following(batches: Iterator[Batch]) -> tuple[Batch | None, Exception | None]:
    """The next batch, or what kept it from being read, which all processes must hear of."""
    try:
        return next(batches, None), None
    except Exception as error:
        return None, error


def run(learner: Learner[Any], stepper: Stepper, feed: Feed, out: Path, position: Position) -> None:
    """Train from `position`, which is kept up to date, to the config's last step.

    Raises `Interrupted` on a signal, and the reader's error if photos cannot be read, in both
    cases after saving.
    """
    config = learner.config
    keeper, failure, stop = None, None, 0
    with contextlib.ExitStack() as stack:
        received = stack.enter_context(signals.deferred())
        if distributed.rank() == 0:
            keeper = _Keeper(learner, stepper, feed, out, position)
            # Inside a step, these leave it undone.
            stack.enter_context(keeper.saving_on(NoRoomError, InputError, OSError, MemoryError))
            report = stack.enter_context(
                reporting(out, position.step, config.steps, learner.device)
            )
        batches = feed.training(position.step, learner.device)
        stack.callback(batches.close)
        batch = next(batches, None)
        while batch is not None and not stop:
            terms = stepper(batch, position.step)
            position.step += 1
            batch, failure = _following(batches)
            stop = int(distributed.largest(_UNREAD if failure else max(received, default=0)))
            end = position.step == config.steps or stop > 0
            log = position.step % config.log_every == 0 or end
            if log:
                learner.check(terms, position.step)
            if keeper is not None:
                keeper.after_step(report, terms, log, end)
        distributed.largest(0)  # torchrun kills the leader if another process exits first
    saved = f"saved at step {position.step}; continue with --resume"
    if isinstance(failure, InputError):
        raise InputError(f"{failure}. The run is {saved}") from failure
    if failure is not None:
        raise failure
    if stop == _UNREAD:
        raise TrainingError(f"another process could not read its photos. The run is {saved}")
    if feed.unreadable:
        _log.warning("Skipped %d files that cannot be used.", len(feed.unreadable))
    if position.step < config.steps:
        raise Interrupted(saved, stop)

"""The training loop."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uffc_fast.errors import InputError, Interrupted, NoRoomError
from uffc_fast.training import checkpoint, distributed
from uffc_fast.training.checkpoint import Position
from uffc_fast.training.feed import Feed
from uffc_fast.training.learner import Learner
from uffc_fast.training.report import Report, reporting
from uffc_fast.training.resolve import write_config
from uffc_fast.training.stepper import Stepper
from uffc_fast.training.validation import validate

_log = logging.getLogger("uffc_fast")

_CHECKPOINT_SECONDS = 600  # the most work that a kill can cost


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that no step is cut in half. A third one stops at once."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        received.append(number)
        if len(received) > 2:  # torchrun passes a terminal's Ctrl-C on, so one press makes two
            raise KeyboardInterrupt

    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _Keeper:
    """The leading process's duties: validation, the best model and checkpoints."""

    def __init__(
        self, learner: Learner[Any], stepper: Stepper, feed: Feed, out: Path, position: Position
    ) -> None:
        self._learner, self._stepper, self._feed = learner, stepper, feed
        self._out, self._position = out, position
        self._held_out = feed.validation()
        self._write()
        write_config(learner.config, out / checkpoint.CONFIG)

    def _write(self) -> None:
        self._position.unreadable = sorted(self._feed.unreadable)
        checkpoint.write(self._out, self._learner, self._position)
        self._saved_step, self._saved_time = self._position.step, time.monotonic()

    def save(self) -> None:
        if self._position.step > self._saved_step:
            self._write()

    def overdue(self) -> bool:
        return time.monotonic() > self._saved_time + _CHECKPOINT_SECONDS

    def validate(self, report: Report) -> None:
        """Training goes on even if there is no memory for this."""
        step, best = self._position.step, self._position.best
        preview = self._out / checkpoint.PREVIEWS / f"{step:08d}.jpg"
        try:
            scores = self._stepper.between_steps(
                lambda: validate(self._learner, self._held_out(), preview)
            )
        except NoRoomError:
            _log.warning("No validation at step %d: out of memory.", step)
            return
        report.validated(step, scores)
        if scores["perceptual"] < (float("inf") if best is None else best):
            self._learner.save(self._out / checkpoint.BEST)
            self._position.best = scores["perceptual"]

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """These errors come between steps or leave the step undone, so the state is whole."""
        try:
            yield
        except (NoRoomError, InputError, OSError, MemoryError):
            self.save()
            raise


def run(learner: Learner[Any], stepper: Stepper, feed: Feed, out: Path, position: Position) -> None:
    config, keeper, stop = learner.config, None, 0
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_deferred_signals())
        if distributed.rank() == 0:
            keeper = _Keeper(learner, stepper, feed, out, position)
            stack.enter_context(keeper.saving_on_failure())
            report = stack.enter_context(
                reporting(out, position.step, config.steps, learner.device)
            )
        batches = feed.training(position.step, learner.device)
        stack.callback(batches.close)
        for batch in batches:
            terms = stepper(batch, position.step)
            step = position.step = position.step + 1
            stop = int(distributed.largest(max(signals, default=0)))
            last = step == config.steps
            logging_due = step % config.log_every == 0 or last or stop
            if logging_due:
                learner.check(terms, step)
            if keeper is not None:
                report.add(terms, config.batch * distributed.ranks())
                if logging_due:
                    report.flush(step, len(feed.unreadable))
                if step % config.val_every == 0 or last:
                    keeper.validate(report)
                if step % config.checkpoint_every == 0 or last or stop or keeper.overdue():
                    keeper.save()
            if stop:
                break
        distributed.largest(0)  # torchrun kills the leader if another process exits first
    if feed.unreadable:
        _log.warning("Skipped %d unreadable files.", len(feed.unreadable))
    if position.step < config.steps:
        raise Interrupted(f"saved at step {position.step}; continue with --resume", stop)

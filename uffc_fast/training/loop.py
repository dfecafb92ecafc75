"""The training loop."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uffc_fast.errors import Interrupted
from uffc_fast.training import checkpoint, distributed
from uffc_fast.training.checkpoint import Position
from uffc_fast.training.feed import Feed
from uffc_fast.training.learner import Learner
from uffc_fast.training.report import reporting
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


def run(learner: Learner[Any], stepper: Stepper, feed: Feed, out: Path, position: Position) -> None:
    config, leader = learner.config, distributed.rank() == 0
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_deferred_signals())
        if leader:
            held_out = feed.validation()
            checkpoint.write(out, learner, position)
            write_config(config, out / checkpoint.CONFIG)
            report = stack.enter_context(
                reporting(out, position.step, config.steps, learner.device)
            )
        saved, stop = time.monotonic(), 0
        for batch in stack.enter_context(
            contextlib.closing(feed.training(position.step, learner.device))
        ):
            terms = stepper(batch, position.step)
            step = position.step = position.step + 1
            stop = int(distributed.largest(max(signals, default=0)))
            last = step == config.steps
            logging_due = step % config.log_every == 0 or last or stop
            if logging_due:
                learner.check(terms, step)
            if leader:
                report.add(terms, config.batch * distributed.ranks())
                if logging_due:
                    report.flush(step, len(feed.unreadable))
                if step % config.val_every == 0 or last:
                    scores = validate(
                        learner, held_out, out / checkpoint.PREVIEWS / f"{step:08d}.jpg"
                    )
                    report.validated(step, scores)
                    if scores["perceptual"] < (
                        float("inf") if position.best is None else position.best
                    ):
                        learner.save(out / checkpoint.BEST)
                        position.best = scores["perceptual"]
                overdue = time.monotonic() > saved + _CHECKPOINT_SECONDS
                if step % config.checkpoint_every == 0 or last or stop or overdue:
                    position.unreadable = sorted(feed.unreadable)
                    checkpoint.write(out, learner, position)
                    saved = time.monotonic()
            if stop:
                break
        distributed.largest(0)  # torchrun kills the leader if another process exits first
    if feed.unreadable:
        _log.warning("Skipped %d unreadable files.", len(feed.unreadable))
    if position.step < config.steps:
        raise Interrupted(f"saved at step {position.step}; continue with --resume", stop)

"""The training loop."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from uffc_fast.data.batches import Batch
from uffc_fast.errors import InputError, Interrupted, NoRoomError, TrainingError
from uffc_fast.settings import updated
from uffc_fast.training import checkpoint, distributed, signals
from uffc_fast.training.checkpoint import Checkpoint, Position
from uffc_fast.training.config import TrainConfig, resolve, schedule
from uffc_fast.training.feed import Feed
from uffc_fast.training.report import Report, reporting
from uffc_fast.training.trainer import Trainer
from uffc_fast.training.validation import score_settings, validate

_log = logging.getLogger("uffc_fast")

_CHECKPOINT_SECONDS = 600  # the most work that a kill can cost
_READ_FAILED = 1000  # a reason to stop that is no signal's number


def run(trainer: Trainer, feed: Feed, out: Path, stored: Checkpoint | None) -> None:
    """Train to the config's last step. Only the first process logs, validates and saves.

    Args:
        trainer: its task holds the config.
        feed: the photos.
        out: the run's folder.
        stored: the checkpoint to resume from, if any.

    Raises:
        Interrupted: a signal asked the run to stop, and it has saved.
        InputError: `stored` does not fit; or the photos cannot be read, and it has saved.
        TrainingError: the loss stays non-finite, or there is no memory for a step.
    """
    config = trainer.task.config
    is_leader = distributed.rank() == 0
    if stored is not None:
        checkpoint.restore(trainer, stored)
    for warning in schedule.length_warnings(config):
        _log.warning("%s", warning)
    position = _starting_position(stored, config, feed)

    stop_reason = 0  # a signal's number, or `_READ_FAILED`
    read_error = None
    with contextlib.ExitStack() as stack:
        received = stack.enter_context(signals.deferred())
        if is_leader:
            held_out = feed.validation()
            saver = _Saver(out, trainer, feed, position)
            saver.save()
            resolve.write_config(config, out / checkpoint.CONFIG)
            # Inside a step, these leave it undone.
            stack.enter_context(saver.saving_on(NoRoomError, InputError, OSError, MemoryError))
            report = stack.enter_context(reporting(out, position.step, trainer.task))
        batches = feed.training(position.step, trainer.task.device)
        stack.callback(batches.close)

        batch = next(batches, None)
        while batch is not None and not stop_reason:
            terms = trainer.step(batch, position.step)
            position.step += 1
            step = position.step

            batch, read_error = _read_next(batches)
            own_reason = _READ_FAILED if read_error else max(received, default=0)
            stop_reason = int(distributed.all_reduce_max(own_reason))
            is_last = step == config.steps or stop_reason > 0

            log_is_due = step % config.log_every == 0 or is_last
            if log_is_due:
                trainer.optimiser.check_progress(terms, step)
            if not is_leader:
                continue

            # Whatever fails here fails between steps. rich exits when its output's pipe is closed.
            with saver.saving_on(Exception, SystemExit):
                report.add(terms, images=config.batch * distributed.ranks())
                if log_is_due:
                    report.flush(step, trainer.optimiser.rates(step - 1), len(feed.unreadable))
                if step % config.val_every == 0 or step == config.steps:
                    _validate_and_keep_best(trainer, held_out, out, position, report)
            if step % config.checkpoint_every == 0 or is_last or saver.is_overdue():
                saver.save()
        distributed.barrier()  # torchrun kills the leader if another process exits first

    saved = f"saved at step {position.step}; continue with --resume"
    if isinstance(read_error, InputError):
        raise InputError(f"{read_error}. The run is {saved}") from read_error
    if read_error is not None:
        raise read_error
    if stop_reason == _READ_FAILED:
        raise TrainingError(f"another process could not read its photos. The run is {saved}")
    if feed.unreadable:
        _log.warning("Skipped %d files that cannot be used.", len(feed.unreadable))
    if position.step < config.steps:
        raise Interrupted(saved, stop_reason)


def _starting_position(stored: Checkpoint | None, config: TrainConfig, feed: Feed) -> Position:
    """Where the run starts, less whatever the new settings and files make untrue."""
    photos = feed.photos.fingerprint
    held_out = feed.held_out_fingerprint()
    if stored is None:
        return Position(photos=photos, held_out=held_out)

    position = stored.position
    earlier = updated(TrainConfig(), stored.config)
    feed.unreadable.update(position.unreadable)
    if position.photos != photos:
        _log.warning("The photos have changed, so their order will differ from here on.")
    if position.step == config.steps:
        _log.warning("The run is at step %d already; raise --steps to go on.", position.step)

    if position.held_out is not None:
        same_files = position.held_out == held_out
    else:  # format version 1 does not say
        same_folders = earlier.val == config.val and earlier.mask_folder == config.mask_folder
        same_files = same_folders and (config.val is not None or position.photos == photos)
    same_settings = score_settings(earlier) == score_settings(config)
    if position.best is not None and not (same_files and same_settings):
        _log.warning("Validation has changed, so the next score starts %s anew.", checkpoint.BEST)
        position = replace(position, best=None)
    return replace(position, photos=photos, held_out=held_out)


def _read_next(batches: Iterator[Batch]) -> tuple[Batch | None, Exception | None]:
    """The next batch, or what kept it from being read, which all processes must hear of."""
    try:
        return next(batches, None), None
    except Exception as error:
        return None, error


def _validate_and_keep_best(
    trainer: Trainer,
    held_out: Callable[[], Iterable[Batch]],
    out: Path,
    position: Position,
    report: Report,
) -> None:
    """Training goes on even if there is no memory for this."""
    preview = checkpoint.preview(out, position.step)
    try:
        scores = trainer.between_steps(lambda: validate(trainer.task, held_out(), preview))
    except NoRoomError:
        _log.warning("No validation at step %d: out of memory.", position.step)
        return
    best = float("inf") if position.best is None else position.best
    if scores["perceptual"] < best:
        trainer.task.save(out / checkpoint.BEST)
        position.best = scores["perceptual"]
    report.validated(position.step, scores)


class _Saver:
    """Writes the checkpoint of wherever `position` has come to, at most once for each step."""

    def __init__(self, out: Path, trainer: Trainer, feed: Feed, position: Position) -> None:
        self._out = out
        self._trainer = trainer
        self._feed = feed
        self._position = position
        self._saved_step: int | None = None
        self._saved_time = time.monotonic()

    def save(self) -> None:
        if self._position.step == self._saved_step:
            return
        self._position.unreadable = sorted(self._feed.unreadable)
        checkpoint.write(self._out, self._trainer, self._position)
        self._saved_step = self._position.step
        self._saved_time = time.monotonic()

    def is_overdue(self) -> bool:
        return time.monotonic() > self._saved_time + _CHECKPOINT_SECONDS

    @contextlib.contextmanager
    def saving_on(self, *errors: type[BaseException]) -> Iterator[None]:
        """Save before one of `errors` goes on its way. Each must leave the state whole."""
        try:
            yield
        except errors:
            self.save()
            raise

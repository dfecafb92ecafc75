"""A run's folder, and the checkpoint that lets it go on."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock, Timeout

from uffc_fast.errors import InputError
from uffc_fast.files import PARTIAL
from uffc_fast.outputs import check_writable
from uffc_fast.training.report import EVENTS, LOG
from uffc_fast.training.trainer import Trainer
from uffc_fast.weights import tensors

CHECKPOINT = "checkpoint.safetensors"
MODEL = "model.safetensors"
BEST = "best.safetensors"
CONFIG = "config.yaml"
PREVIEWS = "previews"
_FILES = (CHECKPOINT, MODEL, BEST, CONFIG, LOG)


@dataclass
class Position:
    """Where a run stands, apart from its tensors."""

    step: int = 0
    best: float | None = None
    photos: int = 0  # the fingerprint of the list of files
    unreadable: list[str] = field(default_factory=list)
    held_out: int | None = None  # the fingerprint of the files that `best` was scored on


class Checkpoint(NamedTuple):
    """A checkpoint as it was read, with the format `version` of its file."""

    state: tensors.State
    position: Position
    config: dict[str, object]
    precision: str
    version: int


def preview(out: Path, step: int) -> Path:
    """Where the run in `out` keeps the validation sheet of `step`."""
    return out / PREVIEWS / f"{step:08d}.jpg"


def check_folder(out: Path) -> None:
    """Raise `InputError` unless all of a run's files can be written in `out`."""
    if out.is_file():
        raise InputError(f"{out} is a file; --out names the run's folder")
    for path in (*(out / name for name in _FILES), preview(out, 0), out / EVENTS / "events"):
        check_writable(path)


def refuse_existing(out: Path) -> None:
    """Raise `InputError` if a new run in `out` would replace any file."""
    found = [name for name in _FILES if os.path.lexists(out / name)]
    found += [f"{PREVIEWS}/{path.name}" for path in (out / PREVIEWS).glob("[0-9]" * 8 + ".jpg")]
    if found:
        advice = "continue it with --resume, or choose" if CHECKPOINT in found else "choose"
        raise InputError(f"{out} already holds {found[0]}; {advice} another --out")


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keep a second trainer out of `out`, and clear away what a killed one half wrote.

    Raises:
        InputError: another process holds the lock.
    """
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"another process is training in {out}") from None
    with lock:
        for folder in (out, out / PREVIEWS):
            for leftover in folder.glob(f"{PARTIAL}*"):
                shutil.rmtree(leftover)
        yield


def _compare_with_model(out: Path, state: tensors.State) -> None:
    """Format version 1 has no checksum, but the model file holds a second copy of the EMA.

    A kill between the two writes leaves most of their tensors different, and damage only a few.
    """
    try:
        model = tensors.read(out / MODEL)[0]
    except (InputError, OSError):
        return  # then there is no good model to lose
    ema = tensors.under(state, tensors.AVERAGE)
    different = [k for k in model if k in ema and not torch.equal(model[k], ema[k])]
    if 0 < len(different) < len(model) / 4:
        raise InputError(
            f"{out / CHECKPOINT} or {MODEL} is damaged: they differ in {different[0]} "
            "(if it is the model, move that away and resume)"
        )


def _read_checked(out: Path, task_key: str) -> Checkpoint:
    path = out / CHECKPOINT
    state, header = tensors.read(path)
    if "step" not in header and "good_steps" not in state:
        raise InputError(f"{path} is a model, not a checkpoint; use it with --init")
    try:
        position = Position(
            step=header["step"],
            best=header["best"],
            photos=header["photos"],
            unreadable=header["unreadable"],
            held_out=header.get("held_out"),
        )
        config, precision = header["config"], header["precision"]
    except KeyError as error:
        raise InputError(f"{path} is damaged: its header lacks {error}") from error
    if task_key not in header:
        raise InputError(f"{out} was started by the other of `uffc train` and `uffc train-mae`")
    tensors.check_finite(state, path)
    if header[tensors.VERSION] == 1:
        _compare_with_model(out, state)
    return Checkpoint(state, position, config, precision, header[tensors.VERSION])


def read(out: Path, task_key: str) -> Checkpoint:
    """The checkpoint of a run.

    Args:
        out: the run's folder.
        task_key: the key that the task's `header` has: `architecture` or `mae`.

    Raises:
        InputError: there is none, it is damaged, or it is of the other task.
    """
    if not (out / CHECKPOINT).is_file():
        raise InputError(f"nothing to resume: {out / CHECKPOINT} does not exist")
    try:
        return _read_checked(out, task_key)
    except InputError as error:
        if not (out / MODEL).is_file():
            raise
        raise InputError(
            f"{error}. Nothing was changed; --init {out / MODEL} starts a new run from its weights"
        ) from error


@torch.no_grad()
def restore(trainer: Trainer, stored: Checkpoint) -> None:
    """Copy the tensors of `stored` into `trainer`, and let go of them.

    Raises:
        InputError: their names or shapes differ from the trainer's.
    """
    live = trainer.optimiser.state()
    tensors.check_shapes(live, stored.state, "the checkpoint, with these settings,")
    if stored.precision != trainer.task.precision:
        del live["scale"]
    for key, tensor in live.items():
        tensor.copy_(stored.state[key])
    trainer.task.ease(max(0, stored.position.step - 1))  # as the last step left it
    stored.state.clear()


def write(out: Path, trainer: Trainer, position: Position) -> None:
    """Replace the checkpoint in `out` with `trainer` at `position`, and then the model."""
    task = trainer.task
    header = task.header() | asdict(position)
    header |= {"config": asdict(task.config), "precision": task.precision}
    tensors.write(out / CHECKPOINT, trainer.optimiser.state(), header, tensors.CHECKPOINT_VERSION)
    task.save(out / MODEL)

"""A run's folder, and the checkpoint that lets it go on."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from uffc_fast.errors import InputError
from uffc_fast.files import PARTIAL
from uffc_fast.training.learner import Learner
from uffc_fast.training.report import LOG
from uffc_fast.weights import tensors

CHECKPOINT = "checkpoint.safetensors"
MODEL = "model.safetensors"
BEST = "best.safetensors"
CONFIG = "config.yaml"
PREVIEWS = "previews"


@dataclass
class Position:
    """Where a run stands, apart from its tensors."""

    step: int = 0
    best: float | None = None
    photos: int = 0  # the fingerprint of the list of files
    unreadable: list[str] = field(default_factory=list)


def refuse_existing(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; --out names the run's folder")
    if found := [name for name in (CHECKPOINT, MODEL, BEST, CONFIG, LOG) if (out / name).exists()]:
        advice = "continue it with --resume, or choose" if CHECKPOINT in found else "choose"
        raise InputError(f"{out} already holds {found[0]}; {advice} another --out")


@contextlib.contextmanager
def owning(out: Path) -> Iterator[None]:
    """Keep a second trainer out, and clear away what a killed one half wrote."""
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


def read(out: Path, holding: str) -> tuple[tensors.State, dict[str, Any]]:
    """`holding` is the key of the header that tells a generator's run from an MAE's."""
    if not (out / CHECKPOINT).is_file():
        raise InputError(f"nothing to resume: {out / CHECKPOINT} does not exist")
    state, header = tensors.read(out / CHECKPOINT)
    if "step" not in header:
        raise InputError(f"{out / CHECKPOINT} is a model, not a checkpoint; use it with --init")
    if holding not in header:
        raise InputError(f"{out} was started by the other of `uffc train` and `uffc train-mae`")
    return state, header


@torch.no_grad()
def restore(learner: Learner[Any], state: tensors.State, header: Mapping[str, Any]) -> Position:
    live = learner.state()
    tensors.check_shapes(live, state, "the checkpoint, with these settings,")
    for key, tensor in live.items():
        if key != "scale" or header["precision"] == learner.precision:
            tensor.copy_(state[key])
    return Position(**{name: header[name] for name in asdict(Position())})


def write(out: Path, learner: Learner[Any], position: Position) -> None:
    header = {"config": asdict(learner.config), "precision": learner.precision}
    tensors.write(out / CHECKPOINT, learner.state(), learner.header() | header | asdict(position))
    learner.save(out / MODEL)

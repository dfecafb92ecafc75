"""Starting, fine-tuning or resuming a run."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from uffc_fast.console import working
from uffc_fast.errors import InputError
from uffc_fast.hardware import announce, pick_device, resolve_precision
from uffc_fast.models.config import MAE
from uffc_fast.models.generator import Generator
from uffc_fast.models.mae import SIDE, Mae
from uffc_fast.ops import backends
from uffc_fast.settings import updated
from uffc_fast.training import checkpoint, distributed, initial, loop, memory
from uffc_fast.training.checkpoint import Checkpoint
from uffc_fast.training.config import TrainConfig, migration, resolve, unused
from uffc_fast.training.config.resolve import Given
from uffc_fast.training.feed import Feed
from uffc_fast.training.memory import allocator
from uffc_fast.training.memory.allocator import GIB, Budget
from uffc_fast.training.tasks import mae, networks
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.training.tasks.protocol import MemorySettings, Task
from uffc_fast.training.trainer import Trainer
from uffc_fast.weights.conversion import can_convert
from uffc_fast.weights.pretrained import load_mae

_log = logging.getLogger("uffc_fast")

Place = str | os.PathLike[str]


def train(
    folder: Place,
    out: Place,
    preset: str | None = None,
    *,
    config: str | Path | None = None,
    init: Place | None = None,
    resume: bool = False,
    **overrides: object,
) -> Generator:
    """Train an inpainting model on a folder of photos.

    Args:
        folder: the photos, in any formats and subfolders.
        out: the run's folder.
        preset: the architecture and recipe to start from; by default `uffc`.
        config: a YAML file of settings, which take precedence over the preset's.
        init: a model to fine-tune.
        resume: continue the run in `out`.
        overrides: settings that take precedence over all, such as `steps=500` or `loss={"l1": 5}`.

    Returns:
        The EMA of the model, which is also saved in `out`.

    Raises:
        InputError: a setting or a file cannot be used, or a step cannot fit in memory.
        TrainingError: the run cannot go on.
    """
    out = Path(out)
    given = resolve.requested(preset, config, overrides)
    _check_request(out, given, init, resume)
    stored = None
    start = None
    if resume:
        settings, stored = _read_run(out, "architecture", given)
    elif init is not None:
        settings, start = initial.read(init, given)
    else:
        settings = resolve.from_scratch(given)
    unused.check(settings, overrides)

    with _process_setup(settings, out, is_new=not resume) as (device, budget):
        feed = Feed(Path(folder), out, settings)
        (fastest, *leaner), graphs = _fit_into(budget, settings, device)
        built = networks.build(settings, start)
        # Building settles the position maps' size and the MAE's digest, and the run keeps them.
        settings = replace(settings, model=built.generator.config)
        task = Inpainting(settings, device, built)
        _announce(task, feed, stored)
        if start is not None and distributed.rank() == 0:
            initial.announce(settings, start)
            if can_convert(start.generator.config, settings.model):
                initial.report_conversion(start.generator, task.model, feed)
        del start  # its weights have been copied
        trainer = Trainer(task, memory=fastest, fallbacks=leaner, graphs=graphs)
        loop.run(trainer, feed, out, stored)
    return task.ema


def train_mae(
    folder: Place,
    out: Place,
    *,
    config: str | Path | None = None,
    init: Place | None = None,
    resume: bool = False,
    **overrides: object,
) -> Mae:
    """Fine-tune the masked autoencoder on a folder of photos.

    The arguments and the errors are those of `train`. `init` is by default
    `facebook/vit-mae-base`.

    Returns:
        The EMA of the MAE. Its file in `out` is for the setting `model.mae` of a model with priors.
    """
    out = Path(out)
    given = resolve.requested(None, config, overrides)
    _check_request(out, given, init, resume)
    stored = None
    if resume:
        settings, stored = _read_run(out, "mae", given)
        source = str(out / checkpoint.CHECKPOINT)
    else:
        settings = updated(mae.RECIPE, given)
        source = MAE if init is None else str(init)
    unused.check_for_mae(settings, overrides)
    if settings.size != SIDE or settings.min_size:
        raise InputError(f"the MAE always works at {SIDE} px")

    with _process_setup(settings, out, is_new=not resume) as (device, _):
        feed = Feed(Path(folder), out, settings)
        task = mae.MaskedAutoencoding(settings, device, load_mae(source))
        _announce(task, feed, stored)
        loop.run(Trainer(task), feed, out, stored)
    return task.ema


def _announce(task: Task, feed: Feed, stored: Checkpoint | None) -> None:
    """The line that a run opens with."""
    if distributed.rank() > 0:
        return
    ranks, steps = distributed.ranks(), task.config.steps
    parameters = sum(weight.numel() for weight in task.networks["model"].parameters())
    found = (
        f"{f' x {ranks}' if ranks > 1 else ''} in {task.precision}",
        f"{len(feed.photos):,} photos, {len(feed.held_out):,} held out",
        f"{parameters:,} parameters",
        f"resumed from step {stored.position.step:,} of {steps:,}"
        if stored
        else f"{steps:,} steps",
    )
    announce(task.device, "; ".join(found))


def _check_request(out: Path, given: Given, init: Place | None, resume: bool) -> None:
    """Raise `InputError` for a folder, a device or a pair of options that a run cannot use."""
    if resume and init is not None:
        raise InputError("--init starts a new run, and --resume continues one; give only one")
    checkpoint.check_folder(out)
    if not resume:
        checkpoint.refuse_existing(out)
    if "device" in given:
        pick_device(given["device"])


def _read_run(out: Path, task_key: str, given: Given) -> tuple[TrainConfig, Checkpoint]:
    """The settings to go on with, and the checkpoint. `task_key` is as for `checkpoint.read`."""
    stored = checkpoint.read(out, task_key)
    settings = stored.config
    if stored.version == 1:
        settings = migration.from_version_1(settings, given.get("steps"))
    return resolve.resumed(settings, given, stored.position.step), stored


@contextlib.contextmanager
def _cudnn_benchmark() -> Iterator[None]:
    previous = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous


@contextlib.contextmanager
def _process_setup(
    config: TrainConfig, out: Path, is_new: bool
) -> Iterator[tuple[torch.device, Budget]]:
    """Everything process-wide that a run changes, and changes back."""
    backend = backends.current() if config.backend == "auto" else config.backend
    with contextlib.ExitStack() as stack:
        device = stack.enter_context(distributed.process_group(config.device))
        stack.enter_context(backends.use_backend(backend))
        if distributed.rank() == 0:
            stack.enter_context(checkpoint.locked(out))
            if is_new:  # again, now that no other trainer can start one
                checkpoint.refuse_existing(out)
        if device.type == "cuda":  # a run repeats its shapes, so cuDNN's own trials are repaid
            stack.enter_context(_cudnn_benchmark())
        distributed.barrier()
        budget = stack.enter_context(allocator.limited(device, config.memory))
        yield device, budget


def _fit_into(
    budget: Budget, config: TrainConfig, device: torch.device
) -> tuple[list[MemorySettings], bool]:
    """The memory settings that fit, fastest first, and whether to use CUDA graphs."""
    candidates = memory.fastest_to_leanest(config)
    first = 0
    need = memory.upper_bound(config)
    if 2 * need > budget.bytes:
        precision = resolve_precision(config.precision, device)
        with working("planning the memory of a step"):
            plan = memory.Planner(config, precision, budget.margin).fit(budget.bytes)
        first = candidates.index(plan.settings)
        need = plan.total
        if first:
            _log.warning("To fit in %.1f GiB: %s.", budget.bytes / GIB, plan.settings.describe())
    # Eager steps and graphs do not share memory, so graphs need room for two steps.
    has_room = config.min_size is None and 2 * need <= budget.bytes
    return candidates[first:], config.cuda_graphs and device.type == "cuda" and has_room

"""Starting, fine-tuning or resuming a run."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from uffc_fast.errors import InputError
from uffc_fast.hardware import announce, fastest_precision, pick_device
from uffc_fast.models.generator import Generator
from uffc_fast.ops import backends
from uffc_fast.settings import updated
from uffc_fast.training import (
    checkpoint,
    distributed,
    idle,
    loop,
    memory,
    migration,
    networks,
    resolve,
    schedule,
    validation,
)
from uffc_fast.training.checkpoint import Checkpoint, Position
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.feed import Feed
from uffc_fast.training.inpainting import Inpainting, Networks
from uffc_fast.training.learner import Learner
from uffc_fast.training.memory import allocator
from uffc_fast.training.memory.allocator import GIB, Budget
from uffc_fast.training.stepper import Stepper
from uffc_fast.weights import tensors
from uffc_fast.weights.models import discriminator_from, generator_from
from uffc_fast.weights.sources import locate

_log = logging.getLogger("uffc_fast")

Place = str | os.PathLike[str]


@contextlib.contextmanager
def _session(config: TrainConfig, out: Path, fresh: bool) -> Iterator[tuple[torch.device, Budget]]:
    """Everything process-wide that a run changes, and changes back."""
    backend = backends.current() if config.backend == "auto" else config.backend
    with contextlib.ExitStack() as stack:
        device = stack.enter_context(distributed.joined(config.device))
        stack.enter_context(backends.use_backend(backend))
        if distributed.rank() == 0:
            announce(device)
            stack.enter_context(checkpoint.owning(out))
            if fresh:  # again, now that no other trainer can start one
                checkpoint.refuse_existing(out)
        if device.type == "cuda":  # a run repeats its shapes, so cuDNN's own trials are repaid
            stack.callback(
                setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark
            )
            torch.backends.cudnn.benchmark = True
        distributed.largest(0)
        yield device, stack.enter_context(allocator.limited(device, config.memory))


def _choose_savings(config: TrainConfig, device: torch.device, budget: Budget) -> tuple[int, bool]:
    """The rung of `memory.ladder` to start on, and whether to use CUDA graphs."""
    need, rung = memory.ceiling(config), 0
    if 2 * need > budget.bytes:
        precision = fastest_precision(device) if config.precision == "auto" else config.precision
        plan = memory.planner_for(config, precision, budget.margin).fit(budget.bytes)
        need, rung = plan.total, memory.ladder(config).index(plan.savings)
        if rung:
            _log.warning("To fit in %.1f GiB: %s.", budget.bytes / GIB, plan.savings.describe())
    # Eager steps and graphs do not share memory, so graphs need room for two steps.
    room = config.min_size is None and 2 * need <= budget.bytes
    return rung, config.cuda_graphs and device.type == "cuda" and room


def prepare(out: Path, given: Mapping[str, Any], init: Place | None, resume: bool) -> None:
    """Raise `InputError` for a folder, a device or a pair of options that a run cannot use."""
    if resume and init is not None:
        raise InputError("--init starts a new run, and --resume continues one; give only one")
    checkpoint.check_folder(out)
    if not resume:
        checkpoint.refuse_existing(out)
    if "device" in given:
        pick_device(given["device"])


def resuming(out: Path, holding: str, given: Mapping[str, Any]) -> tuple[TrainConfig, Checkpoint]:
    """The settings to go on with, and the checkpoint. `holding` is as for `checkpoint.read`."""
    stored = checkpoint.read(out, holding)
    settings = stored.config
    if stored.version == 1:
        settings = migration.from_version_1(settings, given.get("steps"))
    return resolve.resumed(settings, given, stored.position.step), stored


def _position(stored: Checkpoint | None, config: TrainConfig, feed: Feed) -> Position:
    """Where the run starts, less whatever the new settings and files make untrue."""
    photos, held_out = feed.photos.fingerprint, feed.held_out_fingerprint()
    if stored is None:
        return Position(photos=photos, held_out=held_out)
    position, before = stored.position, updated(TrainConfig(), stored.config)
    feed.unreadable.update(position.unreadable)
    if position.photos != photos:
        _log.warning("The photos have changed, so their order will differ from here on.")
    if position.step == config.steps:
        _log.warning("The run is at step %d already; raise --steps to go on.", position.step)

    if position.held_out is not None:
        same_files = position.held_out == held_out
    else:  # format version 1 does not say
        same_folders = (before.val, before.mask_folder) == (config.val, config.mask_folder)
        same_files = same_folders and (config.val is not None or position.photos == photos)
    same_terms = validation.terms(before) == validation.terms(config)
    if position.best is not None and not (same_files and same_terms):
        _log.warning("Validation has changed, so the next score starts %s anew.", checkpoint.BEST)
        position = replace(position, best=None)
    return replace(position, photos=photos, held_out=held_out)


def launch(
    config: TrainConfig,
    folder: Place,
    out: Path,
    stored: Checkpoint | None,
    make: Callable[[torch.device, Budget], tuple[Learner[Any], Stepper]],
) -> Learner[Any]:
    """Train what `make` builds, from the start or from the checkpoint `stored`."""
    with _session(config, out, stored is None) as (device, budget):
        feed = Feed(Path(folder), out, config)
        learner, stepper = make(device, budget)
        if stored is not None:
            checkpoint.restore(learner, stored)
        for surprise in schedule.surprises(config):
            _log.warning("%s", surprise)
        loop.run(learner, stepper, feed, out, _position(stored, config, feed))
    return learner


def _starting_point(init: Place, given: Mapping[str, Any]) -> tuple[TrainConfig, Networks]:
    path = locate(init)
    state, header = tensors.read(path)
    start = Networks(generator_from(state, header, path), discriminator_from(state, path))
    config = resolve.fine_tuning(given, start.generator.config, start.discriminator is not None)
    alone = schedule.scheduled(config).discriminator_warmup
    if start.discriminator is not None:
        width = start.discriminator.width
        if config.loss.needs_discriminator and given.get("discriminator_width", width) != width:
            raise InputError(f"the discriminator in {path} needs discriminator_width={width}")
        config = replace(config, discriminator_width=width)
    elif config.loss.needs_discriminator and alone:
        _log.warning("A new discriminator trains alone for %d steps first.", alone)
    if config.freeze_norm:
        _log.warning("BatchNorm's statistics are frozen.")
    return config, start


def train(
    folder: Place,
    out: Place,
    preset: str | None = None,
    *,
    config: str | Path | None = None,
    init: Place | None = None,
    resume: bool = False,
    **overrides: Any,
) -> Generator:
    """Train on a folder of photos, and return the model that is also saved in `out`.

    Settings come from `preset`, then the YAML file `config`, then `overrides`, such as
    `steps=500` or `loss={"l1": 5}`. `init` fine-tunes a model; `resume` continues the run in `out`.

    Raises `InputError` for a setting or file that cannot be used, and `TrainingError` if the run
    cannot go on.
    """
    out = Path(out)
    given = resolve.requested(preset, config, overrides)
    prepare(out, given, init, resume)
    stored, start = None, None
    if resume:
        settings, stored = resuming(out, "architecture", given)
    elif init is not None:
        settings, start = _starting_point(init, given)
    else:
        settings = resolve.from_scratch(given)
    idle.check(settings, overrides)

    def make(device: torch.device, budget: Budget) -> tuple[Inpainting, Stepper]:
        nonlocal start
        rung, graphs = _choose_savings(settings, device, budget)
        built, start = networks.build(settings, start), None
        # Building settles the position maps' size and the MAE's digest, and the run keeps them.
        learner = Inpainting(replace(settings, model=built.generator.config), device, built)
        learner.savings, *leaner = memory.ladder(settings)[rung:]
        return learner, Stepper(learner, leaner, graphs)

    return launch(settings, folder, out, stored, make).average

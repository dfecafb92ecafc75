"""Starting, fine-tuning or resuming a run."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from uffc_fast.hardware import announce, fastest_precision
from uffc_fast.models.generator import Generator
from uffc_fast.ops import backends
from uffc_fast.training import (
    allocator,
    checkpoint,
    distributed,
    loop,
    memory,
    networks,
    planning,
    resolve,
)
from uffc_fast.training.allocator import GIB, Budget
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.feed import Feed
from uffc_fast.training.inpainting import Inpainting, Networks
from uffc_fast.training.learner import Learner
from uffc_fast.training.stepper import Stepper
from uffc_fast.weights import tensors
from uffc_fast.weights.models import discriminator_from, generator_from
from uffc_fast.weights.sources import locate

_log = logging.getLogger("uffc_fast")

Place = str | os.PathLike[str]
Stored = tuple[tensors.State, dict[str, Any]]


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
        plan = planning.planner(config, precision, budget.margin).fit(budget.bytes)
        need, rung = plan.total, memory.ladder(config).index(plan.savings)
        if rung:
            _log.warning("To fit in %.1f GiB: %s.", budget.bytes / GIB, plan.savings.describe())
    # Eager steps and graphs do not share memory, so graphs need room for two steps.
    room = config.min_size is None and 2 * need <= budget.bytes
    return rung, config.cuda_graphs and device.type == "cuda" and room


def launch(
    config: TrainConfig,
    folder: Place,
    out: Path,
    stored: Stored | None,
    make: Callable[[torch.device, Budget], tuple[Learner[Any], Stepper]],
) -> Learner[Any]:
    """Train what `make` builds, from the start or from the checkpoint `stored`."""
    with _session(config, out, stored is None) as (device, budget):
        feed = Feed(Path(folder), out, config)
        learner, stepper = make(device, budget)
        position = checkpoint.Position(photos=feed.photos.fingerprint)
        if stored is not None:
            position = checkpoint.restore(learner, *stored)
            stored[0].clear()
            feed.unreadable.update(position.unreadable)
            if position.photos != feed.photos.fingerprint:
                _log.warning("The photos have changed, so their order will differ from here on.")
                position.photos = feed.photos.fingerprint
            if position.step >= config.steps:
                _log.warning(
                    "The run is at step %d already; raise --steps to go on.", position.step
                )
        loop.run(learner, stepper, feed, out, position)
    return learner


def _starting_point(init: Place, given: Mapping[str, Any]) -> tuple[TrainConfig, Networks]:
    path = locate(init)
    state, header = tensors.read(path)
    start = Networks(generator_from(state, header, path), discriminator_from(state, path))
    config = resolve.fine_tuning(given, start.generator.config, start.discriminator is not None)
    if start.discriminator is not None:
        config = replace(config, discriminator_width=start.discriminator.width)
    elif config.loss.needs_discriminator and config.discriminator_warmup:
        _log.warning(
            "A new discriminator trains alone for %d steps first.", config.discriminator_warmup
        )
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
    """
    out, given, stored, start = Path(out), resolve.requested(preset, config, overrides), None, None
    if resume:
        stored = checkpoint.read(out, "architecture")
        settings = resolve.resumed(stored[1]["config"], given)
    else:
        checkpoint.refuse_existing(out)
        settings, start = (
            _starting_point(init, given) if init else (resolve.from_scratch(given), None)
        )

    def make(device: torch.device, budget: Budget) -> tuple[Inpainting, Stepper]:
        nonlocal start
        rung, graphs = _choose_savings(settings, device, budget)
        built, start = networks.build(settings, start), None
        # Building settles the position maps' size and the MAE's digest, and the run keeps them.
        learner = Inpainting(replace(settings, model=built.generator.config), device, built)
        learner.savings, *leaner = memory.ladder(settings)[rung:]
        return learner, Stepper(learner, leaner, graphs)

    return launch(settings, folder, out, stored, make).average

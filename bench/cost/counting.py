"""Running a training step or a picture on the stand-in, and counting what it launches."""

import bisect
import contextlib
import functools
import importlib.metadata
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.profiler import record_function

import uffc_fast as uf
from bench.cost import inductor, parts
from bench.cost.cards import Card
from bench.cost.cases import STOCK, Case, Count
from bench.cost.device import DEVICE, standing_in
from bench.cost.launches import Launches, merged, traffic
from bench.cost.recorder import recording
from bench.speed import stock
from uffc_fast.data.batches import Batch
from uffc_fast.errors import InputError
from uffc_fast.hardware import autocast, resolve_precision
from uffc_fast.inference.packing import packed
from uffc_fast.training import memory
from uffc_fast.training.config import TrainConfig, resolve
from uffc_fast.training.memory.allocator import GIB, MARGIN, RUNTIME, WORKSPACE
from uffc_fast.training.memory.tally import Tally
from uffc_fast.training.optimiser import Optimiser
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.training.tasks.protocol import MemorySettings
from uffc_fast.training.trainer import Trainer


class _CompiledTally(Tally):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def _batch(config: TrainConfig) -> Batch:
    image = torch.empty(config.batch, 3, config.size, config.size, device=DEVICE)
    return Batch(image, torch.empty_like(image[:, :1]))


@contextlib.contextmanager
def _compiler(path: str) -> Iterator[stock.Compiler]:
    if path == STOCK:
        with inductor.scheduling():
            yield stock.compiled(backend=inductor.scheduled)
    else:
        yield stock.eager


def memory_of(task: Inpainting, optimiser: Optimiser, settings: MemorySettings) -> float:
    """Bytes that a step needs, as the planner reckons them, but with compiled graphs too."""
    with recording(task.config.backend), _CompiledTally() as tally:
        task.backward(_batch(task.config), task.heaviest_phase(), optimiser.scale, settings)
    optimiser.zero_grad()
    kept = traffic(optimiser.state(), [network.state_dict() for network in task.frozen()])
    return kept + tally.peak * (1 + MARGIN) + RUNTIME + WORKSPACE


def _fastest_that_fits(task: Inpainting, optimiser: Optimiser, gib: float) -> MemorySettings:
    candidates = memory.fastest_to_leanest(task.config)
    first = bisect.bisect(
        candidates, False, key=lambda s: memory_of(task, optimiser, s) <= gib * GIB
    )
    if first == len(candidates):
        raise InputError(
            f"stock does not fit in {gib:g} GiB, even with {candidates[-1].describe()}"
        )
    return candidates[first]


@functools.cache
def _planned(config: TrainConfig) -> MemorySettings:
    """Remembered, since all the fast back ends have the plan of `torch`."""
    assert config.memory is not None
    precision = resolve_precision(config.precision, device=None)
    return memory.Planner(config, precision).fit(config.memory * GIB).settings


def step(config: TrainConfig, path: str, card: Card) -> tuple[list[Launches], MemorySettings]:
    """The average step of a long run: R1 is charged for the share of steps that have it.

    Under a budget, our paths save what `uffc train` would, and stock as little as it can.
    """
    settings = MemorySettings(chunk=config.batch)
    if config.memory is not None and path != STOCK:
        settings = _planned(config if path == "reference" else replace(config, backend="torch"))
    with standing_in(card), _compiler(path) as compiler:
        with DEVICE:
            networks = memory.stand_in_networks(config)
        if path == STOCK:
            task: Inpainting = stock.StockStep(config, DEVICE, networks, compiler)
        else:
            task = Inpainting(config, DEVICE, networks)
        trainer = Trainer(task)
        optimiser = trainer.optimiser
        if path == STOCK and config.memory is not None:
            settings = _fastest_that_fits(task, optimiser, config.memory)
        trainer.memory = settings
        batch = _batch(config)
        with recording(config.backend) as recorder:
            optimiser.set_rates(0)
            optimiser.step(trainer.backward(batch, task.heaviest_phase()))
            optimiser.update_ema(0)
    share = 1 / config.loss.r1_every
    return [row.times(share) if row.part == parts.R1 else row for row in recorder.rows], settings


def picture(config: TrainConfig, path: str, card: Card) -> list[Launches]:
    """The network alone, with BatchNorm folded, and without the copies to and from the host."""
    with standing_in(card), _compiler(path) as compiler, torch.no_grad():
        with DEVICE:
            model, batch = memory.stand_in_networks(config).generator.eval(), _batch(config)
        if config.backend == "reference":
            model = stock.stock_generator(model, config.precision, compiler)
        else:
            model = packed(model, getattr(torch, config.precision))
        # Ours twice, since the first picture prepares the weights.
        for _ in range(1 if config.backend == "reference" else 2):
            with (
                recording(config.backend) as recorder,
                autocast(DEVICE, config.precision),
                record_function(parts.GENERATOR),
            ):
                model.complete(batch.image, batch.mask)
    return recorder.rows


def _versions() -> str:
    found = f"uffc-fast {uf.__version__}, torch {torch.__version__}"
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found += f", Triton {importlib.metadata.version('triton')}"
    return found


def count(case: Case, path: str, card: Card) -> Count:
    """Count `case` on `path`. Raises `InputError` for a case that `card` cannot run."""
    precision = case.precision_on(card)
    if precision == "bfloat16" != card.half:
        raise InputError(f"a {card.name} has no bfloat16")
    config = resolve.from_scratch(
        {
            "preset": case.preset,
            "size": case.size,
            "batch": case.batch,
            "precision": precision,
            "memory": case.memory,
            "backend": "reference" if path == STOCK else path,
        }
    )
    traded = ""
    if case.training:
        rows, settings = step(config, path, card)
        traded = "" if case.memory is None else settings.describe()
    else:
        rows = picture(config, path, card)
    return Count(case, path, card.name, _versions(), merged(rows), traded)

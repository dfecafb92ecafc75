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
from bench.cost.cases import HALF, STOCK, Case, Count
from bench.cost.device import DEVICE, standing_in
from bench.cost.launches import Launches, merged, traffic
from bench.cost.recorder import recording
from bench.speed import stock
from uffc_fast.data.batches import Batch
from uffc_fast.errors import InputError
from uffc_fast.hardware import autocast
from uffc_fast.inference.packing import packed
from uffc_fast.training import memory, resolve
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.inpainting import Inpainting
from uffc_fast.training.learner import Savings
from uffc_fast.training.memory.allocator import GIB, MARGIN, RUNTIME
from uffc_fast.training.memory.planner import ladder
from uffc_fast.training.memory.tally import Tally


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


def memory_of(learner: Inpainting, savings: Savings) -> float:
    """Bytes that a step needs, as the planner reckons them, but with compiled graphs too."""
    learner.savings = savings
    with recording(learner.config.backend), _CompiledTally() as tally:
        learner.gradients(_batch(learner.config), learner.heaviest_phase())
    for network in learner.networks.values():
        network.zero_grad()
    kept = traffic(learner.state(), [network.state_dict() for network in learner.frozen()])
    return kept + tally.peak * (1 + MARGIN) + RUNTIME


def _fastest_that_fits(learner: Inpainting, gib: float) -> Savings:
    steps = ladder(learner.config)
    first = bisect.bisect(steps, False, key=lambda s: memory_of(learner, s) <= gib * GIB)
    if first == len(steps):
        raise InputError(f"stock does not fit in {gib:g} GiB, even with {steps[-1].describe()}")
    return steps[first]


@functools.cache
def _planned(config: TrainConfig) -> Savings:
    """Remembered, since all the fast back ends have the plan of `torch`."""
    assert config.memory is not None
    return memory.planner_for(config, config.precision).fit(config.memory * GIB).savings


def step(config: TrainConfig, path: str, card: Card) -> tuple[list[Launches], Savings]:
    """The average step of a long run: R1 is charged for the share of steps that have it.

    Under a budget, our paths save what `uffc train` would, and stock as little as it can.
    """
    savings = Savings(chunk=config.batch)
    if config.memory is not None and path != STOCK:
        savings = _planned(config if path == "reference" else replace(config, backend="torch"))
    with standing_in(card), _compiler(path) as compiler:
        with DEVICE:
            networks = memory.stand_in_networks(config)
        if path == STOCK:
            learner: Inpainting = stock.StockStep(config, DEVICE, networks, compiler)
            if config.memory is not None:
                savings = _fastest_that_fits(learner, config.memory)
        else:
            learner = Inpainting(config, DEVICE, networks)
        learner.savings, batch = savings, _batch(config)
        with recording(config.backend) as recorder:
            learner.before(0)
            learner.update(batch, learner.heaviest_phase())
            learner.after(0)
    share = 1 / config.loss.r1_every
    return [row.times(share) if row.part == parts.R1 else row for row in recorder.rows], savings


def picture(config: TrainConfig, path: str, card: Card) -> list[Launches]:
    """The network alone, with BatchNorm folded, and without the copies to and from the host."""
    with standing_in(card), _compiler(path) as compiler, torch.no_grad():
        with DEVICE:
            model, batch = memory.stand_in_networks(config).generator.eval(), _batch(config)
        if config.backend == "reference":
            model = stock.stock_generator(model, config.precision, compiler)
        else:
            model = packed(model, getattr(torch, config.precision))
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
    precision = card.half if case.precision == HALF else case.precision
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
        rows, savings = step(config, path, card)
        traded = "" if case.memory is None else savings.describe()
    else:
        rows = picture(config, path, card)
    return Count(case, path, card.name, _versions(), merged(rows), traded)

"""Predicting a step's memory on fake tensors, and choosing the fastest settings that fit."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves

from uffc_fast.data.batches import Batch
from uffc_fast.errors import InputError
from uffc_fast.hardware import Precision
from uffc_fast.models.config import MIN_SIDE
from uffc_fast.ops import backends
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.memory.allocator import GIB, MARGIN, RUNTIME
from uffc_fast.training.memory.stand_ins import stand_in_networks
from uffc_fast.training.memory.tally import MemoizedPrimitives, Tally
from uffc_fast.training.optimiser import Optimiser
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.training.tasks.protocol import MemorySettings


@dataclass(frozen=True)
class Plan:
    settings: MemorySettings
    parts: dict[str, float]  # bytes

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def _bytes(*things: Any) -> int:
    states = [t.state_dict() if isinstance(t, nn.Module) else t for t in things]
    return sum(t.numel() * t.element_size() for t in tree_leaves(states) if isinstance(t, Tensor))


class _Rehearsal(Inpainting):
    repeats = 1

    def slices(self, count: int, length: int) -> Iterator[tuple[slice, float]]:
        """Equal runs take equal memory, except that a second split finds gradients in place."""
        return itertools.islice(super().slices(count, length), self.repeats)


class Planner:
    def __init__(self, config: TrainConfig, precision: Precision, margin: float = MARGIN) -> None:
        self._margin = margin
        self.config, self._mode = config, FakeTensorMode()
        with torch.device("meta"):
            networks = stand_in_networks(config)
            if networks.mae is not None:
                networks.mae.drops_hidden_tokens = False  # a fake mask has no patches to count
            task = _Rehearsal(replace(config, precision=precision), torch.device("meta"), networks)
            optimiser = Optimiser(task)
        self._task = task
        exchanged = [bucket.flat for bucket in optimiser.buckets.values()]
        self._fixed = {
            "weights": (weights := _bytes(*task.networks.values())),
            "optimiser and average": _bytes(optimiser.state(), exchanged) - weights,
            "frozen networks": _bytes(*task.frozen()),
        }
        # Only fake tensors have a device, and so autocast and the real choice of layouts.
        for network in (*task.networks.values(), *task.frozen()):
            state = network.state_dict().items()
            with self._mode:
                fakes = {
                    k: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype) for k, t in state
                }
            network.load_state_dict(fakes, assign=True)
        task.device = torch.device("cpu")
        self._tally = Tally()
        self._primitives: Any = MemoizedPrimitives(self._tally)
        self.predict = functools.cache(self._predict)

    def _predict(self, settings: MemorySettings, size: int, batch: int) -> Plan:
        task, tally = self._task, self._tally
        start = tally.peak = tally.live
        task.repeats = min(settings.splits, 2)
        networks = list(task.networks.values())
        literal = self.config.backend == "reference"
        backend = (
            backends.use_backend("reference")
            if literal
            else backends.substituted(self._primitives, FakeTensor)
        )
        with self._mode, backend, tally:
            fake = Batch(torch.empty(batch, 3, size, size), torch.empty(batch, 1, size, size))
            task.backward(fake, task.heaviest_phase(), memory=settings)
            for network in networks:
                network.zero_grad()
        moving = {
            "activations and gradients": tally.peak - start,
            "workspaces": self._margin * (tally.peak - start),
        }
        return Plan(settings, {**self._fixed, **moving, "runtime": RUNTIME})

    def fit(self, budget: float) -> Plan:
        """The first of `fastest_to_leanest` that fits, or an error that says what would."""
        size, batch = self.config.size, self.config.batch
        steps = fastest_to_leanest(self.config)
        if self.predict(steps[0], size, batch).total <= budget:
            return self.predict(steps[0], size, batch)
        first = bisect.bisect(
            steps, False, 1, key=lambda s: self.predict(s, size, batch).total <= budget
        )
        if first < len(steps):
            return self.predict(steps[first], size, batch)
        raise InputError(self._refusal(steps[-1], budget))

    def _refusal(self, leanest: MemorySettings, budget: float) -> str:
        size, batch = self.config.size, self.config.batch
        need = self.predict(leanest, size, batch).total
        message = f"{size} px x {batch} needs at least {need / GIB:.1f} GiB, not {budget / GIB:.1f}"
        sizes = range(MIN_SIDE, size + 1, MIN_SIDE)
        single = leanest._replace(splits=1)
        fitting = bisect.bisect(
            sizes, False, key=lambda s: self.predict(single, s, 1).total > budget
        )
        if not fitting:
            return f"{message}; no size fits, so choose a smaller preset"
        return f"{message}; --size {sizes[fitting - 1]} --batch 1 would fit"


def fastest_to_leanest(config: TrainConfig) -> list[MemorySettings]:
    """From the fastest settings to the leanest."""
    batch, most = config.batch, config.model.blocks + 2
    chunks = sorted({batch, -(-batch // 2), -(-batch // 4)}, reverse=True)
    # A 512 px image keeps a card busy by itself; smaller ones go one at a time only at the end.
    busy = min(chunks[-1], max(1, (512 // config.size) ** 2))
    steps = [MemorySettings(0, chunk) for chunk in chunks]
    steps += [MemorySettings(recompute, busy) for recompute in range(most + 1)]
    lengths = sorted({-(-batch // splits) for splits in range(1, batch + 1)}, reverse=True)
    steps += [MemorySettings(most, 1, -(-batch // length)) for length in lengths]
    return list(dict.fromkeys(steps))


def upper_bound(config: TrainConfig) -> float:
    """More than a step needs with the fastest settings, to spare small runs the simulation."""
    model, loss = config.model, config.loss
    body = (model.width / 64) * (model.blocks + 6) / 15
    extras = bool(loss.resnet or loss.mae or model.has_priors)
    per_image = (0.7 * body + 0.5 * extras + 0.1) * max(config.size / 256, extras) ** 2
    return GIB * (1 + 2 * extras + 3 * body * model.width / 64 + config.batch * per_image)

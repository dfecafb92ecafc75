"""Predicting a step's memory without running it, and choosing the fastest settings that fit."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from uffc_fast.data.batches import Batch
from uffc_fast.errors import InputError
from uffc_fast.hardware import Precision
from uffc_fast.models.config import MIN_SIDE
from uffc_fast.ops import backends
from uffc_fast.ops.backends.protocol import Primitives
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.memory.allocator import GIB, MARGIN, RUNTIME, WORKSPACE
from uffc_fast.training.memory.simulation import EmptyTensor, MemoizedPrimitives, Simulation
from uffc_fast.training.memory.stand_ins import stand_in_networks
from uffc_fast.training.optimiser import Optimiser
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.training.tasks.protocol import MemorySettings

# `upper_bound` of one image over the budget, from which a refusal is the likely outcome.
_HOPELESS = 8


@dataclass(frozen=True)
class Plan:
    """What a step takes under `settings`."""

    settings: MemorySettings
    parts: dict[str, float]  # bytes, by the names that `uffc plan` prints

    @property
    def total(self) -> float:
        """Bytes."""
        return sum(self.parts.values())


class _Point(NamedTuple):
    """A step on one image."""

    area: int  # pixels
    total: float  # bytes


def _side_at(total: float, a: _Point, b: _Point) -> int:
    """The side of the square at which the line through `a` and `b` comes to `total`."""
    if a.total == b.total:
        return math.isqrt(b.area)
    area = b.area + (total - b.total) * (b.area - a.area) / (b.total - a.total)
    return math.isqrt(max(0, int(area)))


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors)


def _weight_bytes(networks: Iterable[nn.Module]) -> int:
    return sum(_bytes(network.state_dict().values()) for network in networks)


class _ShortenedInpainting(Inpainting):
    """Equal runs of images take equal memory, so only the first `runs` of them are simulated."""

    runs = 1

    def slices(self, count: int, length: int) -> Iterator[tuple[slice, float]]:
        return itertools.islice(super().slices(count, length), self.runs)


class Planner:
    """Simulates the heaviest step of an inpainting run. It needs no GPU, and fetches nothing.

    Args:
        config: the run's settings.
        precision: in place of the config's, which may be `auto`.
        margin: the `Budget`'s.
    """

    def __init__(self, config: TrainConfig, precision: Precision, margin: float = MARGIN) -> None:
        self._config = config
        self._margin = margin
        self._plans: dict[tuple[MemorySettings, int, int], Plan] = {}

        with torch.device("meta") as meta:
            networks = stand_in_networks(config)
            if networks.mae is not None:
                networks.mae.drops_hidden_tokens = False  # an empty mask has no patches to count
            task = _ShortenedInpainting(replace(config, precision=precision), meta, networks)
            optimiser = Optimiser(task)
        weights = _weight_bytes(task.networks.values())
        buckets = _bytes(bucket.flat for bucket in optimiser.buckets.values())
        self._fixed_parts = {
            "weights": weights,
            "optimiser and average": _bytes(optimiser.state().values()) + buckets - weights,
            "frozen networks": _weight_bytes(task.frozen()),
        }

        self._simulation = Simulation()
        self._primitives = cast(Primitives, MemoizedPrimitives(self._simulation))
        for network in (*task.networks.values(), *task.frozen()):
            state = {key: self._simulation.new_like(t) for key, t in network.state_dict().items()}
            with self._simulation:
                network.load_state_dict(state, assign=True)
        task.device = torch.device("cpu")
        self._task = task

    def predict(self, settings: MemorySettings, size: int, batch: int) -> Plan:
        """The memory of a step on `batch` crops of `size`, under `settings`."""
        key = (settings, size, batch)
        if key not in self._plans:
            peak = self._simulate(settings, size, batch)
            parts = {
                **self._fixed_parts,
                "activations and gradients": peak,
                "workspaces": WORKSPACE + self._margin * peak,
                "runtime": RUNTIME,
            }
            self._plans[key] = Plan(settings, parts)
        return self._plans[key]

    def _simulate(self, settings: MemorySettings, size: int, batch: int) -> int:
        """The most bytes that the step's own tensors take at once."""
        task, simulation = self._task, self._simulation
        task.runs = min(settings.splits, 2)  # a second micro-batch finds gradients in place
        if self._config.backend == "reference":
            backend = backends.use_backend("reference")
        else:
            backend = backends.substituted(self._primitives, EmptyTensor)
        start = simulation.peak = simulation.live
        with backend, simulation:
            image = torch.empty(batch, 3, size, size)
            mask = torch.empty(batch, 1, size, size)
            task.backward(Batch(image, mask), task.heaviest_phase(), memory=settings)
            for network in task.networks.values():
                network.zero_grad()
        return simulation.peak - start

    def fit(self, budget: float) -> Plan:
        """The plan of the first of `fastest_to_leanest` that fits in `budget` bytes.

        Raises:
            InputError: none does. The message names a size that would.
        """
        config = self._config
        candidates = fastest_to_leanest(config)
        fastest, leanest = candidates[0], candidates[-1]

        def plan(settings: MemorySettings) -> Plan:
            return self.predict(settings, config.size, config.batch)

        def fits(settings: MemorySettings) -> bool:
            return plan(settings).total <= budget

        is_hopeless = upper_bound(replace(config, batch=1)) > _HOPELESS * budget
        if not is_hopeless or fits(leanest):
            if fits(fastest):
                return plan(fastest)
            first = bisect.bisect(candidates, False, lo=1, key=fits)
            if first < len(candidates):
                return plan(candidates[first])

        need = plan(leanest)
        size = self._largest_size(need, budget)
        if size:
            advice = f"--size {size} --batch 1 would fit"
        else:
            advice = "no size fits, so choose a smaller preset"
        raise InputError(
            f"{config.size} px x {config.batch} needs at least {need.total / GIB:.1f} GiB, "
            f"not {budget / GIB:.1f}; {advice}"
        )

    def _largest_size(self, leanest: Plan, budget: float) -> int:
        """The largest multiple of `MIN_SIDE` at which one image fits in `budget`, or 0.

        Memory is nearly linear in the area, so the secant method needs about three simulations.
        """
        settings = leanest.settings._replace(splits=1)
        previous = _Point(area=0, total=sum(self._fixed_parts.values()) + RUNTIME + WORKSPACE)
        if previous.total > budget:
            return 0
        latest = _Point(area=self._config.size**2, total=leanest.total)
        fits = 0
        too_large = (self._config.size // MIN_SIDE + 1) * MIN_SIDE
        while too_large - fits > MIN_SIDE:
            guess = _side_at(budget, previous, latest) // MIN_SIDE * MIN_SIDE
            size = min(max(guess, fits + MIN_SIDE), too_large - MIN_SIDE)
            total = self.predict(settings, size, batch=1).total
            if total <= budget:
                fits = size
            else:
                too_large = size
            # The size that was refused is usually far off, so it serves only for the first guess.
            if latest.area != self._config.size**2:
                previous = latest
            latest = _Point(size**2, total)
        return fits


def fastest_to_leanest(config: TrainConfig) -> list[MemorySettings]:
    """The settings that are worth trying for `config`, in the order in which they are tried."""
    batch = config.batch
    all_parts = config.model.blocks + 2
    chunks = [math.ceil(batch / divisor) for divisor in (1, 2, 4)]
    candidates = [MemorySettings(chunk=chunk) for chunk in chunks]

    # A 512 px image keeps a card busy by itself; smaller ones go one at a time only at the end.
    busy_chunk = min(chunks[-1], max(1, (512 // config.size) ** 2))
    for parts in range(all_parts + 1):
        candidates.append(MemorySettings(recompute=parts, chunk=busy_chunk))

    micro_batches = {math.ceil(batch / splits) for splits in range(1, batch + 1)}
    for micro_batch in sorted(micro_batches, reverse=True):
        splits = math.ceil(batch / micro_batch)
        candidates.append(MemorySettings(recompute=all_parts, chunk=1, splits=splits))
    return list(dict.fromkeys(candidates))


def upper_bound(config: TrainConfig) -> float:
    """More bytes than a step of `config` needs at its fastest, to spare small runs a simulation."""
    model, loss = config.model, config.loss
    width = model.width / 64
    body = width * (model.blocks + 6) / 15  # 1 for the `uffc` preset
    has_frozen = bool(loss.resnet or loss.mae or model.has_priors)
    area = max(config.size / 256, has_frozen) ** 2
    per_image = (0.7 * body + 0.5 * has_frozen + 0.1) * area
    fixed = 1 + 2 * has_frozen + 3 * body * width
    return GIB * (fixed + config.batch * per_image)

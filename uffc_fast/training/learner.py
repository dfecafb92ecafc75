"""Turning gradients into new weights, safely and with no host sync.

Loss scaling, clipping, the skipping of non-finite steps and the weights' average are the same
whatever is being trained, and are here.
"""

import abc
import copy
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from uffc_fast.data.batches import Batch
from uffc_fast.errors import TrainingError
from uffc_fast.hardware import autocast, fastest_precision, is_capturing
from uffc_fast.training import distributed
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.schedule import rate_factor, scheduled
from uffc_fast.weights.tensors import State

Model = TypeVar("Model", bound=nn.Module)

MAX_BAD_STEPS = 20
_SCALE_START, _SCALE_PATIENCE = 2.0**16, 1000
_SCALE_LIMITS = (2.0**-6, 2.0**30)


class Savings(NamedTuple):
    """What is traded for memory. Only `splits` changes the result."""

    recompute: int = 0  # see `Generator.recompute`
    chunk: int = 4096  # images that a frozen loss network takes at once
    splits: int = 1  # passes that the batch is divided into

    def describe(self) -> str:
        """In words, for a message."""
        text = f"{self.recompute} parts recomputed, loss networks on {self.chunk} at a time"
        if self.splits > 1:
            text += f", and the batch split in {self.splits}, which changes BatchNorm's statistics"
        return text


class Pending(NamedTuple):
    """A step whose gradients are known, and whose weights have not moved."""

    terms: dict[str, Tensor]
    statistics: Tensor  # BatchNorm's, as they were before
    collected: dict[str, list[bool]]  # what each `distributed.Bucket` holds


def _adam(network: nn.Module, device: torch.device) -> torch.optim.Adam:
    parameters = list(network.parameters())
    adam = torch.optim.Adam(parameters, fused=True)
    adam.param_groups[0]["lr"] = torch.zeros((), device=device)  # a graph sees a tensor change
    for p in parameters:  # made now, so that a checkpoint loads by copying in place
        moments = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        adam.state[p] = {"step": torch.zeros((), device=device), **moments}
    return adam


def _gather_statistics(model: nn.Module, device: torch.device) -> Tensor:
    """Make BatchNorm's buffers parts of one tensor, so that one copy saves or restores them."""
    buffers = [buffer for name, buffer in model.named_buffers() if ".running_" in name]
    flat = torch.cat([torch.zeros(0, device=device), *buffers])
    for buffer, part in zip(
        buffers, flat.split([len(b) for b in buffers]) if buffers else (), strict=True
    ):
        buffer.data = part
    return flat


class Learner(abc.ABC, Generic[Model]):
    """A model in training. Subclasses say what the loss is and how to judge the result."""

    def __init__(
        self, config: TrainConfig, device: torch.device, model: Model, critic: nn.Module | None
    ) -> None:
        self.settings = config  # as they are stored: a schedule that follows the length is None
        self.config = scheduled(config)
        self.device = device
        self.savings = Savings()
        self.precision = (
            fastest_precision(device) if config.precision == "auto" else config.precision
        )
        self.model = model.to(device).train().requires_grad_()
        self.average = copy.deepcopy(self.model).eval().requires_grad_(False)
        self.networks: dict[str, nn.Module] = {"model": self.model}
        if critic is not None:
            self.networks["discriminator"] = critic.to(device)
        self.optimisers = {name: _adam(net, device) for name, net in self.networks.items()}
        self.buckets = {
            name: distributed.Bucket(network.parameters())
            for name, network in self.networks.items()
            if distributed.ranks() > 1
        }
        self.statistics = _gather_statistics(self.model, device)
        pair: tuple[nn.Module, ...] = (self.average, self.model)
        self._averaged = [list(m.state_dict().values()) for m in pair]
        self.scale = torch.full(
            (), _SCALE_START if self.precision == "float16" else 1.0, device=device
        )
        self.good_steps = torch.zeros((), device=device)  # since the scale last changed
        self.bad_steps = torch.zeros((), device=device)  # in a row

    @abc.abstractmethod
    def phase(self, step: int) -> Hashable:
        """Everything about a step that changes which operations run."""

    @abc.abstractmethod
    def heaviest_phase(self) -> Hashable:
        """The phase that needs the most memory."""

    @abc.abstractmethod
    def frozen(self) -> set[nn.Module]:
        """The networks that are used but not trained."""

    @abc.abstractmethod
    def gradients(self, batch: Batch, phase: Any) -> dict[str, Tensor]:
        """Fill `.grad` for the loss times `self.scale`; return the unweighted terms."""

    @abc.abstractmethod
    def complete(self, batch: Batch) -> Tensor:
        """The averaged model's picture."""

    @abc.abstractmethod
    def perceptual_distance(self, y: Tensor, t: Tensor) -> Tensor:
        """The score that picks the best model; lower is better."""

    @abc.abstractmethod
    def header(self) -> dict[str, Any]:
        """What a file must record for `self.average` to be rebuilt."""

    @abc.abstractmethod
    def save(self, path: Path) -> None:
        """Write the averaged model."""

    def autocast(self) -> torch.autocast:
        """A context for the run's precision."""
        return autocast(self.device, self.precision)

    def state(self) -> State:
        """Every tensor that the future of the run depends on; the live ones, not copies."""
        state = {"scale": self.scale, "good_steps": self.good_steps}
        for name, network in (self.networks | {"average": self.average}).items():
            state |= network.state_dict(prefix=f"{name}.")
        for name, adam in self.optimisers.items():
            for key, p in self.networks[name].named_parameters():
                state |= {f"adam.{name}.{key}.{part}": t for part, t in adam.state[p].items()}
        return state

    def rates(self, step: int) -> dict[str, float]:
        """Each network's rate at `step`, which counts from 0."""
        peaks = {"model": self.config.lr, "discriminator": self.config.discriminator_lr}
        return {name: peaks[name] * rate_factor(self.config, step) for name in self.networks}

    def before(self, step: int) -> None:
        """Set the rates. This and `after` are the parts of a step that no graph captures."""
        for name, rate in self.rates(step).items():
            self.optimisers[name].param_groups[0]["lr"].fill_(rate)

    def after(self, step: int) -> None:
        """Move the average towards the weights that `step` left."""
        keep = min(self.config.average, step / (step + 10))
        torch._foreach_lerp_(self._averaged[0], self._averaged[1], 1 - keep)

    def update(self, batch: Batch, phase: Hashable) -> dict[str, Tensor]:
        """One step. If anything in it is not finite, no weight or statistic changes."""
        return self.apply(self.differentiate(batch, phase))

    def differentiate(self, batch: Batch, phase: Hashable) -> Pending:
        """The first half of `update`. It needs no other process, and a failure changes nothing."""
        statistics = self.statistics.clone()
        for adam in self.optimisers.values():
            adam.zero_grad()
        try:
            terms = self.gradients(batch, phase)
        except BaseException:
            self.statistics.copy_(statistics)
            for adam in self.optimisers.values():
                adam.zero_grad()
            raise
        collected = {name: bucket.collect() for name, bucket in self.buckets.items()}
        return Pending(terms, statistics, collected)

    def apply(self, pending: Pending) -> dict[str, Tensor]:
        """The second half: average over the processes, and move the weights."""
        terms, statistics, collected = pending
        distributed.average([*terms.values(), self.statistics])
        for name, present in collected.items():
            self.buckets[name].hand_back(present)
        sound = torch.stack([*terms.values(), self.statistics.sum()]).isfinite().all()
        norms = {}
        for name, network in self.networks.items():
            if grads := [p.grad for p in network.parameters() if p.grad is not None]:
                norms[name] = nn.utils.get_total_norm(grads) / self.scale
        good = sound & torch.stack(list(norms.values())).isfinite().all()
        for name, norm in norms.items():
            adam = self.optimisers[name]
            # Fused Adam reads these two, as it does from GradScaler: it unscales and clips in its
            # own pass, and skips the step on the device.
            adam.grad_scale = (self.scale * (norm / self.config.clip).clamp_min(1)).float()  # type: ignore[attr-defined]
            adam.found_inf = (~good).float()  # type: ignore[attr-defined]
            with record_function(f"adam {name}"):
                self.descend(name)
            adam.zero_grad()
        self.statistics.copy_(torch.where(good & ("model" in norms), self.statistics, statistics))
        self._count(good, sound)
        return terms | {f"{name}_gradient": norm for name, norm in norms.items()}

    def descend(self, name: str) -> None:
        """Take Adam's step for the network called `name`."""
        adam = self.optimisers[name]
        # Fused Adam is the same either way, but refuses a capture without this and warns with it.
        adam.param_groups[0]["capturable"] = is_capturing(self.device)
        adam.step()

    def _count(self, good: Tensor, sound: Tensor) -> None:
        bad = ~good
        if self.precision == "float16":
            overflow = bad & sound & (self.scale > _SCALE_LIMITS[0])  # loss scaling's own skip
            self.good_steps.add_(1).mul_(good)
            grow = self.good_steps >= _SCALE_PATIENCE
            self.scale.mul_(1 + grow.float() - overflow / 2).clamp_(*_SCALE_LIMITS)
            self.good_steps.mul_(~grow)
            bad = bad & ~overflow
        self.bad_steps.add_(bad).mul_(~good)

    def check(self, terms: Mapping[str, Tensor], step: int) -> None:
        """Stop a run that no longer makes progress. This waits for the device."""
        if self.bad_steps >= MAX_BAD_STEPS:
            names = [name for name, term in terms.items() if not term.isfinite()]
            losses = [name for name in names if not name.endswith("_gradient")]
            raise TrainingError(
                f"stopped at step {step}: {', '.join(losses or names) or 'a BatchNorm statistic'} "
                f"was not finite for {int(self.bad_steps)} steps in a row. None of them changed "
                "the weights; resume with a lower lr, or with precision=float32"
            )

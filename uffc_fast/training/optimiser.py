"""Turning gradients into new weights, safely and with no host sync.

Adam, loss scaling, clipping, the skipping of non-finite steps and the EMA are the same whatever
the task is.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from uffc_fast.errors import TrainingError
from uffc_fast.hardware import is_capturing
from uffc_fast.training import distributed
from uffc_fast.training.config.schedule import rate_factor, scheduled
from uffc_fast.training.tasks.protocol import Task, Terms
from uffc_fast.weights import tensors

MAX_BAD_STEPS = 20

_FIRST_SCALE = 2.0**16
_SMALLEST_SCALE = 2.0**-6
_LARGEST_SCALE = 2.0**30
_GROWTH_INTERVAL = 1000  # good steps, after which the loss scale doubles


class PendingStep(NamedTuple):
    """A step whose gradients are known, and whose weights have not moved."""

    terms: Terms
    old_statistics: Tensor  # BatchNorm's, from before the forward pass
    has_grad: dict[str, list[bool]]  # with several processes: what each network's bucket holds


def _new_adam(network: nn.Module, device: torch.device) -> torch.optim.Adam:
    parameters = list(network.parameters())
    adam = torch.optim.Adam(parameters, fused=True)
    adam.param_groups[0]["lr"] = torch.zeros((), device=device)  # a graph sees a tensor change
    for parameter in parameters:  # made now, so that a checkpoint loads by copying in place
        adam.state[parameter] = {
            "step": torch.zeros((), device=device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return adam


def _flatten_statistics(model: nn.Module, device: torch.device) -> Tensor:
    """Make BatchNorm's buffers parts of one tensor, so that one copy saves or restores them."""
    buffers = [buffer for name, buffer in model.named_buffers() if ".running_" in name]
    if not buffers:
        return torch.zeros(0, device=device)
    flat = torch.cat(buffers)
    parts = flat.split([len(buffer) for buffer in buffers])
    for buffer, part in zip(buffers, parts, strict=True):
        buffer.data = part
    return flat


class Optimiser:
    """All that moves the weights of `task`.

    A CUDA graph can capture `step`. `set_rates` and `update_ema` take numbers from the host, and
    so run before and after it.

    Attributes:
        adams: one for each of the task's networks.
        buckets: likewise, but only where several processes train.
        statistics: the model's BatchNorm buffers, which are views of this one tensor.
        scale: what the loss must be multiplied by; 1 except in float16.
        good_steps: since the scale last changed.
        bad_steps: skipped in a row, those of loss scaling aside.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._config = scheduled(task.config)
        device, model = task.device, task.networks["model"]

        self.adams = {name: _new_adam(network, device) for name, network in task.networks.items()}
        self.buckets = {
            name: distributed.Bucket(network.parameters())
            for name, network in task.networks.items()
            if distributed.ranks() > 1
        }
        self.statistics = _flatten_statistics(model, device)
        self._model_tensors = list(model.state_dict().values())
        self._ema_tensors = list(task.ema.state_dict().values())

        self._scales_loss = task.precision == "float16"
        self.scale = torch.full((), _FIRST_SCALE if self._scales_loss else 1.0, device=device)
        self.good_steps = torch.zeros((), device=device)
        self.bad_steps = torch.zeros((), device=device)

    def state(self) -> tensors.State:
        """Every tensor that the future of the run depends on; the live ones, not copies."""
        state = {"scale": self.scale, "good_steps": self.good_steps}
        for name, network in self._task.networks.items():
            state |= network.state_dict(prefix=f"{name}.")
        state |= self._task.ema.state_dict(prefix=tensors.AVERAGE)
        for name, adam in self.adams.items():
            for key, parameter in self._task.networks[name].named_parameters():
                for part, tensor in adam.state[parameter].items():
                    state[f"adam.{name}.{key}.{part}"] = tensor
        for index, damped in enumerate(self._task.damping):
            if damped.undone_by_row is not None:
                state[f"damping.{index}"] = damped.undone_by_row
        return state

    def rates(self, step: int) -> dict[str, float]:
        """Each network's learning rate at `step`, which counts from 0."""
        peaks = {"model": self._config.lr, "discriminator": self._config.discriminator_lr}
        return {name: peaks[name] * rate_factor(self._config, step) for name in self.adams}

    def set_rates(self, step: int) -> None:
        """Give Adam the learning rates of `step`."""
        for name, rate in self.rates(step).items():
            self.adams[name].param_groups[0]["lr"].fill_(rate)

    def zero_grad(self) -> None:
        """Drop every network's gradients."""
        for adam in self.adams.values():
            adam.zero_grad()

    def step(self, pending: PendingStep) -> Terms:
        """Move the weights. If anything is not finite, no weight or statistic changes.

        Returns:
            The terms of `pending` as means over all processes, and the norm of each network's
            gradient, as `<network>_gradient`.
        """
        terms = pending.terms
        distributed.all_reduce_mean([*terms.values(), self.statistics])
        for name, has_grad in pending.has_grad.items():
            self.buckets[name].all_reduce_mean(has_grad)

        forward_is_finite = torch.stack([*terms.values(), self.statistics.sum()]).isfinite().all()
        norms = self._gradient_norms()
        is_good = forward_is_finite & torch.stack(list(norms.values())).isfinite().all()

        for name, norm in norms.items():
            adam = self.adams[name]
            # Fused Adam reads these two, as it does from GradScaler: it unscales and clips in its
            # own pass, and skips the step on the device.
            clipping = (norm / self._config.clip).clamp_min(1)
            adam.grad_scale = (self.scale * clipping).float()  # type: ignore[attr-defined]
            adam.found_inf = (~is_good).float()  # type: ignore[attr-defined]
            with record_function(f"adam {name}"):
                self._adam_step(name)
            adam.zero_grad()

        model_moved = is_good & ("model" in norms)
        self.statistics.copy_(torch.where(model_moved, self.statistics, pending.old_statistics))
        self._update_scale_and_counts(is_good, forward_is_finite)
        return terms | {f"{name}_gradient": norm for name, norm in norms.items()}

    def _gradient_norms(self) -> dict[str, Tensor]:
        """Unscaled, for the networks that have gradients."""
        norms = {}
        for name, network in self._task.networks.items():
            if grads := [p.grad for p in network.parameters() if p.grad is not None]:
                norms[name] = nn.utils.get_total_norm(grads) / self.scale
        return norms

    @torch.no_grad()
    def _adam_step(self, name: str) -> None:
        adam = self.adams[name]
        # Fused Adam is the same either way, but refuses a capture without this and warns with it.
        adam.param_groups[0]["capturable"] = is_capturing(self._task.device)
        # Adam has one rate a tensor, so elements with a rate of their own are moved afterwards.
        damping = self._task.damping if name == "model" else []
        old_weights = [damped.weight.clone() for damped in damping]
        adam.step()
        for damped, old in zip(damping, old_weights, strict=True):
            damped.weight.lerp_(old, damped.undone)
            if damped.undone_by_row is not None:
                damped.weight.lerp_(old, damped.undone_by_row)

    def _update_scale_and_counts(self, is_good: Tensor, forward_is_finite: Tensor) -> None:
        is_bad = ~is_good
        if self._scales_loss:
            overflowed = is_bad & forward_is_finite & (self.scale > _SMALLEST_SCALE)
            self.good_steps.add_(1).mul_(is_good)
            grows = self.good_steps >= _GROWTH_INTERVAL
            self.scale.mul_(1 + grows.float() - overflowed / 2)
            self.scale.clamp_(_SMALLEST_SCALE, _LARGEST_SCALE)
            self.good_steps.mul_(~grows)
            is_bad = is_bad & ~overflowed  # loss scaling's own skip is no fault
        self.bad_steps.add_(is_bad).mul_(~is_good)

    def update_ema(self, step: int) -> None:
        """Move the EMA towards the weights that `step` left."""
        decay = min(self._config.average, step / (step + 10))
        torch._foreach_lerp_(self._ema_tensors, self._model_tensors, 1 - decay)

    def check_progress(self, terms: Mapping[str, Tensor], step: int) -> None:
        """Stop a run whose steps are all skipped. This waits for the device.

        Args:
            terms: the latest step's, so that the message can name what is not finite.
            step: for the message.

        Raises:
            TrainingError: `MAX_BAD_STEPS` in a row were skipped.
        """
        if self.bad_steps < MAX_BAD_STEPS:
            return
        names = [name for name, term in terms.items() if not term.isfinite()]
        losses = [name for name in names if not name.endswith("_gradient")]
        culprit = ", ".join(losses or names) or "a BatchNorm statistic"
        raise TrainingError(
            f"stopped at step {step}: {culprit} was not finite for {int(self.bad_steps)} steps in "
            "a row. None of them changed the weights; resume with a lower lr, or with "
            "precision=float32"
        )

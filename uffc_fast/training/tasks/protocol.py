"""What a task offers to the trainer, and the memory settings that its backward pass obeys."""

import copy
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from uffc_fast.data.batches import Batch
from uffc_fast.hardware import Precision
from uffc_fast.training.config import TrainConfig

Model = TypeVar("Model", bound=nn.Module)

# Scalars on the device, by their names in the log.
Terms = dict[str, Tensor]
# A hashable value of the task's own type. The trainer only hands it back.
TaskPhase = Any


class MemorySettings(NamedTuple):
    """How a step trades time for memory. Only `splits` changes the result."""

    recompute: int = 0  # see `Generator.recompute`
    chunk: int = 4096  # images that a frozen loss network takes at once
    splits: int = 1  # micro-batches, whose gradients are accumulated

    def describe(self) -> str:
        """In words, for a message."""
        parts = "1 part" if self.recompute == 1 else f"{self.recompute} parts"
        text = f"{parts} recomputed, loss networks on {self.chunk} at a time"
        if self.splits > 1:
            text += f", and the batch split in {self.splits}, which changes BatchNorm's statistics"
        return text


FASTEST = MemorySettings()


class Damping(NamedTuple):
    """A weight of the model whose elements learn at different rates."""

    weight: Tensor
    undone: Tensor  # the share of Adam's step that is taken back; it broadcasts to `weight`
    # The same of what is left. It is measured on the weights at the start, so checkpoints keep it.
    undone_by_row: Tensor | None = None


class Task(Protocol):
    """Networks and their loss. A task computes gradients, and never moves a weight."""

    config: TrainConfig
    device: torch.device
    precision: Precision
    networks: dict[str, nn.Module]  # that are trained: "model", and perhaps "discriminator"
    damping: list[Damping]
    loss_weights: dict[str, float]  # of the terms that make up the model's loss

    @property
    def ema(self) -> nn.Module:
        """The exponential moving average of the model, which is what gets scored and saved."""

    def ease(self, step: int) -> bool:
        """Bring whatever is eased in to where `step` has it, in the model and in `ema`.

        Returns:
            Whether it has further to go, so that a CUDA graph of this step would not suit the next.
        """

    def phase(self, step: int) -> TaskPhase:
        """All that `backward` needs to know of `step`. Equal phases share a CUDA graph."""

    def backward(
        self, batch: Batch, phase: TaskPhase, scale: Tensor, memory: MemorySettings
    ) -> Terms:
        """Fill `.grad` for the loss times `scale`, with no host sync. Returns unweighted terms."""

    def complete(self, batch: Batch) -> Tensor:
        """The images of `batch`, with their holes filled by `ema`."""

    def distance(self, result: Tensor, target: Tensor) -> Tensor:
        """The validation score that picks the best model; lower is better."""

    def header(self) -> dict[str, object]:
        """What a checkpoint must record for `ema` to be rebuilt."""

    def save(self, path: Path) -> None:
        """Write `ema` as a model file."""


def new_ema(model: Model) -> Model:
    """A copy of `model`, in evaluation mode and without gradients, for its EMA to start from."""
    return copy.deepcopy(model).eval().requires_grad_(False)

"""Fine-tuning the masked autoencoder on one's own photos (Cao et al., ECCV 2022)."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast.data.batches import Batch
from uffc_fast.hardware import autocast, resolve_precision
from uffc_fast.models.mae import GRID, PATCH, Mae, denormalise, normalise, patches, unpatch
from uffc_fast.training import distributed
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.tasks.protocol import Damping, MemorySettings, Terms, new_ema
from uffc_fast.weights.pretrained import save_mae

PATCHES = GRID * GRID
HIDDEN = PATCHES * 3 // 4
RECIPE = TrainConfig(
    batch=16, steps=5000, lr=3e-5, max_warmup=100, masks="mixed", average=0.99, val_every=500
)


def touched(mask: Tensor) -> Tensor:
    """Boolean [B, PATCHES]: those that hold any of the hole in `mask`."""
    return F.max_pool2d(mask, PATCH).flatten(1) > 0


def choose_hidden(mask: Tensor, noise: Tensor) -> Tensor:
    """Boolean [B, PATCHES], with `HIDDEN` true: first those `mask` touches, then by `noise`."""
    order = (noise + touched(mask)).argsort(dim=1, descending=True)
    return torch.zeros_like(noise, dtype=torch.bool).scatter_(1, order[:, :HIDDEN], True)


class MaskedAutoencoding:
    """The `Task` of giving the pixels of hidden patches. The protocol describes its methods.

    Args:
        config: the run's settings.
        device: where `mae` is moved to.
        mae: it is taken over, not copied.
    """

    def __init__(self, config: TrainConfig, device: torch.device, mae: Mae) -> None:
        self.config = config
        self.device = device
        self.precision = resolve_precision(config.precision, device)
        self.model = mae.to(device).train().requires_grad_()
        self.ema = new_ema(self.model)
        self.networks: dict[str, nn.Module] = {"model": self.model}
        self.damping: list[Damping] = []
        self.loss_weights = {"pixels": 1.0}

    def ease(self, step: int) -> bool:
        return False

    def phase(self, step: int) -> int:
        return step  # it seeds the choice of hidden patches, so no two steps share a graph

    def backward(self, batch: Batch, phase: int, scale: Tensor, memory: MemorySettings) -> Terms:
        rng = np.random.default_rng((self.config.seed, phase, distributed.rank()))
        noise = torch.from_numpy(rng.random((len(batch.image), PATCHES))).to(self.device)
        hidden = choose_hidden(batch.mask, noise)
        with autocast(self.device, self.precision):
            predicted = self.model.reconstruct(batch.image, hidden, PATCHES - HIDDEN)
        target = patches(normalise(batch.image))
        errors = (predicted.float() - target).square().mean(2)
        loss = (errors * hidden).sum() / (HIDDEN * len(hidden))
        (loss * scale).backward()
        return {"pixels": loss.detach()}

    def complete(self, batch: Batch) -> Tensor:
        with autocast(self.device, self.precision):
            predicted = self.ema.reconstruct(batch.image, touched(batch.mask))
        picture = denormalise(unpatch(predicted.float())).clamp(0, 1)
        return torch.where(batch.mask > 0, picture, batch.image)

    def distance(self, result: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(result, target)  # an MAE is meant to give the mean, blur and all

    def header(self) -> dict[str, object]:
        return {"mae": asdict(self.model.config)}

    def save(self, path: Path) -> None:
        save_mae(self.ema, path)

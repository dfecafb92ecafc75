"""Fine-tuning the masked autoencoder on one's own photos (Cao et al., ECCV 2022)."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast.data.batches import Batch
from uffc_fast.errors import InputError
from uffc_fast.models.config import MAE
from uffc_fast.models.mae import GRID, PATCH, SIDE, Mae, denormalise, normalise, patches, unpatch
from uffc_fast.settings import updated
from uffc_fast.training import checkpoint, distributed, idle, resolve
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.learner import Learner
from uffc_fast.training.memory.allocator import Budget
from uffc_fast.training.run import Place, launch, prepare, resuming
from uffc_fast.training.stepper import Stepper
from uffc_fast.weights.pretrained import load_mae, save_mae

HIDDEN = GRID * GRID * 3 // 4
_RECIPE = TrainConfig(
    batch=16, steps=5000, lr=3e-5, max_warmup=100, masks="mixed", average=0.99, val_every=500
)


def touched(mask: Tensor) -> Tensor:
    """Boolean [B, patches]: those that hold any of the hole in `mask`."""
    return F.max_pool2d(mask, PATCH).flatten(1) > 0


def choose_hidden(mask: Tensor, noise: Tensor) -> Tensor:
    """Three quarters of the patches: first those that the mask touches, then by `noise`."""
    order = (noise + touched(mask)).argsort(dim=1, descending=True)
    return torch.zeros_like(noise, dtype=torch.bool).scatter_(1, order[:, :HIDDEN], True)


class Autoencoding(Learner[Mae]):
    """Trains `mae` to give the pixels of hidden patches. `Learner` describes the methods."""

    def __init__(self, config: TrainConfig, device: torch.device, mae: Mae) -> None:
        super().__init__(config, device, mae, None)

    def phase(self, step: int) -> int:
        return step

    def heaviest_phase(self) -> int:
        return 0

    def frozen(self) -> set[nn.Module]:
        return set()

    def gradients(self, batch: Batch, phase: int) -> dict[str, Tensor]:
        rng = np.random.default_rng((self.config.seed, phase, distributed.rank()))
        noise = torch.from_numpy(rng.random((len(batch.image), GRID * GRID))).to(self.device)
        hidden = choose_hidden(batch.mask, noise)
        with self.autocast():
            predicted = self.model.reconstruct(batch.image, hidden, GRID * GRID - HIDDEN)
        errors = (predicted.float() - patches(normalise(batch.image))).square().mean(2)
        loss = (errors * hidden).sum() / (HIDDEN * len(hidden))
        (loss * self.scale).backward()
        return {"pixels": loss.detach()}

    def complete(self, batch: Batch) -> Tensor:
        with self.autocast():
            predicted = self.average.reconstruct(batch.image, touched(batch.mask))
        return torch.where(
            batch.mask > 0, denormalise(unpatch(predicted.float())).clamp(0, 1), batch.image
        )

    def perceptual_distance(self, y: Tensor, t: Tensor) -> Tensor:
        return F.mse_loss(y, t)  # an MAE is meant to give the mean, blur and all

    def header(self) -> dict[str, Any]:
        return {"mae": asdict(self.model.config)}

    def save(self, path: Path) -> None:
        save_mae(self.average, path)


def train_mae(
    folder: Place,
    out: Place,
    *,
    config: str | Path | None = None,
    init: Place | None = None,
    resume: bool = False,
    **overrides: Any,
) -> Mae:
    """Like `train`, and it raises the same errors. `init` is by default `facebook/vit-mae-base`.

    Returns the MAE, which is for the setting `model.mae` of a model with priors.
    """
    out = Path(out)
    given = resolve.requested(None, config, overrides)
    prepare(out, given, init, resume)
    if resume:
        settings, stored = resuming(out, "mae", given)
        source = str(out / checkpoint.CHECKPOINT)
    else:
        settings, stored = updated(_RECIPE, given), None
        source = MAE if init is None else str(init)
    idle.check_for_mae(settings, overrides)
    if settings.size != SIDE or settings.min_size:
        raise InputError(f"the MAE always works at {SIDE} px")

    def make(device: torch.device, _: Budget) -> tuple[Autoencoding, Stepper]:
        learner = Autoencoding(settings, device, load_mae(source))
        return learner, Stepper(learner)

    return launch(settings, folder, out, stored, make).average

"""Scoring the averaged model on the held-out crops, and drawing the first few."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from uffc_fast.data.batches import Batch
from uffc_fast.data.pictures.sheets import to_bytes, with_hole, write_sheet
from uffc_fast.evaluation.metrics import psnr
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.learner import Learner

_PREVIEWED = 6


def terms(config: TrainConfig) -> tuple[object, ...]:
    """The settings that make a score what it is. Scores under other terms do not compare."""
    crops = (config.size, config.augment.scale, config.val_images)
    masks = (config.invert_masks, config.large_holes) if config.mask_folder else config.masks
    judge = config.loss.resnet_weights if config.loss.resnet else None
    return crops, masks, judge


@torch.no_grad()
def validate(learner: Learner[Any], batches: Iterable[Batch], preview: Path) -> dict[str, float]:
    """The mean `psnr` and `perceptual` distance. It also draws the sheet `preview`."""
    scores = []
    rows: list[list[np.ndarray]] = []
    for stored in batches:
        batch = stored.to(learner.device)
        result = learner.complete(batch)
        scores.append(
            torch.stack(
                (psnr(result, batch.image)[0], learner.perceptual_distance(result, batch.image))
            )
        )
        if len(rows) < _PREVIEWED:
            photo = to_bytes(batch.image)[0]
            rows.append([with_hole(photo, stored.mask[0, 0].numpy()), to_bytes(result)[0], photo])
    write_sheet(
        preview, ["input", "result", "photo"], rows, min(max(learner.config.size, 128), 512)
    )
    return dict(zip(("psnr", "perceptual"), torch.stack(scores).mean(0).tolist(), strict=True))

"""Scoring the EMA on the held-out crops, and drawing the first few."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from uffc_fast.data.batches import Batch
from uffc_fast.data.pictures.sheets import to_bytes, with_hole, write_sheet
from uffc_fast.metrics.fidelity import psnr
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.tasks.protocol import Task

_PREVIEW_ROWS = 6
_SMALLEST_CELL, _LARGEST_CELL = 128, 512  # of the preview, in pixels a side


def score_settings(config: TrainConfig) -> tuple[object, ...]:
    """The part of `config` that makes a score what it is. Scores under another do not compare."""
    crops = (config.size, config.augment.scale, config.val_images)
    masks = (config.invert_masks, config.large_holes) if config.mask_folder else config.masks
    network = config.loss.resnet_weights if config.loss.resnet else None
    return crops, masks, network


@torch.no_grad()
def validate(task: Task, batches: Iterable[Batch], preview: Path) -> dict[str, float]:
    """The mean `psnr` and `perceptual` distance of the task's EMA.

    Args:
        task: it fills the holes, and measures the distance.
        batches: of one image each, on the host.
        preview: where to write a contact sheet of the first few.
    """
    scores = []
    rows: list[list[np.ndarray]] = []
    for on_host in batches:
        batch = on_host.to(task.device)
        result = task.complete(batch)
        decibels = psnr(result, batch.image)[0]
        distance = task.distance(result, batch.image)
        scores.append(torch.stack((decibels, distance)))
        if len(rows) < _PREVIEW_ROWS:
            photo = to_bytes(batch.image)[0]
            hole = on_host.mask[0, 0].numpy()
            rows.append([with_hole(photo, hole), to_bytes(result)[0], photo])

    cell = min(max(task.config.size, _SMALLEST_CELL), _LARGEST_CELL)
    write_sheet(preview, ["input", "result", "photo"], rows, cell)
    mean_decibels, mean_distance = torch.stack(scores).mean(0).tolist()
    return {"psnr": mean_decibels, "perceptual": mean_distance}

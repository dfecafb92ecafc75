"""The model that a run starts from: reading it, and showing what converting it has changed."""

import itertools
import logging
import os
from dataclasses import replace

import torch

from uffc_fast.data.batches import Batch
from uffc_fast.errors import InputError
from uffc_fast.metrics.fidelity import psnr
from uffc_fast.models.generator import Generator
from uffc_fast.models.layers import evaluating
from uffc_fast.training.config import TrainConfig, resolve, schedule
from uffc_fast.training.config.resolve import Given
from uffc_fast.training.feed import Feed
from uffc_fast.training.tasks.networks import Networks, set_adaclip_share
from uffc_fast.weights import tensors
from uffc_fast.weights.models import discriminator_from, generator_from
from uffc_fast.weights.sources import locate_model

_log = logging.getLogger("uffc_fast")

_COMPARED_CROPS = 8


def read(init: str | os.PathLike[str], given: Given) -> tuple[TrainConfig, Networks]:
    """The settings to fine-tune the model `init` with, and the networks in its file.

    Raises:
        InputError: it cannot be loaded, or does not suit the settings in `given`.
    """
    path = locate_model(init)
    state, header = tensors.read(path)
    generator = generator_from(state, header, path)
    discriminator = discriminator_from(state, path)
    config = resolve.fine_tuning(given, generator.config, discriminator is not None)
    if discriminator is not None:
        width = discriminator.width
        if config.loss.needs_discriminator and given.get("discriminator_width", width) != width:
            raise InputError(f"the discriminator in {path} needs discriminator_width={width}")
        config = replace(config, discriminator_width=width)
    return config, Networks(generator, discriminator)


def announce(config: TrainConfig, start: Networks) -> None:
    """Log how the run of `config` protects the weights in `start`."""
    warmup = schedule.scheduled(config).discriminator_warmup
    if start.discriminator is None and config.loss.needs_discriminator and warmup:
        _log.warning("A new discriminator trains alone for %d steps first.", warmup)
    if config.freeze_norm:
        _log.warning("BatchNorm's statistics are frozen.")


def _mean_psnr(model: Generator, crops: list[Batch]) -> float:
    scores = [psnr(model.complete(crop.image, crop.mask), crop.image) for crop in crops]
    return float(torch.cat(scores).mean())


@torch.no_grad()
def report_conversion(source: Generator, model: Generator, feed: Feed) -> None:
    """Log the scores of `source` and of `model`, which was converted from it, on held-out crops.

    `source` is moved to the device of `model`.
    """
    device = model.decoder.head.weight.device
    crops = [crop.to(device) for crop in itertools.islice(feed.validation()(), _COMPARED_CROPS)]
    source.frozen = model.frozen
    before = _mean_psnr(source.to(device), crops)
    view = evaluating(model)
    text = (
        f"Converted LaMa's units to UFFC. PSNR on {len(crops)} held-out crops: {before:.2f} dB "
        f"before, {_mean_psnr(view, crops):.2f} after"
    )
    if model.config.adaclip_share < 1:
        set_adaclip_share(view, 1.0)  # a view has attributes of its own
        text += (
            f"; {_mean_psnr(view, crops):.2f} with all of AdaClip, which is eased in over "
            f"{feed.config.adaclip_warmup} steps"
        )
    _log.warning("%s.", text)

"""Files in LaMa's key layout, each marked as ours."""

import logging
from pathlib import Path

import safetensors.torch
import torch

from uffc_fast.export import PRODUCER, archives
from uffc_fast.models.generator import Generator
from uffc_fast.weights.lama import to_lama

_log = logging.getLogger("uffc_fast")

_SPANDREL_WIDTH, _SPANDREL_BLOCKS = 64, 18  # it builds big-lama, whatever the file holds


def write(model: Generator, path: Path) -> None:
    """Write a state dict, and log who cannot load it. Raises `InputError` as `to_lama` does."""
    state = to_lama(model)
    if path.suffix.lower() == ".safetensors":
        path.write_bytes(safetensors.torch.save(state, {"format": "pt", "producer": PRODUCER}))
    else:
        with path.open("wb") as file:  # PyTorch takes only names that are UTF-8
            torch.save(state, file)
        archives.mark(path)
        _log.warning("This is a state dict. IOPaint and simple-lama need --format torchscript.")
    config = model.config
    if (config.width, config.blocks) != (_SPANDREL_WIDTH, _SPANDREL_BLOCKS):
        _log.warning(
            "spandrel cannot load this file: it takes only big-lama's width of %d and %d blocks. "
            "LaMa's own generator takes it with ngf=%d and n_blocks=%d, "
            "once the prefix `generator.` is taken off its keys.",
            _SPANDREL_WIDTH,
            _SPANDREL_BLOCKS,
            config.width,
            config.blocks,
        )


def safetensors_producer(path: Path) -> str | None:
    """Who wrote a safetensors file, if it says."""
    with safetensors.safe_open(path, "pt") as file:
        return (file.metadata() or {}).get("producer")

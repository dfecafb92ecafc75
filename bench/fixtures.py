"""What a real run needs, made with no network: photos, and frozen networks of the real shapes."""

from pathlib import Path

import skimage.data
import torch
from PIL import Image

from uffc_fast.models.mae import Mae, MaeConfig
from uffc_fast.models.resnet import resnet50_shapes
from uffc_fast.training.config import TrainConfig
from uffc_fast.weights.pretrained import save_mae

_PHOTOS = ("astronaut", "brick", "camera", "chelsea", "coffee", "grass", "gravel", "rocket")


def sample_photos(folder: Path) -> Path:
    """Write eight of scikit-image's photos into the new `folder`, and return it."""
    folder.mkdir()
    for name in _PHOTOS:
        Image.fromarray(getattr(skimage.data, name)()).save(folder / f"{name}.bmp")
    return folder


def random_networks(config: TrainConfig, folder: Path) -> dict[str, str]:
    """Write the frozen networks that `config` needs into `folder`; return settings that name them.

    Their weights are random, which changes neither time nor memory.
    """
    torch.manual_seed(0)
    settings = {}
    if config.loss.resnet:
        path = folder / "resnet.pt"
        torch.save(resnet50_shapes(), path)
        settings["loss.resnet_weights"] = str(path)
    if config.loss.mae or config.model.has_priors:
        path = folder / "mae.safetensors"
        save_mae(Mae(MaeConfig()), path)
        if config.loss.mae:
            settings["loss.mae_weights"] = str(path)
        if config.model.has_priors:
            settings["model.mae"] = str(path)
    return settings

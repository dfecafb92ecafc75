"""The frozen networks: a ResNet and a masked autoencoder."""

import hashlib
import json
import re
from dataclasses import asdict, fields
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.errors import InputError
from uffc_fast.models.mae import GRID, PATCH, Mae, MaeConfig
from uffc_fast.models.resnet import FrozenResNet
from uffc_fast.ops import use_backend
from uffc_fast.settings import updated
from uffc_fast.weights import tensors
from uffc_fast.weights.sources import locate

RESNET = "timm/resnet50.a1_in1k"
# The published weight of 30 is for the ADE20K encoder. Unscaled, this classifier takes nine tenths
# of the gradient (bench/shares.py).
_CLASSIFIER_SCALE = 0.03

# transformers' ViTMAE keys -> ours, applied in order.
_MAE_KEYS = [
    (r"^vit\.embeddings\.cls_token", "class_token"),
    (r"^vit\.embeddings\.position_embeddings", "positions"),
    (r"^vit\.embeddings\.patch_embeddings\.projection", "embed"),
    (r"^vit\.encoder\.layer", "layers"),
    (r"^vit\.layernorm", "norm"),
    (r"^decoder\.decoder_pos_embed", "decoder_positions"),
    (r"^decoder\.decoder_pred", "pixels"),
    (r"^decoder\.decoder_encoder\.layer", "decoder_layers"),  # as transformers 5 saves them
    (r"^decoder\.", ""),
    (r"layernorm_before", "attention_norm"),
    (r"layernorm_after", "mlp_norm"),
    (r"attention\.attention\.", ""),
    (r"attention\.output\.dense", "project"),
    (r"intermediate\.dense", "expand"),
    (r"output\.dense", "reduce"),
]


def load_resnet(source: str) -> FrozenResNet:
    """The perceptual loss's network, from timm's or torchvision's ResNet or LaMa's ADE20K encoder.

    Raises:
        InputError: `source`, a file, folder or repository, is missing or holds something else.
    """
    state, _ = tensors.read(locate(source))
    last = "layer4.0.conv1.weight"
    prefix = next((key.removesuffix(last) for key in state if key.endswith(last)), "")
    try:
        network = FrozenResNet(tensors.under(state, prefix))
        with use_backend("reference"):  # it is still on the CPU, where no kernel runs
            network(torch.zeros(1, 3, 16, 16))
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"{source} is not a plain ResNet with timm's, torchvision's or ADE20K's keys: {error}"
        ) from error
    if len(network.stem) == 1:
        network.scale = _CLASSIFIER_SCALE
    return network


def _fit_positions(positions: Tensor) -> Tensor:
    """The patches' embeddings resized to the 16x16 grid, as transformers does for its encoder.

    For its decoder it resizes them as one long row, which moves most patches to another place.
    """
    class_token, patches = positions.tensor_split([1], dim=1)  # [1, 1, D] and [1, side², D]
    side = round(patches.size(1) ** 0.5)
    grid = patches.float().unflatten(1, (side, side)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, (GRID, GRID), mode="bicubic")
    return torch.cat((class_token, grid.flatten(2).transpose(1, 2)), dim=1)


def _from_transformers(theirs: tensors.State) -> tensors.State:
    state = {}
    for key, tensor in theirs.items():
        ours = key
        for pattern, replacement in _MAE_KEYS:
            ours = re.sub(pattern, replacement, ours)
        state[ours] = tensor
    for key in [key for key in state if ".query." in key]:
        parts = [state.pop(key.replace("query", name)) for name in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)
    if state["embed.weight"].shape[-1] != PATCH:
        raise ValueError(f"its patches are not {PATCH} px")
    state["embed.weight"] = state["embed.weight"].permute(0, 2, 3, 1).flatten(1)
    for key in ("positions", "decoder_positions"):
        state[key] = _fit_positions(state[key])
    return state


def _digest(mae: Mae) -> str:
    """Of the weights, whichever file they came in.

    Position embeddings are left out: they are resized on loading, and the last bit of that may
    differ between machines.
    """
    digest = hashlib.sha256(json.dumps(asdict(mae.config), sort_keys=True).encode())
    for parameter in mae.parameters():
        digest.update(parameter.detach().numpy().data)
    return digest.hexdigest()[:16]


def load_mae(source: str) -> Mae:
    """A frozen MAE, from transformers' `ViTMAEForPreTraining` or the result of `uffc train-mae`.

    Raises:
        InputError: `source`, a file, folder or repository, is missing or holds something else.
    """
    path = locate(source)
    state, header = tensors.read(path)
    try:
        if header:
            settings = header["mae"]
            state = tensors.under(state, tensors.AVERAGE) if "step" in header else state
        else:
            state = _from_transformers(state)
            beside = path.with_name("config.json")
            settings = json.loads(beside.read_bytes()) if beside.exists() else {}
    except (KeyError, ValueError) as error:
        raise InputError(f"{source} is not a ViT-MAE with its decoder: {error}") from error
    known = {field.name for field in fields(MaeConfig)}
    config = updated(MaeConfig(), {key: item for key, item in settings.items() if key in known})
    with torch.device("meta"):
        mae = Mae(config)
    tensors.fill(mae, state, source)
    mae.digest = _digest(mae)
    return mae.requires_grad_(False).eval()


def save_mae(mae: Mae, path: Path) -> None:
    """Write `mae` to `path` in the form that `load_mae` reads. Raises `OSError` if it cannot."""
    tensors.write(path, mae.state_dict(), {"mae": asdict(mae.config)})

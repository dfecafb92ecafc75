"""The pretrained networks behind LPIPS and FID, each with the label that its scores must carry."""

import importlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast.errors import InputError
from uffc_fast.files import atomic_write
from uffc_fast.metrics.tiles import as_floats, tiles
from uffc_fast.weights import tensors
from uffc_fast.weights.sources import locate

_log = logging.getLogger("uffc_fast")

VGG = "timm/vgg16.tv_in1k"  # torchvision's weights, which LPIPS was calibrated on
OTHER_INCEPTION = "timm/inception_v3.tv_in1k"
_FID_CLASSES = 1008
_TAPS = {"alex": (1, 4, 7, 9, 11), "vgg": (3, 8, 15, 22, 29)}  # the layers that LPIPS compares
_STRIP = 64  # rows of features that are compared at once


def extra(name: str) -> ModuleType:
    """The module called `name`. Raises `InputError` if the `eval` extra is not installed."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f'this score needs the `eval` extra, pip install ".[eval]": {error}'
        ) from error


def _load(module: nn.Module, state: tensors.State, source: object) -> None:
    wanted = {k: t for k, t in module.state_dict().items() if not k.endswith("num_batches_tracked")}
    state = {key: state[key] for key in wanted.keys() & state.keys()}
    tensors.check_shapes(wanted, state, source)
    module.load_state_dict(state, strict=False)


def _unit_length(features: Tensor) -> Tensor:
    return features / (features.square().sum(1, keepdim=True).sqrt() + 1e-10)


class Lpips(nn.Module):
    """Zhang et al. (CVPR 2018), version 0.1, on VGG-16 or AlexNet, whichever `source` holds.

    Raises `InputError` if those weights cannot be had.
    """

    def __init__(self, source: str = VGG) -> None:
        super().__init__()
        models = extra("torchvision.models")
        package = Path(str(extra("lpips").__file__)).parent
        whole_state, _ = tensors.read(locate(source))
        state = tensors.under(whole_state, "features.")
        is_alexnet = "0.weight" in state and state["0.weight"].shape[-1] == 11
        name = "alex" if is_alexnet else "vgg"
        self._taps = _TAPS[name]
        with torch.device("meta"):
            classifier = models.alexnet() if is_alexnet else models.vgg16()
        self.layers = classifier.features[: max(self._taps) + 1]
        tensors.fill(self.layers, state, source)
        self.layers.to(memory_format=torch.channels_last)
        heads, _ = tensors.read(package / "weights" / "v0.1" / f"{name}.pth")
        self.heads = nn.ParameterList(heads[f"lin{i}.model.1.weight"] for i in range(5))
        self.shift = nn.Buffer(torch.tensor([-0.030, -0.088, -0.188]).view(3, 1, 1))
        self.spread = nn.Buffer(torch.tensor([0.458, 0.448, 0.450]).view(3, 1, 1))
        self.label = f"LPIPS-{name}"

    def _features(self, image: Tensor) -> Iterator[Tensor]:
        x = (2 * image - 1 - self.shift) / self.spread
        x = x.contiguous(memory_format=torch.channels_last)
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index in self._taps:
                yield x

    def _distance(self, y: Tensor, t: Tensor) -> Tensor:
        total = y.new_zeros(len(y))
        if torch.equal(y, t):  # as most tiles are round a small hole
            return total
        for head, a, b in zip(self.heads, self._features(y), self._features(t), strict=True):
            strips = zip(a.split(_STRIP, 2), b.split(_STRIP, 2), strict=True)
            errors = sum(
                (_unit_length(p) - _unit_length(q)).square().sum((2, 3)) for p, q in strips
            )
            total += (errors * head.flatten()).sum(1) / a[0, 0].numel()
        return total

    def forward(self, y: Tensor, t: Tensor) -> Tensor:
        """[B] distances between [B, 3, H, W] pictures, as bytes or in [0, 1], a tile at a time."""
        return torch.stack([self._distance(a, b) for a, b in tiles(y, t)]).mean(0)


class Inception(nn.Module):
    """The 2,048 pooled features. FIDs are comparable only on the standard weights.

    Those are fetched unless `source` names others. Raises `InputError` if none can be had.
    """

    def __init__(self, source: str | None = None) -> None:
        super().__init__()
        fidelity = extra("torch_fidelity.feature_extractor_inceptionv3")
        path = locate(source) if source else self._fetch(fidelity.URL_INCEPTION_V3)
        state, _ = tensors.read(path)
        self.standard = len(state.get("fc.bias", ())) == _FID_CLASSES
        if self.standard:
            # Its constructor would load the file by itself, so it gets a checked copy.
            with tempfile.TemporaryDirectory() as folder:
                torch.save(state, Path(folder, "weights.pth"))
                self.network = fidelity.FeatureExtractorInceptionV3(
                    "inception",
                    ["2048"],
                    feature_extractor_weights_path=str(Path(folder, "weights.pth")),
                )
        else:
            self.network = extra("torchvision.models").inception_v3(
                aux_logits=False, init_weights=False
            )
            self.network.fc = nn.Identity()
            _load(self.network, state, source or OTHER_INCEPTION)
        self.eval()

    @staticmethod
    def _fetch(url: str) -> Path:
        path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
        try:
            if not path.exists():
                with atomic_write(path) as temporary:
                    torch.hub.download_url_to_file(url, str(temporary))
        except OSError as error:
            _log.warning(
                "The standard FID weights could not be fetched (%s), so %s stands in. For a "
                "comparable FID, download %s and give it as --inception.",
                error,
                OTHER_INCEPTION,
                url,
            )
            return locate(OTHER_INCEPTION)
        return path

    def forward(self, image: Tensor) -> Tensor:
        """[B, 2048], from [B, 3, H, W] as bytes or in [0, 1]."""
        if self.standard:
            as_bytes = (image * 255).round().byte() if image.is_floating_point() else image
            return self.network(as_bytes)[0]
        channels = (
            F.interpolate(as_floats(channel), (299, 299), mode="bilinear")
            for channel in image.split(1, dim=1)  # so that a large photo is never all in floats
        )
        return self.network(2 * torch.cat(list(channels), dim=1) - 1)

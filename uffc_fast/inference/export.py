"""Writing a model for other programs: ONNX at any size, or LaMa's key layout."""

import copy
import importlib.util
import logging
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from uffc_fast import __version__
from uffc_fast.errors import InputError
from uffc_fast.files import atomic_write
from uffc_fast.inference.runner import mirrored
from uffc_fast.models.generator import Generator
from uffc_fast.ops import use_backend
from uffc_fast.outputs import Outputs, check_writable
from uffc_fast.weights.lama import to_lama

_LAMA_SUFFIXES = (".safetensors", ".pt", ".pth")
_PRODUCER = "uffc-fast"  # each export states it, which tells it from a model that must be kept


class _Whole(nn.Module):
    """A float32 copy of a model with its padding, its compositing and its MAE."""

    def __init__(self, model: Generator) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu().float().eval()
        mae = self.model.frozen.mae
        self.mae = mae and mae.cpu().float()  # as a submodule, so that its weights are exported

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        result = self.model.complete(mirrored(image), mirrored((mask > 0.5).float()))
        return result[:, :, : image.shape[2], : image.shape[3]]


def _onnx(model: Generator, path: Path) -> None:
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    example = (torch.rand(2, 3, 75, 109), torch.rand(2, 1, 75, 109))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with use_backend("reference"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Whole(model).eval(),
            example,
            input_names=["image", "mask"],
            output_names=["result"],
            dynamic_shapes=(sizes, sizes),
            opset_version=20,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.producer_name = _PRODUCER
    program.model.producer_version = __version__
    program.save(path, external_data=False)


def _safetensors(model: Generator, path: Path) -> None:
    metadata = {"format": "pt", "producer": _PRODUCER}
    path.write_bytes(safetensors.torch.save(to_lama(model), metadata))


def _pytorch(model: Generator, path: Path) -> None:
    with path.open("wb") as file:  # PyTorch takes only names that are UTF-8
        torch.save(to_lama(model), file)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = _PRODUCER.encode()


def _is_our_export(path: Path) -> bool:
    """Whether `export` wrote the file, so that it is not the only copy of a model."""
    try:
        if path.suffix.lower() == ".onnx":
            import onnx

            return onnx.load(path, load_external_data=False).producer_name == _PRODUCER
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return (file.metadata() or {}).get("producer") == _PRODUCER
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _PRODUCER.encode()
    except Exception:  # each reader has its own errors for a file that is not of its kind
        return False


def check_target(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Raise `InputError` unless a model can be exported to `path`.

    An earlier export there may be replaced, but not one of `inputs` or any other model.
    """
    suffix = path.suffix.lower()
    if suffix not in (".onnx", *_LAMA_SUFFIXES):
        raise InputError(
            f"{path} must end in .onnx or, for LaMa's layout, {', '.join(_LAMA_SUFFIXES)}"
        )
    if suffix == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise InputError("ONNX needs the `export` extra: pip install onnx onnxscript")
    check_writable(path)
    Outputs(inputs).named(path, over_model=_is_our_export(path))


def export(model: Generator, path: Path) -> None:
    """Write `model` in the format that the suffix of `path` names. `model` is not changed.

    Raises `InputError` if `check_target` does, or if LaMa's layout cannot hold the model.
    """
    check_target(path)
    suffix = path.suffix.lower()
    with atomic_write(path) as temporary:
        if suffix == ".onnx":
            _onnx(model, temporary)
        elif suffix == ".safetensors":
            _safetensors(model, temporary)
        else:
            _pytorch(model, temporary)

"""Writing a model for other programs: ONNX at any size, or LaMa's key layout."""

import copy
import logging
import warnings
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from uffc_fast.errors import InputError
from uffc_fast.files import atomic_write
from uffc_fast.inference.runner import mirrored
from uffc_fast.models.generator import Generator
from uffc_fast.ops import use_backend
from uffc_fast.weights.lama import to_lama

_LAMA_SUFFIXES = (".safetensors", ".pt", ".pth")


class _Whole(nn.Module):
    def __init__(self, model: Generator) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu().float().eval()
        self.mae = self.model.frozen.mae and self.model.frozen.mae.cpu().float()

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        result = self.model.complete(mirrored(image), mirrored((mask > 0.5).float()))
        return result[:, :, : image.shape[2], : image.shape[3]]


def _onnx(model: Generator, path: Path) -> None:
    try:
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise InputError("ONNX needs the `export` extra: pip install onnx onnxscript") from error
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
    program.save(path, external_data=False)


def export(model: Generator, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".onnx", *_LAMA_SUFFIXES):
        raise InputError(
            f"{path} must end in .onnx or, for LaMa's layout, {', '.join(_LAMA_SUFFIXES)}"
        )
    with atomic_write(path) as temporary:
        if suffix == ".onnx":
            _onnx(model, temporary)
        elif suffix == ".safetensors":
            temporary.write_bytes(safetensors.torch.save(to_lama(model)))
        else:
            torch.save(to_lama(model), temporary)

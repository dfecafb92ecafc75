"""A whole inpainter as one ONNX graph, for any batch and size."""

import copy
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from uffc_fast import __version__
from uffc_fast.export import PRODUCER
from uffc_fast.export.portable import make_portable
from uffc_fast.models.generator import Generator
from uffc_fast.models.padding import mirrored
from uffc_fast.ops import use_backend


class _Whole(nn.Module):
    """Padding, a portable float32 copy of the generator, and the composite."""

    def __init__(self, model: Generator) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu().float().eval()
        make_portable(self.model)
        mae = self.model.frozen.mae
        self.mae = mae and mae.cpu().float()  # as a child, so that its weights are exported

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        _, _, height, width = image.shape
        result = self.model.complete(mirrored(image), mirrored((mask > 0.5).float()))
        return result[:, :, :height, :width]


def write(model: Generator, path: Path) -> None:
    """Write a graph from `image` and `mask` to `result`. `model` is not changed."""
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    example = (torch.rand(2, 3, 75, 109), torch.rand(2, 1, 75, 109))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # The layers trace as stock ones on any back end; `reference`'s aggregation would not export.
    with use_backend("torch"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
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
    program.model.producer_name = PRODUCER
    program.model.producer_version = __version__
    program.save(path, external_data=False)


def producer(path: Path) -> str | None:
    """Who wrote an ONNX file, if it says."""
    import onnx

    return onnx.load(path, load_external_data=False).producer_name or None

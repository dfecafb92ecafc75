"""A whole inpainter as one ONNX graph, for any batch and size.

Tracing with open sizes takes seconds for each block. So one block is traced, as a function of its
weights, and the whole model only calls that. The calls are then written out in full.
"""

import copy
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from uffc_fast import __version__
from uffc_fast.console import working
from uffc_fast.export import PRODUCER
from uffc_fast.export.portable import make_portable
from uffc_fast.models.blocks import streams
from uffc_fast.models.generator import Generator
from uffc_fast.models.padding import mirrored
from uffc_fast.ops import use_backend

if TYPE_CHECKING:
    import onnx_ir

_OPSET = 20
_DOMAIN, _BLOCK = "uffc", "Block"


class _BlockOfWeights(nn.Module):
    """`block`, called with its streams and then the tensors of its state dict."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block
        self.keys = list(block.state_dict())

    def forward(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
        state = dict(zip(self.keys, weights, strict=True))
        return torch.func.functional_call(self.block, state, tuple(inputs))


class _BlockCall(nn.Module):
    """In place of `block`: one node, which is given that block's weights."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.weights = nn.ParameterList(t.contiguous() for t in block.state_dict().values())

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return torch.onnx.ops.symbolic_multi_out(
            f"{_DOMAIN}::{_BLOCK}",
            (*inputs, *self.weights),
            dtypes=[x.dtype for x in inputs],
            shapes=[x.shape for x in inputs],
            version=1,
        )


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


def _traced(
    module: nn.Module,
    example: tuple[object, ...],
    sizes: tuple[object, ...],
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> torch.onnx.ONNXProgram:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # The layers trace as stock ones on any back end; `reference`'s aggregation would not export.
    with use_backend("torch"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            example,
            dynamic_shapes=sizes,
            opset_version=_OPSET,
            verbose=False,
            input_names=inputs,
            output_names=outputs,
        )
    assert program is not None
    return program


def _block_function(model: Generator, open_sizes: object) -> "onnx_ir.Function":
    import onnx_ir

    block = model.blocks[0]
    inputs = [torch.rand(2, width, 11, 14) for width in streams(model.config)]
    weights = [
        tensor.clone(memory_format=torch.contiguous_format)
        for tensor in block.state_dict().values()
    ]
    sizes = ([open_sizes] * len(inputs), [None] * len(weights))
    traced = _traced(_BlockOfWeights(block), (inputs, weights), sizes).model
    graph = traced.graph
    for name, constant in list(graph.initializers.items()):  # a function can have none
        del graph.initializers[name]
        if constant.uses():
            node = onnx_ir.node("Constant", [], {"value": constant.const_value})
            graph.insert_before(graph[0], node)
            onnx_ir.convenience.replace_all_uses_with(constant, node.outputs[0])
    for node in graph:
        for output in node.outputs:
            output.shape = None  # in the names of this trace's sizes, which are not the whole's
    return onnx_ir.Function(_DOMAIN, _BLOCK, graph=graph, attributes=[])


def write(model: Generator, path: Path) -> None:
    """Write a graph from `image` and `mask` to `result`. `model` is not changed."""
    from onnx_ir.passes.common import InlinePass, RemoveUnusedOpsetsPass

    whole = _Whole(model).eval()
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    example = (torch.rand(2, 3, 75, 109), torch.rand(2, 1, 75, 109))
    with working("Exporting"):
        block = _block_function(whole.model, sizes)
        whole.model.blocks = nn.ModuleList(map(_BlockCall, whole.model.blocks))
        program = _traced(
            whole, example, (sizes, sizes), inputs=["image", "mask"], outputs=["result"]
        )
    program.model.functions[block.identifier()] = block
    InlinePass()(program.model)
    RemoveUnusedOpsetsPass()(program.model)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.producer_name = PRODUCER
    program.model.producer_version = __version__
    program.save(path, external_data=False)


def producer(path: Path) -> str | None:
    """Who wrote an ONNX file, if it says."""
    import onnx

    return onnx.load(path, load_external_data=False).producer_name or None

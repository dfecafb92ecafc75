"""A whole inpainter as one ONNX graph, for any batch and size.

Tracing with open sizes takes seconds for each block. So one block is traced, as a function of its
weights, and the whole model only calls that. The calls are then written out in full.
"""

import logging
import operator
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from uffc_fast import __version__
from uffc_fast.console import working
from uffc_fast.export import PRODUCER
from uffc_fast.export.portable import PortableFourier, resize
from uffc_fast.export.whole import Whole
from uffc_fast.models.blocks import streams
from uffc_fast.models.generator import Generator
from uffc_fast.ops import use_backend

if TYPE_CHECKING:
    import onnx_ir

_OPSET = 20
_AXES = {0: "batch", 2: "height", 3: "width"}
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


def _quotient(a: Any, b: Any) -> Any:
    """a // b for sizes and indices, which are never negative.

    PyTorch's translation allows for signs by comparing booleans, which OpenCV cannot.
    """
    from onnxscript import opset20

    return opset20.Div(a, b)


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
            custom_translation_table=dict.fromkeys(
                (operator.floordiv, torch.ops.aten.floor_divide.default), _quotient
            ),
            verbose=False,
            input_names=inputs,
            output_names=outputs,
        )
    assert program is not None
    return program


def _block_function(whole: Whole, open_sizes: object) -> "onnx_ir.Function":
    import onnx_ir

    block, size = whole.model.blocks[0], whole.example_bottleneck()
    inputs = [torch.zeros(2, width, *size) for width in streams(whole.model.config)]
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
    return onnx_ir.Function(_DOMAIN, _BLOCK, graph=graph, attributes=[])


def _name_axes(graph: "onnx_ir.Graph") -> None:
    """Name the open axes of the inputs and the result. Runtimes infer every other shape."""
    import onnx_ir

    for node in graph:
        for output in node.outputs:
            if not output.is_graph_output():
                output.shape = None  # in the names that the tracer gave
    for value in (*graph.inputs, *graph.outputs):
        assert value.shape is not None
        value.shape = onnx_ir.Shape(
            [_AXES.get(axis, size) for axis, size in enumerate(value.shape)]
        )


def write(model: Generator, path: Path) -> None:
    """Write a graph from `image` and `mask` to `result`. `model` is not changed."""
    from onnx_ir.passes.common import InlinePass, RemoveUnusedOpsetsPass

    whole = Whole(model, PortableFourier())
    if whole.mae is not None:
        whole.mae.resize = resize
    sizes = dict.fromkeys(_AXES, torch.export.Dim.DYNAMIC)
    with working("Exporting"):
        block = _block_function(whole, sizes)
        whole.model.blocks = nn.ModuleList(map(_BlockCall, whole.model.blocks))
        program = _traced(
            whole, whole.example(), (sizes, sizes), inputs=["image", "mask"], outputs=["result"]
        )
    program.model.functions[block.identifier()] = block
    InlinePass()(program.model)
    RemoveUnusedOpsetsPass()(program.model)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    _name_axes(program.model.graph)
    program.model.producer_name = PRODUCER
    program.model.producer_version = __version__
    program.save(path, external_data=False)


def producer(path: Path) -> str | None:
    """Who wrote an ONNX file, if it says."""
    import onnx

    return onnx.load(path, load_external_data=False).producer_name or None

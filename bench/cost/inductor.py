"""A `torch.compile` back end that stops at Inductor's schedule for a CUDA card.

Dynamo and AOTAutograd trace on the stand-in's tensors. Each forward and backward graph is then
traced again on fake CUDA tensors, so that the decompositions, layouts and fusions are CUDA's.
No code is generated. Calling the result notes the schedule's launches and returns empty tensors.
"""

import collections
import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._decomp import global_decomposition_table
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx, config, ir, memory
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.scheduler import (
    BaseSchedulerNode,
    ExternKernelSchedulerNode,
    NopKernelSchedulerNode,
    Scheduler,
)
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only

from bench.cost import parts
from bench.cost.device import DEVICE
from bench.cost.launches import Launches, traffic
from bench.cost.recorder import Recorder

_CUDA = torch.device("cuda", 0)
_SETTINGS = {
    "fx_graph_cache": False,
    "joint_graph_constant_folding": False,  # it would fold a meta graph away altogether
    "shape_padding": False,  # it decides by timing
    "compile_threads": 1,
}


class _Schedule(NamedTuple):
    rows: list[Launches]
    outputs: list[Tensor | None]  # a tensor like each
    peak: int  # bytes, by Inductor's own reckoning: outputs, temporaries and what it may free


def _empty(like: Any, device: torch.device = DEVICE) -> Tensor:
    """With the sizes, strides and type of a tensor or of a node of Inductor's IR."""
    if isinstance(like, Tensor):
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    sizes, strides = ([int(n) for n in ns] for ns in (like.get_size(), like.get_stride()))
    return torch.empty_strided(sizes, strides, dtype=like.get_dtype(), device=device)


class _OnCuda(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.device, lambda _: _CUDA, (args, kwargs))
        return super().call_function(target, args, kwargs)


def _placeholders(graph: fx.GraphModule) -> list[fx.Node]:
    return graph.graph.find_nodes(op="placeholder")


def _retraced(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> fx.GraphModule:
    view_to_reshape(graph)
    for node in graph.graph.nodes:  # tracing keeps the one key, and not the other
        if "fwd_nn_module_stack" in node.meta:
            node.meta["nn_module_stack"] = node.meta["fwd_nn_module_stack"]
    with fx.traceback.preserve_node_meta():
        twin = make_fx(_OnCuda(graph).run, select_decomp_table())(*inputs)
    view_to_reshape(twin)
    # Inductor tells by an input's name whether it may free it.
    for new, old in zip(_placeholders(twin), _placeholders(graph), strict=True):
        new.target = new.name = f"{old.name}_given"
    # Which outputs must keep their strides, and what those are.
    twin.graph.output_node().meta.update(graph.graph.output_node().meta)
    return twin


def _library_call(kernel: Any) -> list[Launches]:
    """Made for real on the stand-in, so that it is counted exactly as an eager call is."""
    if isinstance(kernel, ir.MultiOutput):
        return []
    operands = [_empty(operand) for operand in kernel.inputs]
    if isinstance(kernel, ir.FallbackKernel):
        args, kwargs = kernel.unflatten_args(operands, kernel.constant_args)
    elif isinstance(kernel, ir.ExternKernelAlloc | ir.ExternKernelOut):
        args, kwargs = [*operands, *kernel.constant_args], kernel.kwargs
    else:  # a copy or a scatter, in place
        return [Launches(traffic(operands))]
    operation = kernel.op_overload.overloadpacket
    if isinstance(kernel, ir.ExternKernelOut):
        kwargs = kwargs | {"out": _empty(kernel)}
    args, kwargs = tree_map_only(torch.device, lambda _: DEVICE, (args, kwargs))
    with _disable_current_modes(), torch.no_grad(), Recorder() as recorder:
        operation(*args, **kwargs)
    return recorder.rows


def _origins(operation: Any) -> list[fx.Node]:
    """The traced node that it computes, if known; otherwise all that lead up to it."""
    own = getattr(operation, "fx_node", None) or operation.get_origin_node()
    return [own] if own else list(operation.get_origins())


def _part(node: BaseSchedulerNode) -> str:
    """That of most of the operations that were fused into `node`; empty where none is known."""
    votes: collections.Counter[str] = collections.Counter()
    for member in node.get_nodes():
        for origin in _origins(member.node):
            stack = origin.meta.get("nn_module_stack") or {}
            classes = [getattr(kind, "__name__", kind) for _, kind in stack.values()]
            if part := parts.of_modules(classes):
                votes[part] += 1
    return max(sorted(votes), key=votes.__getitem__, default="")


def _launches(node: BaseSchedulerNode) -> list[Launches]:
    if isinstance(node, NopKernelSchedulerNode):
        return []
    if isinstance(node, ExternKernelSchedulerNode):
        with _disable_current_modes():
            found = _library_call(node.node)
    else:
        found = [Launches(node.get_read_write_buffers_sizes())]
    return [row._replace(part=_part(node)) for row in found]


def _peak(scheduler: Scheduler, lowering: GraphLowering) -> int:
    peak, _ = memory.prepare_planning_info(
        scheduler.nodes,
        scheduler.name_to_buf,
        scheduler.name_to_fused_node,
        graph_inputs=OrderedSet(lowering.graph_inputs),
        graph_outputs=OrderedSet(lowering.get_output_names()),
    )
    return peak


def _schedule(graph: fx.GraphModule, is_backward: bool, is_inference: bool) -> _Schedule:
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with tracing(TracingContext(mode)), V.set_fake_mode(mode), torch.no_grad():
        with mode:
            inputs = [_empty(node.meta["val"], _CUDA) for node in _placeholders(graph)]
            graph = _retraced(graph, inputs)
        compile_fx._recursive_record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=is_inference)
        lowering = GraphLowering(
            graph,
            example_inputs=inputs,
            shape_env=mode.shape_env,
            is_inference=is_inference,
            is_backward=is_backward,
        )
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]), DebugContext():
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            scheduler, outputs = Scheduler(lowering.operations), lowering.graph_outputs
            return _Schedule(
                rows=[row for node in scheduler.nodes for row in _launches(node)],
                outputs=[_empty(out) if out.has_tensor_output() else None for out in outputs],
                peak=_peak(scheduler, lowering),
            )


def _instead_of_code(
    graph: fx.GraphModule,
    _: object,
    is_backward: bool = False,
    is_inference: bool = False,
    **__: object,
) -> Any:
    """A function from a list of the graph's inputs to a list of its outputs."""
    with _disable_current_modes(), torch.autocast("cpu", enabled=False):
        rows, outputs, peak = _schedule(graph, is_backward, is_inference)
    context = TracingContext.try_get()
    if context is not None and context.output_strides is not None:  # for the backward graph
        context.output_strides += [None if out is None else out.stride() for out in outputs]

    def run(inputs: list[Any]) -> list[Tensor | None]:
        inputs.clear()
        torch.empty(peak, dtype=torch.uint8, device=DEVICE)  # for whoever follows the memory
        for mode in _get_current_dispatch_mode_stack():
            if isinstance(mode, Recorder):
                mode.add(rows)
        return [None if out is None else _empty(out) for out in outputs]

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def scheduled(graph: fx.GraphModule, inputs: list[Tensor]) -> Any:
    """The back end. Call what it compiles inside `scheduling`."""
    return compile_fx.compile_fx(graph, inputs, inner_compile=_instead_of_code)


def _properties(device: torch.device) -> DeviceProperties:
    card: Any = torch.cuda.get_device_properties(device)
    return DeviceProperties(
        type="cuda",
        index=0,
        multi_processor_count=card.multi_processor_count,
        cc=10 * card.major + card.minor,
        major=card.major,
        regs_per_multiprocessor=card.regs_per_multiprocessor,
        max_threads_per_multi_processor=card.max_threads_per_multi_processor,
        warp_size=card.warp_size,
    )


@contextlib.contextmanager
def _composites_differentiable() -> Iterator[None]:
    """While tracing, a composite operation's meta function would hide its parts from autograd."""
    hidden = [
        operation
        for table in global_decomposition_table.values()
        for operation in table
        if isinstance(operation, OpOverload)
        and DispatchKey.Meta in operation.py_kernels
        and operation.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
    ]
    with contextlib.ExitStack() as stack:
        for operation in dict.fromkeys(hidden):
            stack.callback(operation._dispatch_cache.clear)
            kernel = {DispatchKey.AutogradMeta: operation.decompose}
            stack.enter_context(mock.patch.dict(operation.py_kernels, kernel))
            operation._dispatch_cache.clear()
        yield


@contextlib.contextmanager
def scheduling() -> Iterator[None]:
    """Inductor sees the stand-in's card. Use it inside `standing_in`."""
    with (
        config.patch(_SETTINGS),
        _composites_differentiable(),
        warnings.catch_warnings(),
        mock.patch.object(DeviceProperties, "create", _properties),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        # Only `max-autotune` asks, and the answer would be remembered for a real card.
        mock.patch("torch._inductor.utils.is_big_gpu", lambda _=0: False),
    ):
        warnings.filterwarnings("ignore", ".*code generation for complex operators")
        warnings.filterwarnings("error", ".*an autograd kernel was not registered")
        try:
            yield
        finally:
            torch.compiler.reset()

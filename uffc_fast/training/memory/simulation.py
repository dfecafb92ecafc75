"""Running a step on tensors that have a layout and no memory.

PyTorch's fake tensors do that, at 0.1 ms or more an operation. A step repeats the same operations
on the same layouts in every block, so here PyTorch is asked once about each, and the answer kept.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode

from uffc_fast.ops.backends.call import Call, Router
from uffc_fast.ops.backends.torch import TORCH
from uffc_fast.training.memory.tally import Tally

# In the names of the operations whose results have another layout or type on the meta device.
_LAYOUT_BY_DEVICE = ("convolution", "fft", "attention", "layer_norm")


class EmptyTensor(Tensor):
    """A CPU tensor whose storage has a size and no data. It works only inside a `Simulation`.

    A meta tensor would not do: autocast, and the choice of memory formats, go by the device.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: OpOverload, *_: object, **__: object) -> object:  # type: ignore[override]
        raise RuntimeError(f"{func} was given a tensor of a simulation that has ended")


class _Layout(NamedTuple):
    """All that an `EmptyTensor` is."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype)


def _key(x: object) -> Hashable:
    """All of the argument `x` that can decide the layout of a result."""
    if isinstance(x, Tensor):
        return _layout(x)
    if isinstance(x, list | tuple):
        return tuple([_key(item) for item in x])
    return type(x), x  # since 1 == 1.0, and they promote differently


def _map(x: object, kind: type, change: Callable[..., object]) -> object:
    """`x`, with `change` applied to each `kind` in it. `tree_map` costs more than an operation."""
    if isinstance(x, kind):
        return change(x)
    if not isinstance(x, list | tuple):
        return x
    items = [_map(item, kind, change) for item in x]
    return x._make(items) if hasattr(x, "_make") else type(x)(items)


def _as_empty(view: Tensor) -> Tensor:
    return view if isinstance(view, EmptyTensor) else Tensor._make_subclass(EmptyTensor, view)


@functools.cache
def _touches_no_data(func: OpOverload) -> bool:
    is_view = func.is_view or func is torch.ops.aten._unsafe_view.default
    return is_view or torch.Tag.inplace_view in func.tags


@functools.cache
def _overwritten(func: OpOverload) -> str | None:
    """The name of the argument that `func` writes its one result into, if there is one."""
    schema = func._schema
    if len(schema.returns) != 1 or schema.returns[0].alias_info is None:
        return None
    return next((argument.name for argument in schema.arguments if argument.is_out), "self")


class Simulation(Tally):
    """Inside, every new tensor is an `EmptyTensor`, and is counted as a `Tally` would."""

    def __init__(self) -> None:
        super().__init__()
        self._fake_mode = FakeTensorMode()
        self._fake_mode.cache_enabled = False
        self._results: dict[Hashable, object] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard against it is slow

    def new(self, layout: _Layout) -> Tensor:
        """A tensor of `layout`, counted until it is freed."""
        tensor = Tensor._make_wrapper_subclass(
            EmptyTensor, layout.shape, strides=layout.stride, dtype=layout.dtype
        )
        self.count(tensor.untyped_storage())
        return tensor

    def new_like(self, tensor: Tensor) -> Tensor:
        """A tensor with the layout of `tensor`, which may be on any device."""
        return self.new(_layout(tensor))

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if _touches_no_data(func):
            with torch._C._DisableTorchDispatch():
                return _map(func(*args, **kwargs), Tensor, _as_empty)
        if name := _overwritten(func):
            return args[0] if name == "self" else kwargs[name]

        key = (func, _key(args), _key(list(kwargs.items())))
        if key not in self._results:
            self._results[key] = self._infer(func, args, kwargs)
        return _map(self._results[key], _Layout, self.new)

    def _infer(
        self, func: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """The layouts of the results. Meta tensors are asked where they can say, being quicker."""
        needs_device = any(word in func.name() for word in _LAYOUT_BY_DEVICE)
        device = "cpu" if needs_device else "meta"

        def stand_in(x: Tensor) -> Tensor:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

        with self._fake_mode if needs_device else contextlib.nullcontext():
            args = [_map(x, Tensor, stand_in) for x in args]
            kwargs = {name: _map(x, Tensor, stand_in) for name, x in kwargs.items()}
            if any(argument.name == "device" for argument in func._schema.arguments):
                kwargs["device"] = torch.device(device)
            return _map(func(*args, **kwargs), Tensor, _layout)


class _Memo(NamedTuple):
    scratch: int  # bytes, at the call's peak
    results: object  # with a `_Layout` for each tensor


class MemoizedPrimitives(Router):
    """`torch`'s primitives in `simulation`. A repeated call only claims the memory of the first."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._memos: dict[Hashable, _Memo] = {}

    def route(self, call: Call) -> object:
        simulation = self._simulation
        key = (call.name, _key(list(call.arguments.values())))
        if memo := self._memos.get(key):
            simulation.peak = max(simulation.peak, simulation.live + memo.scratch)
            return _map(memo.results, _Layout, simulation.new)

        start, earlier_peak = simulation.live, simulation.peak
        simulation.peak = start
        results = call.on(TORCH)
        self._memos[key] = _Memo(simulation.peak - start, _map(results, Tensor, _layout))
        simulation.peak = max(earlier_peak, simulation.peak)
        return results

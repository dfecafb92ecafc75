"""Replaying a function as a CUDA graph, once it has been called alike a few times."""

import collections
import contextlib
import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from uffc_fast.ops import backends

_log = logging.getLogger("uffc_fast")

Result = TypeVar("Result")

_MOST_GRAPHS = 8


class Recorder:
    """Captures graphs on the card `device`, with a stream and a memory pool of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # PyTorch's default belongs to one card
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """A function that replays `work`, and the result that each replay overwrites.

        Raises:
            RuntimeError: `work` cannot be captured. The card stays usable.
        """
        graph = torch.cuda.CUDAGraph()
        # The outer contexts restore the stream, which a capture that fails to end does not.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            try:
                # Other threads, such as the loader's, may go on calling CUDA.
                with torch.cuda.graph(
                    graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
                ):
                    result = work()
            except RuntimeError:
                self._abandon()
                raise
        return graph.replay, result

    def _abandon(self) -> None:
        """End a spoilt capture, which PyTorch 2.11 leaves open.

        Its allocator would give no memory back, and its random numbers fail until one has ended.
        """
        with contextlib.suppress(RuntimeError):  # raised where the capture did end
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            torch._C._cuda_releasePool(self._device.index, self._pool)
            with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self._stream):
                torch.zeros(1, device=self._device)


@dataclass(frozen=True)
class _Graph(Generic[Result]):
    replay: Callable[[], None]
    inputs: list[Tensor | None]
    outputs: Result


class Graphed(Generic[Result]):
    """Wraps `function(*tensors, key)`, which must not wait for the device. A tensor may be None.

    Calls with equal shapes and `key` share a graph. The first `patience` of them run eagerly, so
    that kernels are compiled, chosen and planned before the capture. When the back end changes, or
    `auto` starts to use kernels, all that begins again.
    """

    def __init__(self, function: Callable[..., Result], patience: int = 3) -> None:
        self._function = function
        self._patience = patience
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._graphs: dict[Hashable, _Graph[Result]] = {}
        self._recorder: Recorder | None = None
        self._backend_key: Hashable = None
        self._can_capture = True

    def __call__(self, *tensors: Tensor | None, key: Hashable = None) -> Result:
        """What `function(*tensors, key)` returns, in tensors that no later call overwrites."""
        if (backend_key := backends.graph_key()) != self._backend_key:
            self._forget()
            self._backend_key = backend_key
        signature = (key, *(t if t is None else (t.shape, t.dtype) for t in tensors))
        if signature not in self._graphs:
            self._calls[signature] += 1
            due = self._calls[signature] > self._patience and len(self._graphs) < _MOST_GRAPHS
            if not (due and self._can_capture and self._capture(signature, tensors, key)):
                return self._function(*tensors, key)
        graph = self._graphs[signature]
        for static, tensor in zip(graph.inputs, tensors, strict=True):
            if static is not None and tensor is not None:
                static.copy_(tensor)
        graph.replay()
        return tree_map_only(Tensor, Tensor.clone, graph.outputs)  # the graphs share their memory

    def _forget(self) -> None:
        self._calls.clear()
        self._graphs.clear()
        self._recorder = None

    def _capture(
        self, signature: Hashable, tensors: tuple[Tensor | None, ...], key: Hashable
    ) -> bool:
        inputs = [t if t is None else t.clone() for t in tensors]
        if self._recorder is None:
            device = next((t.device for t in tensors if t is not None), None)
            self._recorder = Recorder(device or torch.device("cuda", torch.cuda.current_device()))
        try:
            replay, outputs = self._recorder.record(lambda: self._function(*inputs, key))
        except RuntimeError as error:
            _log.warning("Going on without CUDA graphs: %s", str(error).splitlines()[0])
            self._forget()
            self._can_capture = False
            return False
        self._graphs[signature] = _Graph(replay, inputs, outputs)
        return True

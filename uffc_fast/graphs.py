"""Replaying a function as a CUDA graph, once it has been called alike a few times."""

import collections
import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_log = logging.getLogger("uffc_fast")

_MOST_GRAPHS = 8


class Graphed:
    """Wraps `function(*tensors, key)`, which must not wait for the device.

    Calls with equal shapes and `key` share a graph. The first `patience` of them run eagerly, so
    that kernels are compiled, chosen and planned before the capture.
    """

    def __init__(self, function: Callable[..., Any], patience: int = 3) -> None:
        self._function, self._patience = function, patience
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._working = True

    def __call__(self, *tensors: Tensor, key: Hashable = None) -> Any:
        signature = (key, *(t.shape for t in tensors))
        if signature not in self._graphs:
            self._calls[signature] += 1
            due = self._calls[signature] > self._patience and len(self._graphs) < _MOST_GRAPHS
            if not (due and self._working and self._capture(signature, tensors, key)):
                return self._function(*tensors, key)
        graph, inputs, outputs = self._graphs[signature]
        for static, tensor in zip(inputs, tensors, strict=True):
            static.copy_(tensor)
        graph.replay()
        return tree_map_only(Tensor, Tensor.clone, outputs)  # the graphs share their memory

    def _capture(self, signature: Hashable, tensors: tuple[Tensor, ...], key: Hashable) -> bool:
        graph, inputs = torch.cuda.CUDAGraph(), [t.clone() for t in tensors]
        stream = torch.cuda.current_stream()
        try:
            # Other threads, such as the loader's that pins memory, may go on calling CUDA.
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                outputs = self._function(*inputs, key)
        except RuntimeError as error:
            torch.cuda.set_stream(stream)
            _log.warning("Going on without CUDA graphs: %s", str(error).splitlines()[0])
            self._working = False
            return False
        self._graphs[signature] = (graph, inputs, outputs)
        return True

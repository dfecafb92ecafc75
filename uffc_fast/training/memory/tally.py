"""Counting the memory that operations take, on real tensors or on fake ones."""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from uffc_fast.ops.backends.call import Call, Router
from uffc_fast.ops.backends.torch import TORCH


class Tally(TorchDispatchMode):
    """Follows the bytes of the storages that operations create: `live` now, and at the `peak`."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._known: set[int] = set()

    def _release(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        returned = result if isinstance(result, tuple | list) else (result,)
        if func._schema.returns and func._schema.returns[0].alias_info is None:
            inputs = {id(t.untyped_storage()) for t in args if isinstance(t, Tensor)}
            for storage in (t.untyped_storage() for t in returned if isinstance(t, Tensor)):
                if id(storage) not in self._known and id(storage) not in inputs:
                    self._known.add(id(storage))
                    self.live += storage.nbytes()
                    weakref.finalize(storage, self._release, id(storage), storage.nbytes())
            self.peak = max(self.peak, self.live)
        return result


class _Form(NamedTuple):
    """All that a fake tensor is."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype

    def new(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype)


def _form(x: object) -> object:
    return _Form(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x


class _Memo(NamedTuple):
    scratch: int  # bytes, at the call's peak
    results: list[object]  # their forms
    structure: TreeSpec


class MemoizedPrimitives(Router):
    """`torch`'s primitives for fake tensors. A repeated call only claims the memory of the first.

    A fake operation costs 0.1 ms, and a step repeats the same few hundred in every block.
    """

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._memos: dict[Hashable, _Memo] = {}

    def route(self, call: Call) -> object:
        tally = self._tally
        key = (call.name, *map(_form, tree_leaves(call.arguments)))
        if memo := self._memos.get(key):
            tally.peak = max(tally.peak, tally.live + memo.scratch)
            results = [form.new() if isinstance(form, _Form) else form for form in memo.results]
            return tree_unflatten(results, memo.structure)
        start, earlier_peak = tally.live, tally.peak
        tally.peak = start
        result = call.on(TORCH)
        results, structure = tree_flatten(result)
        self._memos[key] = _Memo(tally.peak - start, list(map(_form, results)), structure)
        tally.peak = max(earlier_peak, tally.peak)
        return result

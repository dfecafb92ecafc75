"""Counting the memory that operations take, on real tensors or on fake ones."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from uffc_fast.ops.torch_primitives import TORCH


class Tally(TorchDispatchMode):
    """Follows the bytes of the storages that operations create."""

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


def _form(x: Any) -> Any:
    return (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x


class Remembered:
    """`torch`'s primitives for fake tensors. A repeated call only claims the memory of the first.

    A fake operation costs 0.1 ms, and a step repeats the same few hundred in every block.
    """

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._calls: dict[Any, tuple[int, list[Any], Any]] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, name)

    def _call(self, name: str, *args: Any) -> Any:
        if type(args[0]) is Tensor:  # another thread's real work
            return getattr(TORCH, name)(*args)
        key, tally = (name, *map(_form, tree_flatten(args)[0])), self._tally
        if key in self._calls:
            height, forms, structure = self._calls[key]
            tally.peak = max(tally.peak, tally.live + height)
            tensors = [f and torch.empty_strided(*f[:2], dtype=f[2]) for f in forms]
            return tree_unflatten(tensors, structure)
        start, peak, tally.peak = tally.live, tally.peak, tally.live
        result = getattr(TORCH, name)(*args)
        tensors, structure = tree_flatten(result)
        self._calls[key] = (tally.peak - start, list(map(_form, tensors)), structure)
        tally.peak = max(peak, tally.peak)
        return result

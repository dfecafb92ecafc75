"""Counting the memory that operations take."""

import weakref
from collections.abc import Mapping, Sequence

from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode


class Tally(TorchDispatchMode):
    """Follows the bytes of the storages that operations create: `live` now, and at the `peak`."""

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self.peak = 0
        self._known: set[int] = set()

    def count(self, storage: UntypedStorage) -> None:
        """Add `storage` to `live` until it is freed, unless it is there already."""
        key, size = id(storage), storage.nbytes()
        if key in self._known:
            return
        self._known.add(key)
        self.live += size
        self.peak = max(self.peak, self.live)
        weakref.finalize(storage, self._release, key, size)

    def _release(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        returns = func._schema.returns
        if not returns or returns[0].alias_info is not None:
            return result
        inputs = {id(t.untyped_storage()) for t in args if isinstance(t, Tensor)}
        for output in result if isinstance(result, tuple | list) else (result,):
            if isinstance(output, Tensor) and id(output.untyped_storage()) not in inputs:
                self.count(output.untyped_storage())
        return result

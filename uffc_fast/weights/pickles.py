"""Tensors out of PyTorch's zip archives (checkpoints and TorchScript), running nothing in them.

The unpickler never imports. Every name in the file stands for an inert container, except the few
that describe a tensor, and those only record its place in the archive.
"""

import functools
import io
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_STORAGES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
}
RECORD = "uffc_fast_architecture"  # the key, in a state dict's `_metadata`, of that as JSON
MAX_BYTES = 16 << 30  # unpacked; big-lama's checkpoint has 0.4 GiB
_MAX_PICKLE_BYTES = 64 << 20


class _Place(NamedTuple):
    storage: tuple[Any, ...]  # "storage", type, member's name, device, length
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _Inert(dict[Any, Any]):
    """Stands for any object. It keeps its attributes and items as its own items."""

    def __init__(self, *args: Any, **_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *args: Any) -> "_Inert":
        return self

    def extend(self, items: Any) -> None:
        """Pickle fills lists through this; no weights are kept in lists."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # New objects each time, since a pickle can set attributes on what it is given.
        if module == "torch" and name in _STORAGES:
            return name
        if module == "torch._utils" and name == "_rebuild_tensor_v2":
            return lambda *args: _Place(*args[:4])
        if module == "torch._utils" and name == "_rebuild_parameter":
            return lambda tensor, *_: tensor
        return type("Inert", (_Inert,), {})

    def persistent_load(self, pid: Any) -> Any:
        return pid


def _collect(node: Any, prefix: str, seen: set[int], found: dict[str, _Place | str]) -> None:
    if isinstance(node, _Place) and isinstance(node.storage[1], str):
        found[prefix[:-1]] = node
    elif isinstance(node, str) and prefix.endswith(f".{RECORD}."):
        found[RECORD] = node
    elif isinstance(node, dict) and id(node) not in seen:
        seen.add(id(node))
        for key, child in dict.items(node):
            if isinstance(key, str):
                _collect(child, f"{prefix}{key}.", seen, found)


def read_archive(path: Path) -> dict[str, Tensor | str]:
    """Every tensor that is reached through named keys, under its dotted name, and any `RECORD`.

    Raises `ValueError` for an archive that is too large or is not PyTorch's.
    """
    with zipfile.ZipFile(path) as archive:
        index = next((n for n in archive.namelist() if n.split("/")[1:] == ["data.pkl"]), None)
        if index is None:
            raise ValueError("it is a zip file with no PyTorch data; unpack it and give the folder")
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > MAX_BYTES or archive.getinfo(index).file_size > _MAX_PICKLE_BYTES:
            raise ValueError(f"it unpacks to more than a model does (limit {MAX_BYTES >> 30} GiB)")
        places: dict[str, _Place | str] = {}
        _collect(_Unpickler(io.BytesIO(archive.read(index))).load(), "", set(), places)

        @functools.cache
        def storage(kind: str, member: str) -> Tensor:
            data = bytearray(archive.read(f"{index.removesuffix('.pkl')}/{member}"))
            return torch.frombuffer(data, dtype=_STORAGES[kind]) if data else torch.empty(0)

        contents: dict[str, Tensor | str] = {}
        for name, place in places.items():
            if isinstance(place, str):
                contents[name] = place
                continue
            flat = storage(*place.storage[1:3])
            if math.prod(place.shape) <= flat.numel():  # not a broadcast view
                contents[name] = flat.as_strided(place.shape, place.stride, place.offset)
        return contents

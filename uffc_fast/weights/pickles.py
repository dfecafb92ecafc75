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
from typing import IO, NamedTuple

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
_MAX_RELEASE_BYTES = 2 << 30
_RELEASED = "models/best.ckpt"  # in LaMa's zip files, under the model's name


class _Storage(NamedTuple):
    kind: str  # a key of `_STORAGES`; an inert class for any other type
    member: str  # its name in the archive


class _Place(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


def _place(
    storage: tuple[str, ...],
    offset: int,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    *_: object,
) -> _Place:
    """Takes the arguments of `torch._utils._rebuild_tensor_v2`."""
    _tag, kind, member, *_device_and_length = storage
    return _Place(_Storage(kind, member), offset, shape, stride)


class _Inert(dict[object, object]):
    """Stands for any object. It keeps its attributes and items as its own items."""

    def __init__(self, *args: object, **_: object) -> None:
        super().__init__()

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *args: object) -> "_Inert":
        return self

    def extend(self, items: object) -> None:
        """Pickle fills lists through this; no weights are kept in lists."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        # New objects each time, since a pickle can set attributes on what it is given.
        if module == "torch" and name in _STORAGES:
            return name
        if module == "torch._utils" and name == "_rebuild_tensor_v2":
            return lambda *args: _place(*args)  # noqa: PLW0108
        if module == "torch._utils" and name == "_rebuild_parameter":
            return lambda tensor, *_: tensor
        return type("Inert", (_Inert,), {})

    def persistent_load(self, pid: object) -> object:
        return pid


def _collect(node: object, prefix: str, seen: set[int], found: dict[str, _Place | str]) -> None:
    if isinstance(node, _Place) and isinstance(node.storage.kind, str):
        found[prefix.removesuffix(".")] = node
    elif isinstance(node, str) and prefix.endswith(f".{RECORD}."):
        found[RECORD] = node
    elif isinstance(node, dict) and id(node) not in seen:
        seen.add(id(node))
        for key, child in dict.items(node):
            if isinstance(key, str):
                _collect(child, f"{prefix}{key}.", seen, found)


def out_of_release(path: Path) -> Path | IO[bytes]:
    """The checkpoint in the zip file at `path` if that is a release of LaMa's; otherwise `path`.

    Raises:
        ValueError: it holds several, or one that is too large.
    """
    with zipfile.ZipFile(path) as archive:
        found = [
            file for file in archive.infolist() if f"/{file.filename}".endswith(f"/{_RELEASED}")
        ]
        if not found:
            return path
        if len(found) > 1:
            raise ValueError(f"it holds {len(found)} models; unpack it and give one's folder")
        if found[0].file_size > _MAX_RELEASE_BYTES:
            raise ValueError(f"its checkpoint has over {_MAX_RELEASE_BYTES >> 30} GiB; unpack it")
        return io.BytesIO(archive.read(found[0]))


def read_archive(path: Path | IO[bytes]) -> dict[str, Tensor | str]:
    """Every tensor that is reached through named keys, under its dotted name, and any `RECORD`.

    Raises:
        ValueError: the archive at `path` is too large, or is not PyTorch's.
    """
    with zipfile.ZipFile(path) as archive:
        pickles = (name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
        index = next(pickles, None)
        if index is None:
            raise ValueError("it is a zip file with no PyTorch data; unpack it and give the folder")
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > MAX_BYTES or archive.getinfo(index).file_size > _MAX_PICKLE_BYTES:
            raise ValueError(f"it unpacks to more than a model does (limit {MAX_BYTES >> 30} GiB)")
        root = _Unpickler(io.BytesIO(archive.read(index))).load()
        places: dict[str, _Place | str] = {}
        _collect(root, prefix="", seen=set(), found=places)

        @functools.cache
        def storage(kind: str, member: str) -> Tensor:
            data = bytearray(archive.read(f"{index.removesuffix('.pkl')}/{member}"))
            return torch.frombuffer(data, dtype=_STORAGES[kind]) if data else torch.empty(0)

        contents: dict[str, Tensor | str] = {}
        record = f"{index.removesuffix('data.pkl')}extra/{RECORD}"  # of our TorchScript files
        if record in archive.namelist() and archive.getinfo(record).file_size < _MAX_PICKLE_BYTES:
            contents[RECORD] = archive.read(record).decode()
        for name, place in places.items():
            if isinstance(place, str):
                contents[name] = place
                continue
            flat = storage(place.storage.kind, place.storage.member)
            if math.prod(place.shape) <= flat.numel():  # not a broadcast view
                contents[name] = flat.as_strided(place.shape, place.stride, place.offset)
        return contents

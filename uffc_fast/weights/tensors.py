"""Reading and writing files of named tensors."""

import json
import pickle
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from uffc_fast.errors import InputError
from uffc_fast.files import atomic_write
from uffc_fast.weights.pickles import RECORD, out_of_release, read_archive

MODEL_VERSION = 1
CHECKPOINT_VERSION = 2  # adds a checksum, and schedules that follow the run's length
VERSION = "format_version"
_FORMAT = "uffc-fast"
_INDEX_START = 8  # a safetensors file has its JSON index after that many bytes of length
AVERAGE = "average."  # where a checkpoint keeps the weights that a model file would hold

State = dict[str, Tensor]
# What one of our files stores beside its tensors: JSON values, which each reader checks.
Header = dict[str, Any]


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    total = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for key in sorted(tensors):
        total = zlib.crc32(key.encode(), total)
        total = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, total)
    return str(total)


def _is_utf8(path: Path) -> bool:
    """safetensors opens no other path. Such a file passes through memory instead."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        return False
    return True


def write(
    path: Path,
    tensors: Mapping[str, Tensor],
    header: Mapping[str, object],
    version: int = MODEL_VERSION,
) -> None:
    """Write a safetensors file, whole or not at all.

    Args:
        path: where. Missing folders are made.
        tensors: on any device, with any strides.
        header: each of these goes into the metadata as JSON.
        version: of the format. From `CHECKPOINT_VERSION` on, the file has a checksum.

    Raises:
        OSError: it cannot be written.
    """
    metadata = {key: json.dumps(item) for key, item in header.items()}
    metadata |= {"format": _FORMAT, VERSION: str(version)}
    plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    if version >= CHECKPOINT_VERSION:
        metadata["checksum"] = _checksum(plain, metadata)
    with atomic_write(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            if _is_utf8(temporary):
                safetensors.torch.save_file(plain, temporary, metadata)
            else:
                temporary.write_bytes(safetensors.torch.save(plain, metadata))
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        temporary.chmod(mode)  # safetensors ignores the umask


def _tensors_and_metadata(path: Path) -> tuple[State, dict[str, str]]:
    if not _is_utf8(path):
        content = path.read_bytes()
        length = int.from_bytes(content[:_INDEX_START], "little")
        index = json.loads(content[_INDEX_START : _INDEX_START + length])
        return safetensors.torch.load(content), index.get("__metadata__") or {}
    with safetensors.safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return tensors, dict(file.metadata() or {})


def _read_safetensors(path: Path) -> tuple[State, Header]:
    tensors, metadata = _tensors_and_metadata(path)
    if metadata.get("format") != _FORMAT:
        return tensors, {}
    version = int(metadata[VERSION])
    if version > CHECKPOINT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads up to {CHECKPOINT_VERSION}; "
            "upgrade uffc-fast"
        )
    if version == CHECKPOINT_VERSION or "checksum" in metadata:
        expected = metadata.pop("checksum", None)
        if expected != _checksum(tensors, metadata):
            raise ValueError(f"it is damaged: it fails the checksum of format version {version}")
    del metadata["format"]
    return tensors, {key: json.loads(text) for key, text in metadata.items()}


def _leaves(node: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    if not isinstance(node, Mapping):
        yield prefix.removesuffix("."), node
        return
    for key, child in [*node.items(), ("_metadata", getattr(node, "_metadata", None))]:
        yield from _leaves(child, f"{prefix}{key}.")


def unpack(nested: object) -> tuple[State, Header]:
    """The tensors in `nested` mappings under dotted names, and a header, as from `read`.

    The header is empty, unless a state dict among them records its architecture.
    """
    leaves = dict(_leaves(nested))
    records = [str(text) for key, text in leaves.items() if key.endswith(RECORD)]
    header = {"architecture": json.loads(records[0])} if records else {}
    return {key: leaf for key, leaf in leaves.items() if isinstance(leaf, Tensor)}, header


def read(path: Path) -> tuple[State, Header]:
    """The tensors of a safetensors, PyTorch or TorchScript file, and our header if it has one.

    A release of LaMa's is read as the checkpoint in that zip file.

    Raises:
        InputError: the file at `path` is damaged, is of another kind or has a later format.
        OSError: it cannot be opened.
    """
    with path.open("rb") as file:
        start = file.read(16)
    try:
        if start.startswith(b"{", _INDEX_START):
            return _read_safetensors(path)
        if start.startswith(b"PK"):
            return unpack(read_archive(out_of_release(path)))
        if start.startswith(b"\x80"):  # the format of PyTorch before 1.6
            return unpack(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is damaged, or a pickle that holds more than tensors") from error
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except Exception as error:  # each reader has its own errors for a damaged file
        raise InputError(f"{path} is truncated or damaged ({error})") from error
    if start.startswith(b"version https://"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    what = "not a safetensors, PyTorch or TorchScript file" if start else "empty"
    raise InputError(f"{path} is {what}")


def under(state: Mapping[str, Tensor], prefix: str) -> State:
    """The tensors whose keys start with `prefix`, without it."""
    return {k.removeprefix(prefix): t for k, t in state.items() if k.startswith(prefix)}


def check_shapes(
    expected: Mapping[str, Tensor], found: Mapping[str, Tensor], source: object
) -> None:
    """Raise `InputError`, naming `source`, unless `found` has `expected`'s keys and shapes."""
    faults = [f"{key} is missing" for key in expected if key not in found]
    faults += [f"{key} is unexpected" for key in found if key not in expected]
    faults += [
        f"{key} is {list(found[key].shape)}, not {list(tensor.shape)}"
        for key, tensor in expected.items()
        if key in found and found[key].shape != tensor.shape
    ]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise InputError(f"{source} does not fit its architecture: {'; '.join(faults[:3])}{more}")


def check_finite(state: Mapping[str, Tensor], source: object) -> None:
    """Raise `InputError`, naming `source`, if a tensor of `state` holds NaN or infinity."""
    for key, tensor in state.items():
        if not tensor.sum().isfinite():
            raise InputError(f"{source} is damaged: {key} is not finite")


def fill(module: nn.Module, state: Mapping[str, Tensor], source: object) -> None:
    """Give a module made on the meta device its own float32 copies of `state`.

    Raises:
        InputError: a key or shape differs, or a value is not finite. The message names `source`.
    """
    empty = module.state_dict()
    check_shapes(empty, state, source)
    copies = {
        key: torch.empty_strided(like.shape, like.stride()).copy_(state[key].detach())
        for key, like in empty.items()
    }
    check_finite(copies, source)
    module.load_state_dict(copies, assign=True)

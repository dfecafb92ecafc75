"""Choosing an export's format, and what it may replace."""

import importlib.util
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from uffc_fast.errors import InputError
from uffc_fast.export import PRODUCER, archives, lama, onnx, torchscript
from uffc_fast.files import atomic_write
from uffc_fast.models.generator import Generator
from uffc_fast.outputs import Outputs, check_writable
from uffc_fast.settings import suggestion
from uffc_fast.weights.models import load
from uffc_fast.weights.sources import locate_model


class _Format(NamedTuple):
    write: Callable[[Generator, Path], None]
    suffixes: tuple[str, ...]


# A suffix stands for the first that has it.
_FORMATS = {
    "onnx": _Format(onnx.write, (".onnx",)),
    "lama": _Format(lama.write, (".safetensors", ".pt", ".pth")),
    "torchscript": _Format(torchscript.write, (".pt", ".pth")),
}
_PRODUCERS = {
    ".onnx": onnx.producer,
    ".safetensors": lama.safetensors_producer,
    ".pt": archives.producer,
    ".pth": archives.producer,
}


def _is_our_export(path: Path) -> bool:
    """Whether `export` wrote the file, so that it is not the only copy of a model."""
    try:
        return _PRODUCERS[path.suffix.lower()](path) == PRODUCER
    except Exception:  # each reader has its own errors for a file that is not of its kind
        return False


def _format(path: Path, name: str | None) -> _Format:
    if name is not None and name not in _FORMATS:
        raise InputError(
            f"unknown format {name!r}; {suggestion(name, _FORMATS)} There are {', '.join(_FORMATS)}"
        )
    allowed = list(_FORMATS.values()) if name is None else [_FORMATS[name]]
    for found in allowed:
        if path.suffix.lower() in found.suffixes:
            return found
    suffixes = dict.fromkeys(suffix for each in allowed for suffix in each.suffixes)
    raise InputError(f"{path} must end in {' or '.join(suffixes)}")


def check_target(path: Path, inputs: Iterable[Path | None] = (), format: str | None = None) -> None:
    """Raise `InputError` unless a model can be exported to `path` in `format`.

    An earlier export there may be replaced, but not one of `inputs` or any other model.
    """
    if _format(path, format) is _FORMATS["onnx"] and not importlib.util.find_spec("onnxscript"):
        raise InputError("ONNX needs the `export` extra: pip install onnx onnxscript")
    check_writable(path)
    Outputs(inputs).named(path, over_model=_is_our_export(path))


def checked_source(
    model: str | os.PathLike[str], path: Path, format: str | None, mae: str | None = None
) -> Path:
    """The file of `model`. Raises `InputError` unless it can be exported to `path` in `format`."""
    _format(path, format)  # before any download
    source = locate_model(model)
    check_target(path, [source, None if mae is None else Path(mae)], format)
    return source


def export(
    model: Generator | str | os.PathLike[str],
    path: str | os.PathLike[str],
    format: str | None = None,
) -> None:
    """Write a model for another program, whole or not at all.

    Args:
        model: a generator, which is not changed; or a name or a path, as for `load`.
        path: an earlier export there is replaced, but no other model.
        format: `onnx`; `torchscript`, for IOPaint and simple-lama; or `lama`, for LaMa's key
            layout. By default `onnx` for that suffix, and otherwise `lama`.

    Raises:
        InputError: the model cannot be loaded, `path` may not be written or does not suit
            `format`, or LaMa's layout cannot hold the model.
    """
    path = Path(path)
    if isinstance(model, str | os.PathLike):
        model = load(checked_source(model, path, format))
    elif isinstance(model, Generator):
        check_target(path, format=format)
    else:
        raise InputError(f"cannot export a {type(model).__name__}: give a generator, or its file")
    with atomic_write(path) as temporary:
        _format(path, format).write(model, temporary)

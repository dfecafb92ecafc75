"""Choosing an export's format by its suffix, and what it may replace."""

import importlib.util
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from uffc_fast.errors import InputError
from uffc_fast.export import PRODUCER, lama, onnx
from uffc_fast.files import atomic_write
from uffc_fast.models.generator import Generator
from uffc_fast.outputs import Outputs, check_writable


class _Format(NamedTuple):
    write: Callable[[Generator, Path], None]
    producer: Callable[[Path], str | None]


_LAMA_FORMATS = {
    ".safetensors": _Format(lama.write_safetensors, lama.safetensors_producer),
    ".pt": _Format(lama.write_pytorch, lama.pytorch_producer),
    ".pth": _Format(lama.write_pytorch, lama.pytorch_producer),
}
_FORMATS = {".onnx": _Format(onnx.write, onnx.producer), **_LAMA_FORMATS}


def _is_our_export(path: Path) -> bool:
    """Whether `export` wrote the file, so that it is not the only copy of a model."""
    try:
        return _FORMATS[path.suffix.lower()].producer(path) == PRODUCER
    except Exception:  # each reader has its own errors for a file that is not of its kind
        return False


def check_target(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Raise `InputError` unless a model can be exported to `path`.

    An earlier export there may be replaced, but not one of `inputs` or any other model.
    """
    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(
            f"{path} must end in .onnx or, for LaMa's layout, {', '.join(_LAMA_FORMATS)}"
        )
    if suffix == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise InputError("ONNX needs the `export` extra: pip install onnx onnxscript")
    check_writable(path)
    Outputs(inputs).named(path, over_model=_is_our_export(path))


def export(model: Generator, path: Path) -> None:
    """Write `model` in the format that the suffix of `path` names. `model` is not changed.

    Raises `InputError` if `check_target` does, or if LaMa's layout cannot hold the model.
    """
    check_target(path)
    with atomic_write(path) as temporary:
        _FORMATS[path.suffix.lower()].write(model, temporary)

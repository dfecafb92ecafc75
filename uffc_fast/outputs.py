"""The one rule for what a command may write over. Commands apply it before any work.

- An input, a picture under an input folder, a model or a checkpoint is never replaced.
- A file whose name we derive is replaced only with `overwrite`.
- Any other file that the user names in full is replaced.
"""

import functools
import os
from collections.abc import Iterable
from pathlib import Path

from uffc_fast.data.pictures.pillow import SUFFIXES
from uffc_fast.errors import InputError
from uffc_fast.files import files_under

_MODEL_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin", ".onnx")

Identity = tuple[int, int]  # device and inode: the same for every name and link of a file


def identity(path: Path) -> Identity | None:
    """What tells a file or folder from all others, or None if there is none at `path`."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def holds_model(path: Path) -> bool:
    """Whether an existing file is a model or a checkpoint, by its name or its first bytes."""
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return False
    is_safetensors = start[4:9] == b"\0\0\0\0{"
    is_torch_archive = start.startswith(b"PK") and b".pkl" in start
    return is_safetensors or is_torch_archive or path.suffix.lower() in _MODEL_SUFFIXES


def check_writable(path: Path) -> None:
    """Raise `InputError` unless a file can be written at `path`. Its folders need not exist."""
    if os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` raises on a name that is too long)
        raise InputError(f"cannot write {path}: it is a folder")
    if identity(path) and not path.is_file():
        raise InputError(f"cannot write {path}: it is not an ordinary file")
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: {folder} is not a writable folder")
    if ".." in path.absolute().relative_to(folder).parts:  # it could lead back to any file, unseen
        raise InputError(f"cannot write {path}: '..' follows a folder that does not exist")
    try:
        (folder / path.name).lstat()
    except FileNotFoundError:
        pass
    except OSError as error:  # such as a name that is too long for this disk
        raise InputError(f"cannot write {path}: {error.strerror}") from error


class Outputs:
    """The files that one command is going to write. Declare each with `named` or `derived`."""

    def __init__(self, inputs: Iterable[Path | None], overwrite: bool = False) -> None:
        """`inputs` are the files and folders that the command reads; None is passed over."""
        paths = {path for path in inputs if path is not None}
        self._inputs = {identity(path) for path in paths}
        self._folders = [path for path in paths if path.is_dir()]
        self._overwrite = overwrite
        self._declared: set[Path] = set()

    def named(self, path: Path, *, over_model: bool = False) -> None:
        """Declare a file that the user named in full. Raises `InputError` if it is not allowed.

        `over_model` is for a caller that writes a model, and knows that one at `path` may go.
        """
        check_writable(path)
        place = path.parent.resolve() / path.name
        if place in self._declared:
            raise InputError(f"{path} is named for two outputs; give each a name of its own")
        self._declared.add(place)

        existing = identity(path)
        if existing is None:
            return
        if existing in self._inputs:
            what = "one of the inputs, which are"
        elif not over_model and holds_model(path):
            what = "a model or a checkpoint, which is"
        elif path.resolve().name.lower().endswith(SUFFIXES) and existing in self._input_pictures:
            what = "a picture in an input folder, which is"
        else:
            return
        raise InputError(f"{path} is {what} never overwritten; choose another name")

    def derived(self, path: Path) -> None:
        """Declare a file whose name we chose. Raises `InputError` if it is not allowed."""
        self.named(path)
        if os.path.lexists(path) and not self._overwrite:
            raise InputError(f"{path} exists; add --overwrite to replace it, or name another place")

    @functools.cached_property
    def _input_pictures(self) -> set[Identity | None]:
        """Listed only once a picture is in the way, since a dataset can hold millions."""
        files = (path for folder in self._folders for path in files_under(folder))
        return {identity(path) for path in files if path.name.lower().endswith(SUFFIXES)}

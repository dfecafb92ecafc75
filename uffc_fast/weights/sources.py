"""From what a user names (a file, a folder, a model or a repository) to local files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from uffc_fast.errors import InputError
from uffc_fast.weights import published

_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")
# Our runs and the hub's convention; then LaMa's release, as it unpacks.
_DEFAULT = "model.safetensors"
_USUAL = (_DEFAULT, "models/best.ckpt", "big-lama/models/best.ckpt", "pytorch_model.bin")
_LAMA_RELEASE = "big-lama.zip"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _choose(names: Iterable[str], where: object) -> str:
    names = sorted(names)
    weights = [name for name in names if name.lower().endswith(_SUFFIXES)]
    for name in _USUAL:
        if name in weights:
            return name
    safetensors = [name for name in weights if name.endswith(".safetensors")]
    for group in (safetensors, weights):
        if len(group) == 1:
            return group[0]
    if weights:
        raise InputError(f"{where} has several model files ({', '.join(weights[:6])}); name one")
    if _LAMA_RELEASE in names:
        return _LAMA_RELEASE
    raise InputError(f"{where} has no model file ({', '.join(_SUFFIXES)})")


def _download(repository: str) -> Path:
    import huggingface_hub as hub

    try:
        cached = hub.try_to_load_from_cache(repository, _DEFAULT)
        if isinstance(cached, str):
            return Path(cached)
        try:
            names = hub.list_repo_files(repository)
        except Exception as offline:
            try:
                return locate(hub.snapshot_download(repository, local_files_only=True))
            except Exception:
                raise offline from None
        name = _choose(names, repository)
        if "config.json" in names:
            hub.hf_hub_download(repository, "config.json")
        return Path(hub.hf_hub_download(repository, name))
    except InputError:
        raise
    except Exception as error:  # the hub's client has a different error for each way to fail
        raise InputError(
            f"{repository} is not a local path, and could not be fetched from Hugging Face "
            f"({type(error).__name__}). Download https://huggingface.co/{repository} where there "
            "is a network, and give that folder instead"
        ) from error


def locate(source: str | os.PathLike[str]) -> Path:
    """The weights file that `source` stands for, downloaded if need be.

    Args:
        source: a file, a folder or a Hugging Face repository. Only a string can name a repository.

    Raises:
        InputError: it is missing or out of reach, or has no model file or several.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        files = (file for depth in ("*", "*/*", "*/models/*") for file in path.glob(depth))
        names = (f.relative_to(path).as_posix() for f in files if not f.name.startswith("."))
        return path / _choose(names, path)
    if path.exists():
        return path
    looks_local = path.parent.is_dir() or path.suffix.lower() in _SUFFIXES
    if isinstance(source, str) and _REPOSITORY.fullmatch(source) and not looks_local:
        return _download(source)
    raise InputError(f"{source}: no such file or folder")


def locate_model(source: str | os.PathLike[str]) -> Path:
    """Like `locate`, for a generator, which a string may also name as in `published.MODELS`.

    A local file or folder of that name comes first.
    """
    if isinstance(source, str) and not Path(source).exists():
        if source in published.MODELS:
            return published.fetch(source)
        for name, model in published.MODELS.items():
            if source == model.file:
                raise InputError(f"{source}: no such file; the name {name} fetches it")
    return locate(source)

"""Models that are known by name, and fetched once into PyTorch's hub cache."""

import hashlib
import http.client
import logging
import math
import os
import urllib.request
from pathlib import Path
from typing import NamedTuple

import torch

from uffc_fast.console import progress
from uffc_fast.errors import InputError
from uffc_fast.files import atomic_write

_log = logging.getLogger("uffc_fast")

_MIB = 1 << 20
_TIMEOUT_SECONDS = 30  # of silence


class Published(NamedTuple):
    """A file that someone else publishes."""

    url: str
    url_variable: str  # of the environment, for a mirror
    file: str  # its name in the cache, which other tools use too
    size: int  # bytes
    sha256: str
    credit: str


MODELS = {
    "big-lama": Published(
        url="https://github.com/Sanster/models/releases/download/add_big_lama/big-lama.pt",
        url_variable="UFFC_BIG_LAMA_URL",
        file="big-lama.pt",
        size=205_669_692,
        sha256="344c77bbcb158f17dd143070d1e789f38a66c04202311ae3a258ef66667a9ea9",
        credit="LaMa, Suvorov et al., Apache-2.0",
    )
}


def _is_whole(path: Path, model: Published) -> bool:
    if path.stat().st_size != model.size:
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == model.sha256


def _download(url: str, path: Path, model: Published) -> None:
    """Raises `ValueError` unless what arrives is the published file."""
    chunks = math.ceil(model.size / _MIB)
    with (
        urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
        progress(f"{model.file}, MiB", chunks) as bar,
    ):
        while file.tell() <= model.size and (chunk := response.read(_MIB)):
            file.write(chunk)
            bar.advance()
    if (size := path.stat().st_size) < model.size:
        raise ValueError(f"it ended after {size:,} of {model.size:,} bytes")
    if not _is_whole(path, model):
        raise ValueError("what arrived has another SHA-256 than the published file")


def fetch(name: str) -> Path:
    """The file of the model `name` in `MODELS`, downloaded unless the cache has it.

    Raises:
        InputError: it cannot be downloaded whole, which leaves no file; or another file has its
            place in the cache, and is left there.
    """
    model = MODELS[name]
    path = Path(torch.hub.get_dir(), "checkpoints", model.file)
    if path.exists():
        if not _is_whole(path, model):
            raise InputError(
                f"{path} is not the published {name}: its SHA-256 differs. Give that path to use "
                f"it as it is, or move it away to have {name} fetched"
            )
        return path

    url = os.environ.get(model.url_variable) or model.url
    _log.warning("Fetching %s (%s) from %s into %s", name, model.credit, url, path.parent)
    try:
        with atomic_write(path) as temporary:
            _download(url, temporary, model)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"cannot fetch {name} ({error}). Try again, or download {url} in another way and save "
            f"it as {path}"
        ) from error
    return path

"""Marking PyTorch's zip archives as our exports, in a comment that PyTorch passes over."""

import zipfile
from pathlib import Path

from uffc_fast.export import PRODUCER


def mark(path: Path) -> None:
    """Name us as the producer of the archive at `path`."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = PRODUCER.encode()


def producer(path: Path) -> str | None:
    """Who wrote the archive at `path`, if it says."""
    with zipfile.ZipFile(path) as archive:
        return archive.comment.decode() or None

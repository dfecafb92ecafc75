"""Finding the pictures in a folder, and holding their names compactly."""

import heapq
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from uffc_fast.data.pictures.pillow import SUFFIXES
from uffc_fast.errors import InputError

_JUNK_FOLDERS = ("__MACOSX", "@eaDir")  # archive and NAS thumbnails, named like the photos


def find_images(root: Path, skip: Path | None = None) -> list[str]:
    """Paths relative to `root`, in a fixed order, leaving out hidden ones and the folder `skip`."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder")
    seen = {os.path.realpath(skip)} - {os.path.realpath(root)} if skip else set()
    names: list[str] = []
    pending = [""]
    while pending:
        prefix = pending.pop()
        real = os.path.realpath(root / prefix)
        if real in seen:
            continue
        seen.add(real)
        files, folders = [], []
        try:
            with os.scandir(root / prefix) as entries:
                for entry in entries:
                    name = entry.name
                    if name[0] == "." or name in _JUNK_FOLDERS:
                        continue
                    if entry.is_dir():
                        folders.append(f"{prefix}{name}/")
                    elif name.lower().endswith(SUFFIXES) and (
                        entry.is_file() or entry.is_symlink()
                    ):
                        files.append(prefix + name)
        except PermissionError as error:
            if not prefix.endswith("lost+found/"):
                raise InputError(f"no permission to list {root / prefix}") from error
        names += sorted(files)
        pending += sorted(folders, reverse=True)
    if not names:
        raise InputError(
            f"no pictures in {root} or its subfolders; looked for {' '.join(SUFFIXES)} in any "
            "letter case, hidden files aside"
        )
    return names


def hold_out(names: list[str], count: int) -> tuple[list[str], list[str]]:
    """The rest, and `count` names chosen by hash, so that new files rarely change the choice."""
    held = set(heapq.nsmallest(count, names, key=lambda n: zlib.crc32(os.fsencode(n))))
    return [name for name in names if name not in held], sorted(held)


class Files:
    """A list of paths in one buffer: millions of strings would take several times the memory."""

    def __init__(self, root: Path, names: Sequence[str]) -> None:
        text = os.fsencode("\0" + "\0".join(names) + "\0")
        self.root = root
        self.fingerprint = zlib.crc32(text)
        self._text = text
        self._ends = np.flatnonzero(np.frombuffer(text, np.uint8) == 0)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Path:
        start, end = self._ends[index : index + 2]
        return self.root / os.fsdecode(self._text[start + 1 : end])


def shuffled(position: int, count: int, seed: int) -> int:
    """The index at `position` of endless reshuffled passes over `count` items, with no table.

    A Feistel network permutes the next power of four; values past `count` go round again.
    """
    epoch, index = divmod(position, count)
    bits = ((count - 1).bit_length() + 1) // 2
    low = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & low
        for round_ in range(4):
            left, right = right, left ^ ((hash((seed, epoch, round_, right)) >> 24) & low)
        index = left << bits | right
        if index < count:
            return index

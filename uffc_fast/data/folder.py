"""Finding the pictures in a folder, and holding their names compactly."""

import heapq
import logging
import os
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uffc_fast.data.pictures.pillow import SUFFIXES
from uffc_fast.errors import InputError

_log = logging.getLogger("uffc_fast")

_JUNK = ("__MACOSX", "@eaDir", "._")  # what macOS and NAS drives leave, named like the photos
_MOST_NAMED = 20


class Listing(NamedTuple):
    """What a folder holds, as paths relative to it in a fixed order."""

    pictures: list[str]
    hidden: list[str]  # pictures, and folders, which end in a slash and are not entered
    other_files: list[str]


def _add_entries(listing: Listing, root: Path, prefix: str) -> list[str]:
    """Add the files directly in the subfolder `prefix`, and return its own subfolders."""
    pictures: list[str] = []
    folders: list[str] = []
    with os.scandir(root / prefix) as entries:
        for entry in entries:
            name = prefix + entry.name
            is_hidden = entry.name.startswith(".")
            if entry.name.startswith(_JUNK):
                continue
            if entry.is_dir():
                (listing.hidden if is_hidden else folders).append(f"{name}/")
            elif name.lower().endswith(SUFFIXES) and (entry.is_file() or entry.is_symlink()):
                (listing.hidden if is_hidden else pictures).append(name)
            elif not is_hidden:
                listing.other_files.append(name)
    listing.pictures.extend(sorted(pictures))
    return folders


def list_folder(root: Path, skip: Path | None = None) -> Listing:
    """All that is under `root`, apart from the folder `skip`. Links are followed.

    Raises `InputError` if it cannot be listed, or holds no pictures.
    """
    if not root.is_dir():
        raise InputError(f"{root} is not a folder")
    seen = {os.path.realpath(skip)} if skip else set()
    seen.discard(os.path.realpath(root))
    listing = Listing(pictures=[], hidden=[], other_files=[])
    pending = [""]
    while pending:
        prefix = pending.pop()
        real = os.path.realpath(root / prefix)
        if real in seen:
            continue
        seen.add(real)
        try:
            pending += sorted(_add_entries(listing, root, prefix), reverse=True)
        except PermissionError as error:
            if not prefix.endswith("lost+found/"):
                raise InputError(f"no permission to list {root / prefix}") from error
    if not listing.pictures:
        raise InputError(
            f"no pictures in {root} or its subfolders; looked for {' '.join(SUFFIXES)} in any "
            "letter case, hidden files aside"
        )
    return listing._replace(hidden=sorted(listing.hidden), other_files=sorted(listing.other_files))


def find_images(root: Path, skip: Path | None = None) -> list[str]:
    """The `pictures` of `list_folder`, which takes and raises the same."""
    return list_folder(root, skip).pictures


def name_left_out(root: Path, what: str, names: Collection[str]) -> None:
    """Log that `names`, which are under `root` and are `what`, are not used."""
    if names:
        shown = ", ".join(heapq.nsmallest(_MOST_NAMED, names))
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        _log.warning("Left out of %s, as %s: %s%s", root, what, shown, more)


def find_and_report(root: Path, skip: Path | None = None) -> list[str]:
    """Like `find_images`, and it logs the files that are hidden or are not pictures."""
    listing = list_folder(root, skip)
    name_left_out(root, "hidden", listing.hidden)
    name_left_out(root, "not pictures of a kind that can be read", listing.other_files)
    return listing.pictures


def hold_out(names: list[str], count: int) -> tuple[list[str], list[str]]:
    """The rest, and `count` names chosen by hash, so that new files rarely change the choice."""
    held = set(heapq.nsmallest(count, names, key=lambda n: zlib.crc32(os.fsencode(n))))
    return [name for name in names if name not in held], sorted(held)


def spread(names: list[str], count: int) -> list[str]:
    """At most `count` of `names`, evenly spaced."""
    count = min(count, len(names))
    return [names[i * len(names) // count] for i in range(count)]


class Files:
    """The paths of `names` under `root`, indexed like a list. `fingerprint` is the names' CRC.

    They are kept in one buffer: millions of strings would take several times the memory.
    """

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

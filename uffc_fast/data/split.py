"""Dividing photos into those that are trained on and those that are validated on."""

import collections
import filecmp
import logging
import os
from pathlib import Path
from typing import NamedTuple

from uffc_fast.data.folder import hold_out, name_left_out
from uffc_fast.data.pairing import outside

_log = logging.getLogger("uffc_fast")

# In a larger folder, only files with a validation photo's name are compared with it: asking the
# disk for the length of each of millions would take minutes.
_MOST_MEASURED = 100_000


class Photos(NamedTuple):
    """A folder, and paths relative to it."""

    root: Path
    names: list[str]


def _file_size(path: str | Path) -> int:
    try:
        return os.stat(path).st_size  # noqa: PTH116 (a `Path` for each costs more than the call)
    except OSError:
        return 0


def _duplicates(training: Photos, held: Photos) -> dict[str, str]:
    """Each training photo that is a link to or a copy of one in `held`, and that one."""
    by_file_size = collections.defaultdict(list)
    for name in held.names:
        if size := _file_size(held.root / name):
            by_file_size[size].append(name)
    names = training.names
    if len(names) > _MOST_MEASURED:
        wanted = {name.rpartition("/")[2] for name in held.names}
        names = [name for name in names if name.rpartition("/")[2] in wanted]
    duplicates = {}
    for name in names:
        path = f"{training.root}/{name}"
        for other in by_file_size.get(_file_size(path), ()):
            if _same_bytes(path, held.root / other):
                duplicates[name] = other
                break
    return duplicates


def _same_bytes(first: str, second: Path) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def _without(photos: Photos, names: set[str]) -> Photos:
    return Photos(photos.root, [name for name in photos.names if name not in names])


def _without_overlap(training: Photos, held: Photos) -> tuple[Photos, Photos]:
    """A photo that is in both leaves training, unless that would cost it over half of its own."""
    duplicates = _duplicates(training, held)
    if not duplicates:
        return training, held
    if 2 * len(duplicates) > len(training.names):
        return training, _without(held, set(duplicates.values()))
    name_left_out(training.root, "copies of validation photos", duplicates)
    return _without(training, set(duplicates)), held


def _with_folder(photos: Photos, val: Photos, count: int) -> tuple[Photos, Photos]:
    """Of two folders that are one inside the other, the inner one keeps what is in it."""
    if photos.root.resolve() == val.root.resolve():
        return photos, Photos(val.root, [])
    training = Photos(photos.root, outside(photos.names, photos.root, val.root))
    candidates = outside(val.names, val.root, photos.root)
    _, chosen = hold_out(candidates, count)
    return _without_overlap(training, Photos(val.root, chosen))


def split(photos: Photos, val: Photos | None, count: int) -> tuple[Photos, Photos]:
    """The photos to train on, and at most `count` others to validate on.

    Those come from `val`. Without it, or if it has none of its own, a tenth of `photos` are held
    out. Only a single photo has to serve for both, and that is logged.
    """
    if val is not None:
        training, held = _with_folder(photos, val, count)
        if training.names and held.names:
            return training, held
        _log.warning("%s holds the training photos, so some of them are held out.", val.root)
    rest, chosen = hold_out(photos.names, min(count, max(1, len(photos.names) // 10)))
    training, held = _without_overlap(Photos(photos.root, rest), Photos(photos.root, chosen))
    if training.names and held.names:
        return training, held
    _log.warning("There are too few different photos to hold any out; validating on training ones.")
    return photos, Photos(photos.root, chosen)

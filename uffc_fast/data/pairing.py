"""Matching the files of two folders by name."""

import collections
import re
from pathlib import Path, PurePosixPath

from uffc_fast.data.folder import find_images

_MASK_ENDING = re.compile(r"[_.-]mask\d*$", re.IGNORECASE)


def stem(name: str) -> str:
    """The path without its suffix, in lower case."""
    return str(PurePosixPath(name).with_suffix("")).casefold()


def distinct_stems(names: list[str]) -> list[str]:
    """Names without their suffixes, except that a.jpg and a.png keep them.

    No two are alike, even on a disk that ignores letter case.
    """
    uses, taken, stems = collections.Counter(map(stem, names)), set(), []
    for name in names:
        base = str(PurePosixPath(name).with_suffix("")) if uses[stem(name)] == 1 else name
        while base.casefold() in taken:
            base += "_"
        taken.add(base.casefold())
        stems.append(base)
    return stems


def is_mask(name: str) -> bool:
    return bool(_MASK_ENDING.search(stem(name)))


def masks_by_photo(
    folder: Path, photos: list[str], beside: bool, skip: Path | None = None
) -> dict[str, list[str]]:
    """Each photo's masks: `name.png`, `name.jpg.png`, `name_mask.png` or LaMa's `name_mask001.png`.

    `beside` says that photos and masks share the folder, where only the last two forms can serve.
    """
    exact, marked = collections.defaultdict(list), collections.defaultdict(list)
    for name in find_images(folder, skip):
        if not beside:
            exact[stem(name)].append(name)
        if is_mask(name):
            marked[_MASK_ENDING.sub("", stem(name))].append(name)
    found = {}
    for photo in photos:
        same = exact[stem(photo)]
        in_full = exact[photo.casefold()] + marked[photo.casefold()]
        found[photo] = in_full or ([photo] if photo in same else same) + marked[stem(photo)]
    return found


def pair(photos: Path, masks: Path, skip: Path | None = None) -> dict[str, list[Path]]:
    """Each photo's name in its folder, and its masks. `masks` is a folder, or one file for all."""
    names = find_images(photos, skip)
    if not masks.is_dir():
        return {name: [masks] for name in names if (photos / name).resolve() != masks.resolve()}
    beside = photos.resolve() == masks.resolve()
    if beside:
        names = [name for name in names if not is_mask(name)]
    else:
        names = outside(names, photos, masks)
    found = masks_by_photo(masks, names, beside, skip if beside else photos)
    return {name: [masks / mask for mask in found[name]] for name in names}


def outside(names: list[str], root: Path, folder: Path) -> list[str]:
    """`names`, which are under `root`, less those in `folder`."""
    if not folder.resolve().is_relative_to(root.resolve()):
        return names
    prefix = f"{folder.resolve().relative_to(root.resolve()).as_posix()}/"
    return [name for name in names if not name.startswith(prefix)]

"""Matching the files of two folders by name."""

import collections
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from uffc_fast.data.folder import find_images
from uffc_fast.data.pictures.pillow import SUFFIXES
from uffc_fast.files import files_under

_MASK_ENDING = re.compile(r"[_.-]mask\d*$", re.IGNORECASE)

_Fold = Callable[[str], str]
_Pairs = dict[str, list[str]]


def _without_suffix(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))


def _folded(name: str) -> str:
    """The same for all names that some disk takes for one."""
    return unicodedata.normalize("NFC", name).casefold()


def stem(name: str) -> str:
    """The path without its suffix, in lower case."""
    return _folded(_without_suffix(name))


def distinct_stems(names: list[str]) -> list[str]:
    """Names without their suffixes, except that a.jpg and a.png keep them.

    No two are alike, even on a disk that ignores letter case.
    """
    uses, taken, stems = collections.Counter(map(stem, names)), set(), []
    for name in names:
        base = _without_suffix(name) if uses[stem(name)] == 1 else name
        while _folded(base) in taken:
            base += "_"
        taken.add(_folded(base))
        stems.append(base)
    return stems


def is_mask(name: str) -> bool:
    """Whether a name ends as a mask's does. A photo's may too, as in `gas_mask.jpg`."""
    return bool(_MASK_ENDING.search(stem(name)))


def _masks_of(photos: list[str], masks: list[str], beside: bool, fold: _Fold) -> _Pairs:
    """Each photo's masks, with names compared after `fold`."""
    exact, marked = collections.defaultdict(list), collections.defaultdict(list)
    for name in masks:
        base = _without_suffix(name)
        if not beside:
            exact[fold(base)].append(name)
        if is_mask(name):
            marked[fold(_MASK_ENDING.sub("", base))].append(name)
    own_names = {fold(_without_suffix(photo)) for photo in photos}

    found = {}
    for photo in photos:
        base = fold(_without_suffix(photo))
        in_full = exact[fold(photo)] + marked[fold(photo)]
        same = [photo] if photo in exact[base] else exact[base]
        # In a folder of masks, gas_mask.png is for gas_mask.jpg before it is for gas.jpg.
        taken = () if beside else own_names
        ended = [name for name in marked[base] if fold(_without_suffix(name)) not in taken]
        found[photo] = in_full or same + ended
    return found


def _match(photos: list[str], masks: list[str], beside: bool) -> _Pairs:
    """By exact names first, so that IMG.jpg and img.jpg each get their own."""
    found = _masks_of(photos, masks, beside, str)
    claimed = {mask for own in found.values() for mask in own}
    unclaimed = [mask for mask in masks if mask not in claimed]
    loosely = _masks_of(photos, unclaimed, beside, _folded)
    return {photo: found[photo] or loosely[photo] for photo in photos}


def _pair_beside(names: list[str]) -> _Pairs:
    """In one folder, a file that is named like a mask is a photo if it has a mask of its own."""
    found = _match(names, names, beside=True)
    claimed = {mask for own in found.values() for mask in own}
    uses = collections.Counter(map(stem, names))

    def is_photo(name: str) -> bool:
        if not is_mask(name):
            return True
        # Of gas_mask.jpg and gas_mask.png, the second is the mask of gas.jpg.
        is_twin = name in claimed and uses[stem(name)] > 1 and name.lower().endswith(".png")
        return bool(found[name]) and not is_twin

    photos = set(filter(is_photo, names))
    return {name: [m for m in found[name] if m not in photos] for name in names if name in photos}


def pair(photos: Path, masks: Path, skip: Path | None = None) -> dict[str, list[Path]]:
    """Each photo's name in its folder, and its masks. `masks` is a folder, or one file for all.

    A mask is `name.png`, `name.jpg.png`, `name_mask.png` or LaMa's `name_mask001.png`; only the
    last two forms serve where photos and masks share a folder. The folder `skip` is left out.
    Raises `InputError` if a folder holds no pictures.
    """
    names = find_images(photos, skip)
    if not masks.is_dir():
        return {name: [masks] for name in names if _real(photos / name) != masks.resolve()}
    if photos.resolve() == masks.resolve():
        found = _pair_beside(names)
    else:
        found = _match(outside(names, photos, masks), find_images(masks, photos), beside=False)
    return {name: [masks / mask for mask in own] for name, own in found.items()}


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a link that leads back to itself


def _why_left_out(path: Path, is_hidden: bool, results: Path) -> str:
    if not path.name.lower().endswith(SUFFIXES):
        return "it is not a kind of picture that can be read"
    if _real(path).is_relative_to(results.resolve()):
        return "it is in the folder for the results"
    if is_hidden:
        return "it is hidden"
    if is_mask(path.name):
        return "it is named like a mask, and has neither a photo nor a mask of its own"
    return "it pairs with nothing"


def left_out(folders: list[Path], used: set[Path], results: Path) -> Iterator[tuple[Path, str]]:
    """The files under `folders` that are not `used`, each with the reason.

    Hidden files that are not pictures are passed over.
    """
    seen = {_real(path) for path in used}
    for root in folders:
        for path in files_under(root):
            is_hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
            is_picture = path.name.lower().endswith(SUFFIXES) and not path.name.startswith("._")
            if _real(path) not in seen and (is_picture or not is_hidden):
                seen.add(_real(path))
                yield path, _why_left_out(path, is_hidden, results)


def outside(names: list[str], root: Path, folder: Path) -> list[str]:
    """`names`, which are under `root`, less those in `folder`."""
    if not folder.resolve().is_relative_to(root.resolve()):
        return names
    prefix = f"{folder.resolve().relative_to(root.resolve()).as_posix()}/"
    return [name for name in names if not name.startswith(prefix)]

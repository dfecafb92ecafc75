"""The photos in a folder: its pictures, less masks, contact sheets and inpainted copies."""

import collections
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from uffc_fast.data.folder import find_and_report, name_left_out, spread
from uffc_fast.data.pictures import pillow
from uffc_fast.errors import InputError

RESULT_ENDING = "_inpainted"
_MASK_ENDING = re.compile(r"[_.-]mask\d*$")
_MASK_PLACE = re.compile(r"(^|/)masks?(/|[_-]?\d*$)")  # masks/a, mask, mask_01
_SHEET_NAME = re.compile(r"(^|/)(evaluation(-\d+)?|demo|previews/\d{8})$")

_MOST_OPENED = 48  # of the files that are named alike; this many then speak for all of them
_SMALL_FOLDER = 2000  # pictures; up to here each header is read, to find a sheet of any name

# Every contact sheet has a white strip of titles, and under it square cells a gap apart.
_TITLE, _GAP = 22, 4
_CELLS = range(128, 513)


def _stem(name: str) -> str:
    """In lower case. `pathlib` would take ten times as long, for each of millions of names."""
    return name.rpartition(".")[0].lower()


def is_sheet(path: Path, size: tuple[int, int]) -> bool:
    """Whether the picture at `path`, which has `size`, is one of our contact sheets.

    The size rules out nearly all others, and only the rest are decoded.
    """
    width, height = size[0] + _GAP, size[1] + _GAP - _TITLE
    pitches = [cell + _GAP for cell in _CELLS if width % (cell + _GAP) == 0]
    pitches = [p for p in pitches if height % p == 0 and height >= p and width >= 3 * p]
    if not pitches:
        return False
    with pillow.opened(path) as image:
        strip = np.asarray(image.crop((0, 0, size[0], _TITLE)).convert("L"))
    white_above = strip[:2].min() > 200
    return white_above and any(
        all(strip[:, left : left + 40].min() < 128 for left in (0, size[0] + _GAP - pitch))
        for pitch in pitches
    )


def _holds_sheet(path: Path) -> bool:
    try:
        # By its header: `pillow.opened` would read the whole of every photo in the folder.
        with pillow.decoding(path), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path, formats=pillow.formats()) as image:
                size = image.size
        return is_sheet(path, size)
    except InputError:
        return False


def _holds_mask(path: Path) -> bool:
    """Whether nearly all of the picture is in two flat colours."""
    try:
        with pillow.opened(path) as image:
            image.draft(None, (256, 256))
            small = pillow.to_rgb(image.resize((64, 64), Image.Resampling.NEAREST))
    except InputError:
        return False
    coarse = (np.asarray(small, np.int32).reshape(-1, 3) + 8) // 16
    counts = np.unique(coarse, axis=0, return_counts=True)[1]
    return bool(np.sort(counts)[-2:].sum() > 0.85 * len(coarse))


def _masks_by_content(root: Path, names: list[str]) -> list[str]:
    if len(names) <= _MOST_OPENED:
        return [name for name in names if _holds_mask(root / name)]
    votes = [_holds_mask(root / name) for name in spread(names, _MOST_OPENED)]
    return names if 2 * sum(votes) > len(votes) else []


def _known_names(names: Iterable[str]) -> set[str]:
    """What a mask or a result may call its photo: the name with its suffix, or without."""
    lowered = [name.lower() for name in names]
    return {*lowered, *(name.rpartition(".")[0] for name in lowered)}


def masks_among(root: Path, names: list[str]) -> set[str]:
    """Those of `names`, which are under `root`, that are masks.

    `NAME_mask001.png` is one if `NAME` is there too. Otherwise the name only raises the question,
    and the pixels settle it, so `gas_mask.jpg` stays a photo.
    """
    suspects = [name for name in names if "mask" in name.lower()]
    known = _known_names(names) if suspects else set()
    masks = set()
    doubtful = collections.defaultdict(list)
    for name in suspects:
        stem = _stem(name)
        ending = _MASK_ENDING.search(stem)
        if ending and stem[: ending.start()] in known:
            masks.add(name)
        elif ending or _MASK_PLACE.search(stem):
            doubtful[bool(ending), name.rpartition(".")[2]].append(name)
    for alike in doubtful.values():
        masks.update(_masks_by_content(root, alike))
    return masks


def _results_among(names: list[str]) -> set[str]:
    """`a_inpainted.png` is one if `a` is there too, and `b_inpainted/a.png` if `b/a` is."""
    suspects = [name for name in names if RESULT_ENDING in name]
    known = _known_names(names) if suspects else set()
    return {name for name in suspects if _stem(name).replace(RESULT_ENDING, "", 1) in known}


def _sheets_among(root: Path, names: list[str]) -> set[str]:
    """In a large folder, only by their usual names; the crops refuse any other."""
    if len(names) > _SMALL_FOLDER:
        names = [n for n in names if "evaluation" in n or "previews/" in n or "demo" in n]
        names = [name for name in names if _SHEET_NAME.search(_stem(name))]
        if len(names) > _SMALL_FOLDER:  # a long run's previews
            names = [n for n in names if (root / n).parents[1].joinpath("log.jsonl").exists()]
            return set(names)
    return {name for name in names if _holds_sheet(root / name)}


def find_photos(
    root: Path, skip: Path | None = None, sure: Mapping[str, bool] | None = None
) -> list[str]:
    """The photos under `root`, as `find_images` lists them; it logs what else it leaves out.

    `sure` says of some names whether they are photos. Raises `InputError` if there are none.
    """
    names = find_and_report(root, skip)
    sure = sure or {}
    others = {
        "masks": masks_among(root, names),
        "inpainted copies": _results_among(names),
        "contact sheets": _sheets_among(root, names),
    }
    for what, found in others.items():
        name_left_out(root, what, found.difference(sure))
    left_out = set().union(*others.values())
    photos = [name for name in names if sure.get(name, name not in left_out)]
    if not photos:
        raise InputError(f"no photos in {root}: it holds only masks and contact sheets")
    return photos


def enlargement(root: Path, names: list[str], size: int) -> str | None:
    """A sentence on how many of the photos have a side under `size`, if any of a sample do."""
    sides = []
    for name in spread(names, 200):
        try:
            with pillow.opened(root / name) as image:
                sides.append(min(image.size))
        except InputError:
            continue
    small = [side for side in sides if side < size]
    if not small:
        return None
    return (
        f"{len(small)} of {len(sides)} photos{' sampled' if len(names) > 200 else ''} are smaller "
        f"than {size} px and are enlarged, which blurs them; half of all have a shorter side of "
        f"{int(np.median(sides))} px or less."
    )

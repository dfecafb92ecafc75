"""The photos and masks that are scored: seeded ones, or the user's own."""

import abc
import logging
import os
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uffc_fast.data import pairing
from uffc_fast.data.crops import centre_crop
from uffc_fast.data.folder import find_images, name_left_out
from uffc_fast.data.masks import KINDS, random_mask
from uffc_fast.data.photos import find_photos
from uffc_fast.data.pictures.holes import read_hole
from uffc_fast.data.pictures.photo import Photo
from uffc_fast.errors import InputError
from uffc_fast.inference.inpainter import Inpainter
from uffc_fast.models.config import MIN_SIDE
from uffc_fast.settings import suggestion

_log = logging.getLogger("uffc_fast")

FULL = "full-size"  # the whole photo, with `mixed` masks
OWN = "own masks"
TABLES = ("under-50", "over-50", "10-20", "20-30", "30-40", "40-50", "mixed", "centre", FULL)


class Case(NamedTuple):
    """One photo with one hole."""

    kind: str
    photo: np.ndarray  # uint8 [H, W, 3]
    hole: np.ndarray  # boolean [H, W]
    name: str  # the photo's, in its folder
    mask: Path | None = None  # the user's file, if the hole is from one


def check_kinds(kinds: Sequence[str]) -> None:
    """Raise `InputError` unless each of `kinds` names a kind of mask."""
    for kind in kinds:
        if kind not in (*KINDS, FULL):
            raise InputError(f"unknown mask kind {kind!r}; {suggestion(kind, (*KINDS, FULL))}")


def seeded_mask(kind: str, name: str, shape: Sequence[int], seed: int) -> np.ndarray:
    """A mask of `kind` for a photo of `shape`. It depends on `seed` and the photo's `name`."""
    hashes = [zlib.crc32(os.fsencode(text)) for text in (kind, name)]
    rng = np.random.default_rng([seed, *hashes])
    return random_mask("mixed" if kind == FULL else kind, rng, height=shape[0], width=shape[1])


class Cases(abc.ABC):
    """The photos that `names` lists under `folder`. Subclasses say which holes each one gets.

    `skipped` collects the files that cannot be scored, each with the reason, and each is logged.
    """

    def __init__(self, folder: Path, names: list[str]) -> None:
        self.folder = folder
        self.names = names
        self.skipped: dict[Path, str] = {}

    @abc.abstractmethod
    def of(self, name: str) -> Iterator[Case]:
        """The cases of one photo, each made when it is asked for."""

    @abc.abstractmethod
    def count(self, name: str) -> int:
        """How many cases that photo has if none is skipped."""

    def _skip(self, path: Path, reason: object) -> None:
        if path not in self.skipped:
            self.skipped[path] = str(reason)
            _log.warning("Skipping: %s", reason)

    def _read(self, name: str, size: int | None) -> np.ndarray | None:
        path = self.folder / name
        try:
            photo = centre_crop(path, size)
        except InputError as error:
            self._skip(path, error)
            return None
        if min(photo.shape[:2]) < MIN_SIDE:  # too small for LPIPS
            self._skip(path, f"{path} at its own size, which is under {MIN_SIDE} px a side")
            return None
        return np.require(photo, requirements=["C", "W"])  # so that a tensor can share its memory


class SeededCases(Cases):
    """Each photo's crop at `size`, or the whole photo, with a mask of each of `kinds`.

    Raises `InputError` if `folder` has no photos.
    """

    def __init__(self, folder: Path, kinds: Sequence[str], size: int, seed: int) -> None:
        super().__init__(folder, find_photos(folder))
        self._kinds = kinds
        self._size = size
        self._seed = seed

    def of(self, name: str) -> Iterator[Case]:
        photos: dict[bool, np.ndarray | None] = {}
        for kind in self._kinds:
            is_whole = kind == FULL
            if is_whole not in photos:
                photos[is_whole] = self._read(name, None if is_whole else self._size)
            if (photo := photos[is_whole]) is not None:
                yield Case(kind, photo, seeded_mask(kind, name, photo.shape, self._seed), name)

    def count(self, name: str) -> int:
        return len(self._kinds)


def _names_under(folder: Path, paths: Collection[Path]) -> list[str]:
    root = folder.resolve()
    places = (path.parent.resolve() / path.name for path in paths)
    return [place.relative_to(root).as_posix() for place in places if place.is_relative_to(root)]


def _paired(folder: Path, masks: Path, results: Collection[Path]) -> dict[str, list[Path]]:
    if not masks.exists():
        raise InputError(f"{masks}: no such file or folder")
    paired = pairing.pair(folder, masks)
    used = {mask for own in paired.values() for mask in own}
    sure = dict.fromkeys(_names_under(folder, used), False)
    if masks.is_dir():  # whatever has a mask of its own is a photo
        sure |= {name: True for name, own in paired.items() if own}
    names = find_photos(folder, skip=masks, sure=sure)
    for inner in results:
        names = pairing.outside(names, folder, inner)
    if missing := [name for name in names if not paired.get(name)]:
        raise InputError(f"{masks} has no mask for {missing[0]} ({len(missing)} photos lack one)")
    if masks.is_dir() and masks.resolve() != folder.resolve():
        unused = [name for name in find_images(masks, folder) if masks / name not in used]
        name_left_out(masks, "masks with no photo", unused)
    return {name: paired[name] for name in names}


class OwnCases(Cases):
    """Each photo at its own size, with its masks in `masks`: a folder, or one file for all.

    Folders of `results` under `folder` hold no photos. `invert` and `large_hole` are as for
    `Inpainter`. Raises `InputError` if a photo has no mask.
    """

    def __init__(
        self, folder: Path, masks: Path, results: Collection[Path], invert: bool, large_hole: bool
    ) -> None:
        self.masks = _paired(folder, masks, results)
        super().__init__(folder, list(self.masks))
        self._inpainter = Inpainter(None, invert=invert, large_hole=large_hole)

    def _hole(self, mask: Path, photo: Photo) -> np.ndarray | None:
        try:
            hole = read_hole(mask, photo, invert=self._inpainter.invert)
        except InputError as error:
            self._skip(mask, error)
            return None
        if hole.all() or not hole.any():
            self._skip(mask, f"{mask} is {'all hole' if hole.any() else 'empty'}")
            return None
        try:
            return self._inpainter.settle(photo, hole)
        except InputError as error:  # skipping it would leave a mean over the easier holes
            raise InputError(f"{mask}: {error}") from error

    def of(self, name: str) -> Iterator[Case]:
        """Raises `InputError` for a hole that is so large that it is probably a mistake."""
        if (photo := self._read(name, None)) is None:
            return
        for mask in self.masks[name]:
            if (hole := self._hole(mask, Photo(photo, "rgb"))) is not None:
                yield Case(OWN, photo, hole, name, mask)

    def count(self, name: str) -> int:
        return len(self.masks[name])

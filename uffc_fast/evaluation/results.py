"""Finding another tool's result for each photo and mask, in a folder that may hold those too."""

import collections
import filecmp
import itertools
from pathlib import Path, PurePosixPath

import numpy as np

from uffc_fast.data import pairing
from uffc_fast.data.crops import centre_crop
from uffc_fast.data.folder import find_images
from uffc_fast.data.photos import RESULT_ENDING
from uffc_fast.errors import InputError
from uffc_fast.evaluation.cases import Case, OwnCases

_Pair = tuple[str, Path]  # a photo's name, and one of its masks


def _without_suffix(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))


def _size(pixels: np.ndarray) -> str:
    return f"{pixels.shape[1]}x{pixels.shape[0]}"


def _is_original(pixels: np.ndarray, case: Case) -> bool:
    """Only a hole of one flat colour is ever filled without any error."""
    return np.array_equal(pixels, case.photo) and bool(np.ptp(pixels[case.hole], axis=0).any())


def _stems(cases: OwnCases) -> dict[_Pair, list[list[str]]]:
    """The names, without a suffix, that each pair's result may have; the surest group first."""
    pairs = [(name, mask) for name, own in cases.masks.items() for mask in own]
    by_mask = {pair: PurePosixPath(pair[0]).with_name(pair[1].name).as_posix() for pair in pairs}
    labels = {pair: pair[0] if cases.count(pair[0]) == 1 else by_mask[pair] for pair in pairs}
    usual = {
        pair: {label, _without_suffix(label), _without_suffix(by_mask[pair])}
        for pair, label in labels.items()
    }
    uses = collections.Counter(stem for stems in usual.values() for stem in stems)

    groups = {}
    for pair, ours in zip(pairs, pairing.distinct_stems(list(labels.values())), strict=True):
        unshared = [stem for stem in usual[pair] if uses[stem] == 1]
        # `uffc inpaint` gives results names of its own where two would be alike.
        groups[pair] = [unshared] if ours in unshared else [[ours], unshared]
    return groups


class Results:
    """A folder of results for `cases`. Call it with a case to get that one's uint8 [H, W, 3].

    A result is named after its photo or its mask, with or without `_inpainted`. Raises
    `InputError` if one is missing; the call does, if it is unclear or of another size.
    """

    def __init__(self, folder: Path, cases: OwnCases) -> None:
        self._folder = folder
        self._by_stem = collections.defaultdict(list)
        for name in find_images(folder):
            self._by_stem[pairing.stem(name)].append(name)
        stems = _stems(cases)
        self._wanted = {stem for groups in stems.values() for group in groups for stem in group}
        self._files = {pair: self._find(groups) for pair, groups in stems.items()}

        lacking = {name for (name, _), files in self._files.items() if not files}
        for name in filter(lacking.__contains__, cases.names):
            for case in cases.of(name):  # what cannot be scored needs no result
                self(case)

    def _named(self, stem: str) -> list[str]:
        """In this letter case; failing that, in any which is not another pair's."""
        alike = self._by_stem.get(pairing.stem(f"{stem}.png"), [])
        exact = [name for name in alike if _without_suffix(name) == stem]
        return exact or [
            name
            for name in alike
            if _without_suffix(name).removesuffix(RESULT_ENDING) not in self._wanted
        ]

    def _find(self, groups: list[list[str]]) -> list[Path]:
        for ending, stems in itertools.product((RESULT_ENDING, ""), groups):
            if names := {name for stem in stems for name in self._named(stem + ending)}:
                return [self._folder / name for name in sorted(names)]
        return []

    def __call__(self, case: Case) -> np.ndarray:
        assert case.mask is not None
        files = self._files[case.name, case.mask]
        found = {}
        for path in files:
            if not filecmp.cmp(path, case.mask, shallow=False):
                pixels = centre_crop(path, None)
                if not _is_original(pixels, case):
                    found[path] = pixels
        if len(found) > 1:
            names = " and ".join(path.name for path in found)
            raise InputError(f"{self._folder} has several results for {case.name}: {names}")
        if not found:
            cause = f"; {files[0].name} is the photo or the mask itself" if files else ""
            raise InputError(
                f"{self._folder} has no result for {case.name} with {case.mask.name}{cause}"
            )
        path, result = found.popitem()
        if result.shape != case.photo.shape:
            raise InputError(f"{path} is {_size(result)}, but its photo is {_size(case.photo)}")
        return result

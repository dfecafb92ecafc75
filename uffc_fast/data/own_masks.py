"""The user's own masks, for training and scoring."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from uffc_fast.data.folder import Files, find_and_report, name_left_out, spread
from uffc_fast.data.masks import LARGE_HOLE, resize_mask
from uffc_fast.data.photos import masks_among
from uffc_fast.data.pictures.holes import read_hole
from uffc_fast.errors import InputError

_log = logging.getLogger("uffc_fast")

_SAMPLE = 32


def _advice(invert: bool) -> str:
    remedy = "if white is the hole, unset" if invert else "if black is the hole, set"
    return f"{remedy} invert_masks=true"


@dataclass(frozen=True)
class OwnMasks:
    """A folder of masks to train with."""

    files: Files
    invert: bool  # black is the hole
    large_holes: bool  # holes of over `LARGE_HOLE` are meant

    @classmethod
    def find(cls, folder: Path, invert: bool, large_holes: bool) -> "OwnMasks":
        """The masks under `folder`, less any photos beside them.

        `invert` and `large_holes` are the fields of those names.

        Raises:
            InputError: over half of a sample cannot be used.
        """
        names = find_and_report(folder)
        marked = masks_among(folder, names)
        if 3 * len(marked) >= len(names):  # LaMa's layout, not a stray name among other masks
            name_left_out(folder, "photos among the masks", set(names) - marked)
            names = [name for name in names if name in marked]
        masks = cls(Files(folder, names), invert, large_holes)
        masks._check(spread(names, _SAMPLE))
        return masks

    def _check(self, sample: list[str]) -> None:
        folder = self.files.root
        shares, errors = [], []
        for name in sample:
            try:
                shares.append(self.read(folder / name, 256).mean())
            except InputError as error:
                errors.append(error)
        if len(errors) > len(shares):
            raise InputError(f"most masks in {folder} cannot be used; for one, {errors[0]}")
        hidden = f"The masks in {folder} hide {np.mean(shares):.0%} of a picture on average"
        if np.mean(shares) > 0.5 and not self.large_holes:
            _log.warning("%s; %s.", hidden, _advice(self.invert))
        else:
            _log.info("%s.", hidden)

    def read(self, path: Path, size: int) -> np.ndarray:
        """The hole in the file `path`, as boolean [size, size].

        Raises:
            InputError: it cannot be read, or the hole is empty or too large.
        """
        hole = resize_mask(read_hole(path, invert=self.invert), size, size)
        share = hole.mean()
        if share in (0, 1):
            raise InputError(f"{path} is {'all hole' if share else 'empty'} at {size} px")
        if share > LARGE_HOLE and not self.large_holes:
            raise InputError(
                f"{path} hides {share:.0%} of the picture; {_advice(self.invert)}, "
                "and if that is meant, large_holes=true"
            )
        return hole

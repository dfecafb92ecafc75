"""Writing the masks that `evaluate` would draw, so that other tools can be given the same."""

import logging
from pathlib import Path

import numpy as np
from PIL import Image

from uffc_fast.console import progress
from uffc_fast.data import pairing
from uffc_fast.data.crops import centre_crop
from uffc_fast.data.photos import enlargement, find_photos
from uffc_fast.errors import InputError
from uffc_fast.evaluation.cases import check_kinds, seeded_mask
from uffc_fast.files import atomic_write
from uffc_fast.outputs import Outputs

_log = logging.getLogger("uffc_fast")

_COUNT = 100
_SIZE = 256
_MASK_ENDING = "_mask001.png"


def _save(pixels: np.ndarray, path: Path) -> None:
    with atomic_write(path) as temporary:
        Image.fromarray(pixels).save(temporary)


def _check_folder(out: Path, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; --out names a folder")
    if out.exists() and any(out.iterdir()) and not overwrite:
        raise InputError(f"{out} is not empty; choose a new folder, or add --overwrite")


def write_masks(
    out: Path,
    kind: str,
    photos: Path | None = None,
    size: int | None = None,
    count: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> int:
    """Write masks of `kind` into `out`, in LaMa's layout, and return how many.

    Args:
        out: a new or empty folder.
        kind: of mask.
        photos: a folder, whose photos get one mask each.
        size: the masks' side. With `photos`, their crops at that size are written too.
        count: how many, without `photos`; by default 100.
        seed: as for `evaluate`.
        overwrite: allow a folder that is not empty.

    Raises:
        InputError: a file may not be written, or no photo can be read.
    """
    check_kinds([kind])
    if photos and count is not None:
        raise InputError("--count has no effect with photos, which get one mask each")
    _check_folder(out, overwrite)
    names = find_photos(photos, out) if photos else [f"{i:06d}.png" for i in range(count or _COUNT)]
    stems = pairing.distinct_stems(names)
    outputs = Outputs([photos], overwrite)
    for stem in stems:
        outputs.derived(out / f"{stem}{_MASK_ENDING}")
        if photos and size:
            outputs.derived(out / f"{stem}.png")
    if photos and size and (note := enlargement(photos, names, size)):
        _log.warning("%s", note)

    written = 0
    with progress("masks", len(names)) as bar:
        for name, stem in zip(names, stems, strict=True):
            bar.advance()
            try:
                crop = centre_crop(photos / name, size) if photos else None
                shape = (size or _SIZE,) * 2 if crop is None else crop.shape
                mask = seeded_mask(kind, name, shape, seed).astype(np.uint8) * 255
            except InputError as error:
                _log.warning("Skipping %s: %s", name, error)
                continue
            if crop is not None and size:
                _save(crop, out / f"{stem}.png")
            _save(mask, out / f"{stem}{_MASK_ENDING}")
            written += 1
    if not written:
        raise InputError(f"none of the {len(names)} photos in {photos} can be used")
    return written

"""The photos and masks that are scored. They depend on the seed and the file's name alone."""

import logging
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from uffc_fast.console import progress
from uffc_fast.data import pairing
from uffc_fast.data.crops import centre_crop
from uffc_fast.data.folder import find_images
from uffc_fast.data.masks import KINDS, random_mask
from uffc_fast.errors import InputError
from uffc_fast.files import atomic_write
from uffc_fast.settings import suggestion

FULL = "full-size"  # the whole photo, with `mixed` masks
TABLES = ("under-50", "over-50", "10-20", "20-30", "30-40", "40-50", "mixed", "centre", FULL)


def check_kinds(kinds: Sequence[str]) -> None:
    for kind in kinds:
        if kind not in (*KINDS, FULL):
            raise InputError(f"unknown mask kind {kind!r}; {suggestion(kind, (*KINDS, FULL))}")


def seeded_mask(kind: str, name: str, shape: Sequence[int], seed: int) -> np.ndarray:
    rng = np.random.default_rng([seed, *(zlib.crc32(os.fsencode(text)) for text in (kind, name))])
    return random_mask("mixed" if kind == FULL else kind, rng, shape[0], shape[1])


def _save(pixels: np.ndarray, path: Path) -> None:
    with atomic_write(path) as temporary:
        Image.fromarray(pixels).save(temporary)


def write_masks(
    out: Path,
    kind: str,
    photos: Path | None = None,
    size: int | None = None,
    count: int = 100,
    seed: int = 0,
) -> int:
    """Write `count` masks, or one for each photo in LaMa's layout; return how many.

    With both `photos` and `size`, the crops that `evaluate` would score are written too.
    """
    check_kinds([kind])
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty; choose a new folder")
    names = find_images(photos) if photos else [f"{i:06d}.png" for i in range(count)]
    written = 0
    with progress("masks", len(names)) as bar:
        for name, label in zip(names, pairing.distinct_stems(names), strict=True):
            bar.advance()
            try:
                image = centre_crop(photos / name, size) if photos else None
                mask = seeded_mask(
                    kind, name, (size or 256,) * 2 if image is None else image.shape, seed
                )
            except InputError as error:
                logging.getLogger("uffc_fast").warning("Skipping: %s", error)
                continue
            if image is not None and size:
                _save(image, out / f"{label}.png")
            _save(mask.astype(np.uint8) * 255, out / f"{label}_mask001.png")
            written += 1
    return written

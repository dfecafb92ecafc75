"""Running scores for each method and kind of mask. It keeps features, never pictures."""

import collections
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uffc_fast.errors import InputError
from uffc_fast.evaluation.cases import Case
from uffc_fast.evaluation.paired import Difference, difference
from uffc_fast.metrics import distributions, fidelity
from uffc_fast.metrics.networks import VGG, Inception, Lpips
from uffc_fast.settings import suggestion

METRICS = ("psnr", "ssim", "lpips", "fid")
Row = dict[str, float | None]


class Scored(NamedTuple):
    """What one method scored on one case."""

    method: str
    kind: str
    photo: str  # its name
    mask: Path | None  # the user's file, if the hole is from one
    hole: float  # its share of the photo
    scores: dict[str, float]


class _Cell:
    """The scores so far of one method, on one kind of mask."""

    def __init__(self) -> None:
        self.scored: list[Scored] = []
        self.real: list[Tensor] = []
        self.fake: list[Tensor] = []

    @property
    def pairs(self) -> int:
        return len(self.scored)

    def values(self) -> dict[str, list[float]]:
        """Each metric that a single case has, for all of them."""
        return {name: [each.scores[name] for each in self.scored] for name in self.scored[0].scores}

    def less(self, baseline: "_Cell") -> dict[str, Difference]:
        photos, theirs = [each.photo for each in self.scored], baseline.values()
        return {
            name: difference(ours, theirs[name], photos) for name, ours in self.values().items()
        }

    def row(self, suffix: str) -> Row:
        row: Row = {"pairs": self.pairs}
        row |= {name: float(np.mean(values)) for name, values in self.values().items()}
        if self.real:
            real, fake = torch.cat(self.real), torch.cat(self.fake)
            row[f"FID{suffix}"] = distributions.fid(real, fake) if self.pairs > 1 else None
            enough = self.pairs >= distributions.ENOUGH_PAIRS
            row[f"U-IDS{suffix}"] = distributions.u_ids(real, fake) if enough else None
        return row


class Scorer:
    """Works out the metrics in `names` on `device`. `lpips` and `inception` name their weights.

    Raises `InputError` for an unknown metric, and for weights that are missing or not needed.
    """

    def __init__(
        self, names: Sequence[str], lpips: str | None, inception: str | None, device: torch.device
    ) -> None:
        if unknown := [name for name in names if name not in METRICS]:
            raise InputError(f"unknown metric {unknown[0]!r}; {suggestion(unknown[0], METRICS)}")
        for option, weights, metric in (("lpips", lpips, "lpips"), ("inception", inception, "fid")):
            if weights is not None and metric not in names:
                raise InputError(f"{option} has no effect without the metric {metric}")
        self.scored: list[Scored] = []  # in the order in which they were added
        self._device = device
        self._measures: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            name.upper(): getattr(fidelity, name) for name in ("psnr", "ssim") if name in names
        }
        if "lpips" in names:
            network = Lpips(lpips or VGG).to(device)
            self._measures[network.label] = network
        self._inception = Inception(inception).to(device) if "fid" in names else None
        self._cells: dict[str, dict[str, _Cell]] = collections.defaultdict(dict)
        self._last_photo: weakref.ref[np.ndarray] | None = None
        self._last_features = torch.empty(0)

    def _tensor(self, pixels: np.ndarray) -> Tensor:
        """Still as bytes: a large photo is turned into floats a tile at a time."""
        shareable = np.require(pixels, requirements=["C", "W"])
        return torch.from_numpy(shareable).to(self._device).permute(2, 0, 1)[None]

    def add(self, method: str, case: Case, result: np.ndarray) -> Scored:
        """Score `result`, uint8 [H, W, 3], in `method`'s row for the kind of `case`."""
        y, t = self._tensor(result), self._tensor(case.photo)
        scores = {name: float(measure(y, t)) for name, measure in self._measures.items()}
        hole = np.count_nonzero(case.hole) / case.hole.size
        scored = Scored(method, case.kind, case.name, case.mask, hole, scores)
        cell = self._cells[method].setdefault(case.kind, _Cell())
        cell.scored.append(scored)
        self.scored.append(scored)
        if self._inception is not None:
            cell.real.append(self._real_features(case.photo, t))
            cell.fake.append(self._inception(y).cpu())
        return scored

    def _real_features(self, photo: np.ndarray, pixels: Tensor) -> Tensor:
        """Worked out once for the cases that share a photo, which come in a row."""
        assert self._inception is not None
        if self._last_photo is None or self._last_photo() is not photo:
            self._last_features = self._inception(pixels).cpu()
            self._last_photo = weakref.ref(photo)
        return self._last_features

    def tables(self) -> dict[str, dict[str, Row]]:
        """The means so far, by method, kind of mask and metric."""
        suffix = " (non-standard)" if self._inception and not self._inception.standard else ""
        return {
            method: {kind: cell.row(suffix) for kind, cell in cells.items()}
            for method, cells in self._cells.items()
        }

    def differences(self) -> dict[str, dict[str, dict[str, Difference]]]:
        """Each later method less the first, by method, kind of mask and metric."""
        (_, baseline), *others = self._cells.items()
        return {
            method: {kind: cell.less(baseline[kind]) for kind, cell in cells.items()}
            for method, cells in others
        }

    def notes(self) -> list[str]:
        """What a reader of the tables must know about FID and U-IDS."""
        notes = []
        if self._inception and not self._inception.standard:
            notes.append(
                "FID and U-IDS are not from the standard FID Inception weights, and cannot be "
                "compared with published figures."
            )
        fewest = min(cell.pairs for cells in self._cells.values() for cell in cells.values())
        if self._inception and fewest < distributions.ENOUGH_PAIRS:
            notes.append(
                "With under 2,048 pairs FID is biased upward, and U-IDS, which would be 0 for any "
                "model, is withheld."
            )
        return notes

"""Running scores for each method and kind of mask. It keeps features, never pictures."""

import collections
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from uffc_fast.errors import InputError
from uffc_fast.evaluation import distributions, metrics
from uffc_fast.evaluation.networks import Inception, Lpips
from uffc_fast.settings import suggestion

METRICS = ("psnr", "ssim", "lpips", "fid")
Row = dict[str, float | None]


class _Cell:
    def __init__(self) -> None:
        self.pairs = 0
        self.values: dict[str, list[float]] = collections.defaultdict(list)
        self.real: list[Tensor] = []
        self.fake: list[Tensor] = []

    def row(self, suffix: str) -> Row:
        row: Row = {"pairs": self.pairs}
        row |= {name: float(np.mean(values)) for name, values in self.values.items()}
        if self.real:
            real, fake = torch.cat(self.real), torch.cat(self.fake)
            row[f"FID{suffix}"] = distributions.fid(real, fake) if self.pairs > 1 else None
            enough = self.pairs >= distributions.ENOUGH_PAIRS
            row[f"U-IDS{suffix}"] = distributions.u_ids(real, fake) if enough else None
        return row


class Scorer:
    def __init__(
        self, names: Sequence[str], lpips: str, inception: str | None, device: torch.device
    ) -> None:
        if unknown := [name for name in names if name not in METRICS]:
            raise InputError(f"unknown metric {unknown[0]!r}; {suggestion(unknown[0], METRICS)}")
        self._device = device
        self._measures: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            name.upper(): getattr(metrics, name) for name in ("psnr", "ssim") if name in names
        }
        if "lpips" in names:
            network = Lpips(lpips).to(device)
            self._measures[network.label] = network
        self._inception = Inception(inception).to(device) if "fid" in names else None
        self._cells: dict[str, dict[str, _Cell]] = collections.defaultdict(dict)
        self._last: tuple[np.ndarray, Tensor] | None = None  # several kinds share a photo

    def _tensor(self, pixels: np.ndarray) -> Tensor:
        return torch.from_numpy(pixels.copy()).to(self._device).permute(2, 0, 1)[None] / 255

    def add(self, kind: str, photo: np.ndarray, results: Mapping[str, np.ndarray]) -> None:
        t = self._tensor(photo)
        for method, result in results.items():
            y, cell = self._tensor(result), self._cells[method].setdefault(kind, _Cell())
            cell.pairs += 1
            for name, measure in self._measures.items():
                cell.values[name].append(float(measure(y, t)))
            if self._inception is not None:
                if self._last is None or self._last[0] is not photo:
                    self._last = photo, self._inception(t).cpu()
                cell.real.append(self._last[1])
                cell.fake.append(self._inception(y).cpu())

    def tables(self) -> dict[str, dict[str, Row]]:
        suffix = " (non-standard)" if self._inception and not self._inception.standard else ""
        return {
            method: {kind: cell.row(suffix) for kind, cell in cells.items()}
            for method, cells in self._cells.items()
        }

    def notes(self) -> list[str]:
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

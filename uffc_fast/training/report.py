"""What a run shows and logs."""

import contextlib
import json
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from uffc_fast.console import Bar, progress
from uffc_fast.files import atomic_write
from uffc_fast.hardware import peak_memory

LOG = "log.jsonl"
EVENTS = "tensorboard"


def _forget_after(path: Path, step: int) -> None:
    """Drop the lines that a killed run wrote after its checkpoint, the last perhaps half."""
    if path.exists():
        with atomic_write(path) as kept, kept.open("wb") as out, path.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):
                    if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                        out.write(line)


class Report:
    def __init__(self, out: Path, start: int, device: torch.device, bar: Bar) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._path, self._device, self._bar = out / LOG, device, bar
        _forget_after(self._path, start)
        self.board = SummaryWriter(str(out / EVENTS), purge_step=start + 1)
        self._cpu = time.process_time()
        self._seen: dict[str, list[Tensor]] = {}
        self._images, self._since, self._scores = 0, time.perf_counter(), ""

    def add(self, terms: Mapping[str, Tensor], images: int) -> None:
        for name, term in terms.items():
            self._seen.setdefault(name, []).append(term)
        self._images += images
        self._bar.advance()

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: v if math.isfinite(v) else None for name, v in values.items()}
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")
        for name, number in values.items():
            self.board.add_scalar(name, number, step)

    def flush(self, step: int, unreadable: int) -> None:
        """Log the means since the last call. This waits for the device."""
        means = {name: torch.stack(terms).mean().item() for name, terms in self._seen.items()}
        now, memory = time.perf_counter(), peak_memory(self._device) / 2**30
        rate = self._images / (now - self._since)
        means["cpu_seconds"], self._cpu = time.process_time() - self._cpu, time.process_time()
        self._write(
            step, means | {"images_per_second": rate, "peak_gib": memory, "unreadable": unreadable}
        )
        self._bar.describe(f"{rate:.1f} images/s, peak {memory:.1f} GiB{self._scores}")
        self._seen, self._images, self._since = {}, 0, now

    def validated(self, step: int, scores: Mapping[str, float]) -> None:
        self._write(step, {f"val_{name}": score for name, score in scores.items()})
        self._scores = f", val {scores['psnr']:.2f} dB"


@contextlib.contextmanager
def reporting(out: Path, start: int, steps: int, device: torch.device) -> Iterator[Report]:
    with progress("training", steps, start) as bar:
        report = Report(out, start, device, bar)
        with report.board:
            yield report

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
from uffc_fast.training.events import EventWriter
from uffc_fast.training.tasks.protocol import Task

LOG = "log.jsonl"
EVENTS = "tensorboard"


def _forget_after(path: Path, step: int) -> None:
    """Drop the lines that a killed run wrote after its checkpoint, the last perhaps half."""
    if path.exists():
        with atomic_write(path) as kept, kept.open("wb") as out, path.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                        out.write(line)


class Report:
    """The log, TensorBoard and the progress bar of the run in `out`, from step `start` on."""

    def __init__(self, out: Path, start: int, task: Task, bar: Bar) -> None:
        self._path, self._device, self._bar = out / LOG, task.device, bar
        self._loss_weights = task.loss_weights
        _forget_after(self._path, start)
        self._board = EventWriter(out / EVENTS, purge_step=start + 1)
        self._cpu = time.process_time()
        self._seen: dict[str, list[Tensor]] = {}
        self._images = 0
        self._since = time.perf_counter()
        self._notes = dict.fromkeys(("loss", "speed", "memory", "score"), "")

    def add(self, terms: Mapping[str, Tensor], images: int) -> None:
        """Count one step of `images` images, and keep its `terms` for the next `flush`."""
        for name, term in terms.items():
            self._seen.setdefault(name, []).append(term)
        self._images += images
        self._bar.advance()

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: v if math.isfinite(v) else None for name, v in values.items()}
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step, "time": round(time.time(), 3), **finite}) + "\n")
        for name, number in values.items():
            self._board.add_scalar(name, number, step)

    def flush(self, step: int, rates: Mapping[str, float], unreadable: int) -> None:
        """Log the means since the last call, and the last step's rates. It waits for the device."""
        values = {name: torch.stack(terms).mean().item() for name, terms in self._seen.items()}
        if terms := [name for name in values if name in self._loss_weights]:
            values["loss"] = sum(self._loss_weights[name] * values[name] for name in terms)
            self._show(loss=f"loss {values['loss']:.4g}")
        else:  # only the discriminator has trained
            self._show(loss=f"discriminator {values['discriminator']:.4g}")
        for network, rate in rates.items():
            values["lr" if network == "model" else f"{network}_lr"] = rate
        now, cpu = time.perf_counter(), time.process_time()
        speed = self._images / (now - self._since)
        memory = peak_memory(self._device) / 2**30
        values["cpu_seconds"] = cpu - self._cpu
        values["images_per_second"] = speed
        values["peak_gib"] = memory
        values["unreadable"] = unreadable
        self._write(step, values)
        self._show(speed=f"{speed:.1f} images/s", memory=f"peak {memory:.1f} GiB")
        self._seen, self._images = {}, 0
        self._since, self._cpu = now, cpu

    def validated(self, step: int, scores: Mapping[str, float]) -> None:
        """Log and show the validation `scores` of `step`."""
        self._write(step, {f"val_{name}": score for name, score in scores.items()})
        self._show(score=f"val {scores['psnr']:.2f} dB")

    def close(self) -> None:
        """Close the event file."""
        self._board.close()

    def _show(self, **notes: str) -> None:
        self._notes |= notes
        self._bar.describe(", ".join(filter(None, self._notes.values())))


@contextlib.contextmanager
def reporting(out: Path, start: int, task: Task) -> Iterator[Report]:
    """Yield the `Report` of a run of `task` from step `start` on, and close it afterwards."""
    with (
        progress("training", task.config.steps, start) as bar,
        contextlib.closing(Report(out, start, task, bar)) as report,
    ):
        yield report

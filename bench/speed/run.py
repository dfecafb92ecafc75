"""Running one case: fitting it to the card, checking its paths, timing them, and the record.

A path that disagrees or raises fails the run, but stops nothing else. One that disagrees is still
timed, and its record says so.
"""

import contextlib
import fnmatch
import logging
import pathlib
import re
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from bench.speed import agreement, measure
from bench.speed.case import DEVICE, GPU, HALF, STOCK, Case, Path
from bench.speed.report import Record
from bench.speed.suites import Entry
from uffc_fast.errors import InputError, NoRoomError
from uffc_fast.hardware import is_out_of_memory
from uffc_fast.ops.backends.diagnosis import machine
from uffc_fast.training.memory import allocator

Result = TypeVar("Result")

NO_SUCH_PATH = "its paths are"  # how the reason starts for a case that --paths left empty

_ROUND_SECONDS = 0.05
_WARM_CALLS = 2 if GPU else 1
_GRAPH_CALLS = 16  # the most that a path may take to capture its graph
# What a path may take beside the float32 run's tensors: gaps, workspaces, its graphs' own pool.
_HEADROOM = 1.4


@dataclass(frozen=True)
class Settings:
    """How cases are timed, and where their traces go."""

    out: pathlib.Path
    rounds: int = 7
    paths: tuple[str, ...] = ("*",)  # patterns
    trace: bool = False
    nvtx: bool = False


def say(text: str) -> None:
    """Show progress, apart from the results."""
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _on_the_card() -> Iterator[None]:
    """With the allocator as training sets it, and off the default stream.

    The compiler can keep its first call's autograd nodes alive. They remember their stream, and
    a capture that has to wait for the default one fails.
    """
    side = torch.cuda.stream(torch.cuda.Stream()) if GPU else contextlib.nullcontext()
    with allocator.limited(DEVICE, None), side:
        yield


@contextlib.contextmanager
def _cudnn_benchmark(enabled: bool) -> Iterator[None]:
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


class _Warnings(logging.Handler):
    def __init__(self, into: Record) -> None:
        super().__init__(logging.WARNING)
        self._into = into

    def emit(self, record: logging.LogRecord) -> None:
        say(f"    {record.getMessage()}")
        self._into.setdefault("warnings", []).append(record.getMessage())


@contextlib.contextmanager
def _noting_trouble(into: Record) -> Iterator[None]:
    """Record an exception in place of raising it, and the package's warnings too."""
    log, handler = logging.getLogger("uffc_fast"), _Warnings(into)
    log.addHandler(handler)
    try:
        yield
    except Exception as error:
        if not isinstance(error, InputError):  # whose message says it all
            say(traceback.format_exc())
        first_line = str(error).strip().partition("\n")[0]
        into["error"] = f"{type(error).__name__}: {first_line}"
    finally:
        log.removeHandler(handler)


def _shrinking(
    entry: Entry, attempt: Callable[[Case, Entry], Result | None]
) -> tuple[Entry, Result | None]:
    """Halve the batch until `attempt` neither returns None nor runs out of memory."""
    while True:
        torch.manual_seed(0)
        result = None
        try:
            result = attempt(entry.build(), entry)
        except Exception as error:
            if not (is_out_of_memory(error) or isinstance(error, NoRoomError)):
                raise
        measure.release()
        if result is not None or entry.shape.batch == 1:
            return entry, result
        entry = replace(entry, shape=entry.shape._replace(batch=entry.shape.batch // 2))
        say(f"  too large for this card; trying {entry.shape}")


def _calibrate(case: Case, entry: Entry) -> tuple[Case, agreement.Yardstick, float] | None:
    """The yardstick, and the memory to allow a path; None if the card has less."""
    peak = measure.Peak()
    # cuDNN's trials would count in the peak. They are skipped only here, with tf32 off: cuDNN
    # keeps an untried choice for good, and no path that is timed may inherit one.
    with _cudnn_benchmark(False), agreement.true_float32():
        exact = case.exact()
    need = _HEADROOM * peak.bytes()
    if need > measure.room():
        return None
    return case, agreement.Yardstick(exact, case.rounded(), entry.options.precision), need


class _Stopwatch:
    """A path, warmed up, and its samples."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._calls = [call for call in (path.call, path.r1_call) if call is not None]
        self.graphed = all([self._warm(call) for call in self._calls])  # noqa: C419
        self._repeats = [max(1, int(_ROUND_SECONDS / measure.seconds(c))) for c in self._calls]
        self._samples: list[list[float]] = [[] for _ in self._calls]

    def _warm(self, call: Callable[[], object]) -> bool:
        """Whether the call has become a graph."""
        count = _GRAPH_CALLS if self.path.graphs else _WARM_CALLS
        return any(measure.replays_a_graph(call) for _ in range(count))

    def time_a_round(self) -> None:
        for call, repeats, samples in zip(self._calls, self._repeats, self._samples, strict=True):
            samples.append(measure.seconds(call, repeats))

    def summary(self) -> Record:
        """Seconds a call, with R1's steps at their share."""
        if self.path.r1_call is None:
            return measure.summary(self._samples[0])
        plain, with_r1 = self._samples
        every = self.path.r1_every
        means = [(a * (every - 1) + b) / every for a, b in zip(plain, with_r1, strict=True)]
        return measure.summary(means) | {
            "median_without_r1": measure.summary(plain)["median"],
            "median_with_r1": measure.summary(with_r1)["median"],
            "r1_every": every,
        }


def _check(watch: _Stopwatch, yardstick: agreement.Yardstick) -> Record:
    findings = yardstick.findings(watch.path.results())
    found: Record = {
        "graphed": watch.graphed,
        "worst": findings[0]._asdict() if findings else None,
        "disagreements": [finding._asdict() for finding in findings if finding.excess > 1],
    }
    if watch.path.graphs and not watch.graphed:
        found["error"] = "it was timed without its CUDA graph"
    return found


def _time_together(
    name: str, makers: dict[str, Callable[[], Path]], yardstick: agreement.Yardstick, how: Settings
) -> dict[str, Record]:
    """The paths take turns within each round, so that all see the same machine."""
    records: dict[str, Record] = {label: {} for label in makers}
    watches = {}
    for label, make in makers.items():
        say(f"  {label}: warming up and checking")
        start = time.perf_counter()
        with _noting_trouble(records[label]):
            watch = _Stopwatch(make())
            records[label] |= _check(watch, yardstick)
            watches[label] = watch
        records[label]["setup_seconds"] = round(time.perf_counter() - start, 1)
        measure.release()
    with torch.autograd.profiler.emit_nvtx(enabled=how.nvtx):
        for _ in range(how.rounds):
            for watch in watches.values():
                watch.time_a_round()
    for label, watch in watches.items():
        records[label] |= watch.summary()
        verdict = ", but it DISAGREES" * bool(records[label]["disagreements"])
        say(f"  {label}: {records[label]['median'] * 1e3:.3f} ms{verdict}")
        if label == "auto":
            records[label]["watts"] = measure.watts(watch.path.call)
        if how.trace:
            file = re.sub(r"\W+", "_", f"{name} {label}") + ".trace.json"
            measure.trace({label: watch.path.call}, how.out / file)
    return records


def _work(case: Case, precision: str) -> Record:
    """What one call has to do, and the most that this machine can."""
    flops, peak = case.flops, None
    if case.counted is not None:
        flops, peak = measure.profile(case.counted().call)
    if not (flops or case.bytes):
        return {}
    measure.release()
    ceilings = measure.ceilings()
    return {
        "flops": flops,
        "flops_ceiling": ceilings.get(precision, ceilings[HALF]),
        "bytes": case.bytes,
        "bytes_ceiling": ceilings["bytes"],
        "peak_bytes": peak,
    }


def _chosen(case: Case, patterns: Collection[str]) -> dict[str, Callable[[], Path]]:
    return {
        label: make
        for label, make in case.paths.items()
        if any(fnmatch.fnmatchcase(label, pattern) for pattern in patterns)
    }


def _fill_record(record: Record, asked: Entry, how: Settings) -> None:
    say("  running float32, and stock for its error")
    entry, fitted = _shrinking(asked, _calibrate)
    if fitted is None:
        record["skipped"] = "it does not fit on this card"
        return
    case, yardstick, need = fitted
    if entry.shape != asked.shape:
        record |= {"case": entry.name, "batch_reduced_from": asked.shape.batch}
    record |= {"tensors_checked": len(yardstick), "blind_spots": yardstick.blind_spots()}
    makers = _chosen(case, how.paths)
    if not makers:
        record["skipped"] = f"{NO_SUCH_PATH} {', '.join(case.paths)}"
        return
    together = need * len(makers) <= measure.room()
    record["order"] = "in turns" if together else "one after another"
    for group in [makers] if together else [{label: make} for label, make in makers.items()]:
        record["paths"] |= _time_together(entry.name, group, yardstick, how)
        measure.release()
    if 2 * len(record["blind_spots"]) > len(yardstick):
        record["error"] = "stock itself is too far from float32 for the check to mean anything"
    record |= _work(case, entry.options.precision)


def time_case(entry: Entry, how: Settings) -> Record:
    """Check and time the paths of `entry`. A failure is noted in the record, not raised."""
    record: Record = {
        "case": entry.name,
        "headline": entry.headline,
        **machine(DEVICE),
        "rounds": how.rounds,
        "paths": {},
    }
    torch.compiler.reset()
    with _noting_trouble(record), _on_the_card(), _cudnn_benchmark(True):
        _fill_record(record, entry, how)
    return record


def compile_case(entry: Entry, parts: Collection[str]) -> Record:
    """Fill Inductor's cache on disk for the stock paths. Nothing is timed or checked."""

    def attempt(case: Case, entry: Entry) -> bool:
        if case.compile_parts is not None:
            case.compile_parts(parts)
        else:
            for make in _chosen(case, [STOCK + mode for mode in entry.options.modes]).values():
                make().call()
        return True

    record: Record = {"case": entry.name, "paths": {}}
    torch.compiler.reset()
    with _noting_trouble(record):
        _shrinking(entry, attempt)
    return record

"""Running commands side by side, as many at a time as the card and the processors have room for."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Job:
    """A command, and what it takes while it runs."""

    name: str
    command: Sequence[str]
    gib: float = 0.0  # of the card, with the process's context
    cores: int = 1
    after: str | None = None  # a job that has to end first


class Room(NamedTuple):
    """What the jobs share: the free memory of the card, and the processors."""

    gib: float
    cores: int


class Result(NamedTuple):
    """How a job ended."""

    state: str  # passed, FAILED, out of time or skipped
    seconds: float = 0.0
    detail: str = ""


def startable(waiting: Sequence[Job], running: Sequence[Job], room: Room) -> Job | None:
    """The first job that fits beside those that run. One that fits nowhere runs alone."""
    unfinished = {job.name for job in (*waiting, *running)}
    gib, cores = sum(job.gib for job in running), sum(job.cores for job in running)
    for job in waiting:
        fits = gib + job.gib <= room.gib and cores + job.cores <= room.cores
        if job.after not in unfinished and (fits or not running):
            return job
    return None


def _start(job: Job, out: Path, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    with (out / f"{job.name}.log").open("w") as log:
        return subprocess.Popen(
            job.command,
            cwd=ROOT,
            env=os.environ | environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With its children, or they would hold the card."""
    with contextlib.suppress(ProcessLookupError):
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
    process.wait()


def run(
    jobs: Iterable[Job], room: Room, out: Path, deadline: float, environment: Mapping[str, str]
) -> dict[str, Result]:
    """Each job writes OUT/NAME.log. `deadline` is on `time.monotonic`'s clock."""
    waiting, results = list(jobs), {}
    running: list[tuple[Job, subprocess.Popen[bytes], float]] = []
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while job := startable(waiting, [entry[0] for entry in running], room):
                waiting.remove(job)
                running.append((job, _start(job, out, environment), time.monotonic()))
            time.sleep(0.1)
            for job, process, start in [entry for entry in running if entry[1].poll() is not None]:
                running.remove((job, process, start))
                state = "FAILED" if process.returncode else "passed"
                results[job.name] = Result(state, time.monotonic() - start)
                print(f"{job.name}: {state} ({results[job.name].seconds:.0f} s)", flush=True)
    finally:
        for job, process, start in running:
            _stop(process)
            results[job.name] = Result("out of time", time.monotonic() - start)
    return results | {job.name: Result("out of time") for job in waiting}

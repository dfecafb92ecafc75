"""Signals that ask a run to stop. They wait for the step's end, so that the run can save."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_FROM_THE_USER = (signal.SIGINT, signal.SIGTERM)
# A closed terminal, Ctrl-Break on Windows, and the notices of job schedulers.
_OTHERS = ("SIGHUP", "SIGBREAK", "SIGUSR1", "SIGUSR2", "SIGXCPU")


def _caught() -> list[int]:
    if threading.current_thread() is not threading.main_thread():
        return []
    others = [getattr(signal, name) for name in _OTHERS if hasattr(signal, name)]
    # Only those that would end the process: `nohup` ignores SIGHUP, and that must hold.
    fatal = [number for number in others if signal.getsignal(number) == signal.SIG_DFL]
    return [*_FROM_THE_USER, *fatal]


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Yield a list that collects the signals. A third Ctrl-C or SIGTERM stops at once."""
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        received.append(number)
        # torchrun passes a terminal's Ctrl-C on, so one press makes two.
        if sum(each in _FROM_THE_USER for each in received) > 2:
            raise KeyboardInterrupt

    previous = {number: signal.signal(number, note) for number in _caught()}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

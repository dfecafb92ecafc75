"""What reaches the terminal: text made safe for it, and progress on standard error.

Progress is a bar on a terminal, and a line now and then in a log file.
"""

import contextlib
import re
import time
from collections.abc import Iterator

from rich import progress as rich
from rich.console import Console

_LINE_SECONDS = 30
_shown: list[rich.Progress] = []  # a bar inside another joins its display
# Control characters, line separators, overrides of the writing direction, and surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _escaped(found: re.Match[str]) -> str:
    code = ord(found[0])
    if 0xDC80 <= code <= 0xDCFF:  # how Python holds a byte of a file name that is not UTF-8
        return f"\\x{code - 0xDC00:02x}"
    return found[0].encode("unicode_escape").decode()


def printable(text: object) -> str:
    """`text` on one line, with control characters and bytes that are not UTF-8 as escapes.

    The command applies it to errors, log messages, tables and progress. Call it on a file name
    that is printed in any other way.
    """
    return _UNPRINTABLE.sub(_escaped, str(text))


class Bar:
    """One task of a progress display. `progress` makes it."""

    def __init__(self, display: rich.Progress, task: rich.TaskID) -> None:
        self._display = display
        self._task = task
        self._printed_at = time.monotonic()

    def describe(self, note: str) -> None:
        """Show `note` beside the bar."""
        self._display.update(self._task, note=printable(note))

    def advance(self) -> None:
        """Count one more item as done."""
        self._display.advance(self._task)
        console = self._display.console
        line_is_due = time.monotonic() > self._printed_at + _LINE_SECONDS
        if line_is_due and not console.is_terminal:
            console.print(self._display)
            self._printed_at = time.monotonic()


@contextlib.contextmanager
def _display() -> Iterator[rich.Progress]:
    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(bar_width=12),
        rich.MofNCompleteColumn(),
        rich.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        rich.TextColumn("{task.fields[note]}", markup=False),
    )
    console = Console(stderr=True)
    if not console.is_terminal:
        console.width = 120
    with rich.Progress(
        *columns,
        console=console,
        refresh_per_second=2,
        redirect_stdout=False,
        speed_estimate_period=300,
    ) as display:
        _shown.append(display)
        try:
            yield display
        finally:
            _shown.remove(display)


@contextlib.contextmanager
def working(title: str) -> Iterator[None]:
    """Show `title` beside a spinner, on a terminal, during work whose length is not known."""
    console = Console(stderr=True)
    if not console.is_terminal or _shown:
        yield
        return
    with console.status(printable(title)):
        yield


@contextlib.contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Bar]:
    """Yield a bar named `title` for `total` items, of which `done` are already done."""
    with contextlib.ExitStack() as stack:
        nested = bool(_shown)
        display = _shown[0] if nested else stack.enter_context(_display())
        task = display.add_task(printable(title), total=total, completed=done, note="")
        if nested:
            stack.callback(display.remove_task, task)
        yield Bar(display, task)

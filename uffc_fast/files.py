"""Listing files, and writing them so that a crash never leaves half of one."""

import contextlib
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial-"


def files_under(root: Path) -> Iterator[Path]:
    """Yield every file in `root` and its subfolders, in order of name.

    Hidden files and those behind links are included. A folder with several names is listed once.
    """
    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders.sort()
        yield from (Path(folder, name) for name in sorted(names))


@contextlib.contextmanager
def _unwinding_when_terminated() -> Iterator[None]:
    """Inside, a signal that would end the process at once raises `SystemExit`, so clean-up runs."""
    with contextlib.ExitStack() as stack:
        for name in (
            ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
        ):
            number = getattr(signal, name, None)
            if number is not None and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a path of the same name in a hidden folder. It replaces `path` once it is on disk.

    Missing folders are made. If the block raises or is terminated, `path` stays as it was.

    Raises:
        OSError: the folder cannot be written to, or the block wrote nothing.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        _unwinding_when_terminated(),
        tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path.parent) as folder,
    ):
        temporary = Path(folder, path.name)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)

"""The `uffc` command. Each command parses, calls the library and prints.

The library is imported inside the commands, so that `--help` does not wait for torch.
"""

import atexit
import gc
import io
import logging
import os
import sys
from typing import Annotated

import typer

from uffc_fast import __version__
from uffc_fast.cli import evaluation, export, inference, serve, system, training
from uffc_fast.console import printable
from uffc_fast.errors import Interrupted, UffcError

app = typer.Typer(
    help="Fourier-convolution inpainting: train, inpaint, evaluate and export.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    inference.inpaint,
    serve.serve,
    inference.demo,
    training.train,
    training.train_mae,
    training.plan,
    evaluation.evaluate,
    evaluation.masks,
    export.export,
    system.doctor,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"uffc {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg = printable(record.getMessage())
    record.args = ()
    return True


def _configure_output() -> None:
    log = logging.getLogger("uffc_fast")
    log.setLevel(logging.INFO)
    log.addFilter(_make_printable)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # we name what matters of a file
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if logging.lastResort is not None:  # it follows sys.stderr, which a progress bar redirects
        logging.lastResort.setLevel(logging.INFO)


def _tune_the_process() -> None:
    # Huge pages for PyTorch's large CPU tensors, which otherwise fault in 4 KiB at a time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Full collections would walk PyTorch's objects for a second as it loads, and again at exit.
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def main(args: list[str] | None = None) -> None:
    """Run the command with `args`, by default the process's own.

    Raises:
        SystemExit: always. A failure that the user can mend is one line, not a traceback.
    """
    _tune_the_process()
    _configure_output()
    try:
        app(args, prog_name="uffc")
    except Interrupted as stop:
        print(f"Interrupted: {printable(stop)}", file=sys.stderr)
        sys.exit(128 + stop.signal)
    except (UffcError, OSError) as error:
        sys.exit(f"Error: {printable(error)}")
    except (MemoryError, RuntimeError) as error:
        from uffc_fast.hardware import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        sys.exit("Error: out of memory; use a smaller size or batch, or leave out --full")

"""The `uffc` command. Each command parses, calls the library and prints.

The library is imported inside the commands, so that `--help` does not wait for torch.
"""

import os
import sys

import typer

from uffc_fast.cli import evaluation, inference, system, training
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
    inference.demo,
    training.train,
    training.train_mae,
    training.plan,
    evaluation.evaluate,
    evaluation.masks,
    inference.export,
    system.doctor,
):
    app.command()(command)


def main(args: list[str] | None = None) -> None:
    # Huge pages for PyTorch's large CPU tensors, which otherwise fault in 4 KiB at a time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        app(args, prog_name="uffc")
    except Interrupted as stop:
        print(f"Interrupted: {stop}", file=sys.stderr)
        sys.exit(128 + stop.signal)
    except (UffcError, OSError) as error:
        sys.exit(f"Error: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(
            s in str(error) for s in ("out of memory", "allocate memory")
        ):
            raise
        sys.exit("Error: out of memory; use a smaller size or batch, or leave out --full")

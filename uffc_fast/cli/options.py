"""Options and printing that several commands share."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from uffc_fast.console import printable
from uffc_fast.errors import InputError

if TYPE_CHECKING:
    import torch

    from uffc_fast.models.generator import Generator

Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:1 and so on. By default a GPU, if any.")
]
Precision = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.")]
Backend = Annotated[str | None, typer.Option(help="auto, reference, torch, triton or cuda.")]
Mae = Annotated[
    str | None, typer.Option(help="Where a FAR model finds its MAE, if that has moved.")
]
Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace earlier results whose names you did not give."),
]


def load_model(
    source: str | Path, mae: str | None, device: "torch.device | str" = "cpu"
) -> "Generator":
    """The model that a command's `--model` and `--mae` name."""
    from uffc_fast import load

    model = load(source, mae, device)
    if mae is not None and not model.config.has_priors:
        raise InputError(f"--mae has no effect on {source}, which is a model without priors")
    return model


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` under `header`. Cells fold in a terminal; a pipe gets 200 columns."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*map(printable, header), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)

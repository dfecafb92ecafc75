"""Options and printing that several commands share."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from uffc_fast.console import printable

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

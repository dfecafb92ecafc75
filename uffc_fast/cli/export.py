"""`uffc export`."""

from pathlib import Path
from typing import Annotated

import typer

from uffc_fast.cli.options import Mae, load_model
from uffc_fast.console import printable


def export(
    model: Annotated[
        str, typer.Argument(help="big-lama, or a file, folder or Hugging Face repository.")
    ],
    out: Annotated[Path, typer.Argument(help="A name in .onnx, .pt, .pth or .safetensors.")],
    kind: Annotated[
        str | None,
        typer.Option(
            "--format",
            help="torchscript, for IOPaint and simple-lama; onnx; or lama, for LaMa's key layout. "
            "By default onnx for that suffix, and otherwise lama.",
        ),
    ] = None,
    mae: Mae = None,
) -> None:
    """Write a model as TorchScript, as ONNX, or in LaMa's key layout."""
    from uffc_fast.export import files

    source = files.checked_source(model, out, kind, mae)
    files.export(load_model(source, mae), out, kind)
    print(printable(out))

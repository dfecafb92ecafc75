"""`uffc export`."""

from pathlib import Path
from typing import Annotated

import typer

from uffc_fast.cli.options import Mae, load_model
from uffc_fast.console import printable


def export(
    model: Annotated[str, typer.Argument(help="A file, folder or Hugging Face repository.")],
    out: Annotated[
        Path, typer.Argument(help=".onnx; or .safetensors, .pt or .pth for LaMa's layout.")
    ],
    mae: Mae = None,
) -> None:
    """Write a model as ONNX, or in LaMa's key layout."""
    from uffc_fast.export.files import check_target
    from uffc_fast.export.files import export as run
    from uffc_fast.weights.sources import locate_model

    source = locate_model(model)
    check_target(out, [source, None if mae is None else Path(mae)])
    run(load_model(source, mae), out)
    print(printable(out))

"""`uffc inpaint`, `uffc demo` and `uffc export`."""

from pathlib import Path
from typing import Annotated

import typer

from uffc_fast.cli.options import Backend, Device, Mae, Precision
from uffc_fast.errors import InputError

Steps = Annotated[
    int | None, typer.Option(min=1, help="The most steps of learning from the photo.")
]


def inpaint(
    photo: Annotated[Path, typer.Argument(help="A photo, or a folder of them.")],
    mask: Annotated[
        Path, typer.Argument(help="White in the hole. For a folder: one for all, or a folder.")
    ],
    model: Annotated[
        str | None,
        typer.Option(
            help="A file, folder or Hugging Face repository. Without one it learns from the photo."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="By default NAME_inpainted.png, beside the photo.")
    ] = None,
    kind: Annotated[
        str | None, typer.Option("--format", help="For a folder: png, tif, jpg, webp...")
    ] = None,
    invert: Annotated[bool, typer.Option("--invert", help="Black is the hole.")] = False,
    dilate: Annotated[int, typer.Option(min=0, help="Grow the hole by this many pixels.")] = 0,
    full: Annotated[bool, typer.Option("--full", help="Run the whole frame, not windows.")] = False,
    fit: Annotated[bool, typer.Option("--fit", help="Adapt the model to the photo first.")] = False,
    steps: Steps = None,
    precision: Precision = None,
    backend: Backend = None,
    device: Device = None,
    mae: Mae = None,
) -> None:
    """Fill the masked part of a photo, or of each photo in a folder."""
    from uffc_fast import load, use_backend
    from uffc_fast.hardware import announce, pick_device
    from uffc_fast.inference import files
    from uffc_fast.inference.inpainter import Inpainter

    jobs = files.plan(photo, mask, out, kind)
    announce(pick_device(device))
    with use_backend(backend or "auto"):
        inpainter = Inpainter(
            None if model is None else load(model, mae).to(pick_device(device)),
            precision=precision,
            full=full,
            invert=invert,
            dilate=dilate,
            fit=fit,
            steps=steps,
            device=device,
        )
        if not photo.is_dir():
            print(files.inpaint_file(inpainter, jobs[0]))
        elif failures := files.inpaint_files(inpainter, jobs):
            raise InputError(f"{failures} of {len(jobs)} photos failed; the rest are written")


def demo(
    out: Annotated[Path, typer.Option(help="The sheet to write.")] = Path("demo.png"),
    steps: Steps = None,
) -> None:
    """Cut a hole in a photo of bricks, learn from the rest of it, and fill the hole."""
    from uffc_fast.inference.demo import demo as run

    print(f"{out}: {run(out, steps):.1f} dB PSNR inside the hole")


def export(
    model: Annotated[str, typer.Argument(help="A file, folder or Hugging Face repository.")],
    out: Annotated[
        Path, typer.Argument(help=".onnx; or .safetensors, .pt or .pth for LaMa's layout.")
    ],
    mae: Mae = None,
) -> None:
    """Write a model as ONNX, or in LaMa's key layout."""
    from uffc_fast import load
    from uffc_fast.inference.export import export as run
    from uffc_fast.weights.sources import locate

    source = locate(model)
    if out.exists() and out.samefile(source):
        raise InputError(f"{out} is the model itself; choose another name")
    run(load(source, mae), out)
    print(out)

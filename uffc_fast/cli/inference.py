"""`uffc inpaint` and `uffc demo`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from uffc_fast.cli.options import Backend, Device, Mae, Overwrite, Precision, load_model
from uffc_fast.console import printable
from uffc_fast.errors import InputError

_log = logging.getLogger("uffc_fast")

Steps = Annotated[
    int | None, typer.Option(min=1, help="The most steps of learning from the photo.")
]


def inpaint(
    photo: Annotated[Path, typer.Argument(help="A photo, or a folder of them.")],
    mask: Annotated[
        Path | None,
        typer.Argument(
            help="White, paint or erased in the hole. For a folder: one for all, or a folder. "
            "With no mask and no --box, the hole is the erased part of the photo."
        ),
    ] = None,
    box: Annotated[
        list[str] | None,
        typer.Option(metavar="X,Y,W,H", help="A hole, from the top left. May be repeated."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="big-lama, or a file, folder or Hugging Face repository. By default, patches."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="By default NAME_inpainted.png, beside the photo.")
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option("--format", help="Of results that --out does not name: png, jpg..."),
    ] = None,
    overwrite: Overwrite = False,
    invert: Annotated[bool, typer.Option("--invert", help="Black is the hole.")] = False,
    dilate: Annotated[int, typer.Option(min=0, help="Grow the hole by this many pixels.")] = 0,
    large_hole: Annotated[
        bool, typer.Option("--large-hole", help="Fill a hole of over 80 % of the photo.")
    ] = False,
    full: Annotated[bool, typer.Option("--full", help="Run the whole frame, not windows.")] = False,
    no_detail: Annotated[
        bool, typer.Option("--no-detail", help="Only enlarge a model's fill of a thick hole.")
    ] = False,
    fit: Annotated[
        bool, typer.Option("--fit", help="Learn from the photo first, with or without a model.")
    ] = False,
    steps: Steps = None,
    precision: Precision = None,
    backend: Backend = None,
    device: Device = None,
    mae: Mae = None,
) -> None:
    """Fill the masked part of a photo, or of each photo in a folder."""
    from uffc_fast import use_backend
    from uffc_fast.hardware import announce, pick_device
    from uffc_fast.inference import files
    from uffc_fast.inference.inpainter import Inpainter
    from uffc_fast.inference.marks import Rectangle

    if mae is not None and model is None:
        raise InputError("--mae has no effect without --model")
    chosen = pick_device(device)
    jobs = files.plan(
        photo, mask, out, kind, overwrite, [Rectangle.parse(text) for text in box or ()]
    )
    announce(chosen)
    with use_backend(backend or "auto"):
        inpainter = Inpainter(
            None if model is None else load_model(model, mae, chosen),
            precision=precision,
            full=full,
            detail=not no_detail,
            invert=invert,
            dilate=dilate,
            large_hole=large_hole,
            fit=fit,
            steps=steps,
            device=device if model is None or fit else None,
        )
        if model is None:
            _log.info(
                "No --model, so this fills from patches of the photo. "
                "A trained model does better on objects and structure."
            )
        if not photo.is_dir():
            files.inpaint_file(inpainter, jobs[0])
            print(printable(jobs[0].out))
        elif failures := files.inpaint_files(inpainter, jobs):
            raise InputError(f"{failures} of {len(jobs)} photos failed; the rest are written")


def demo(
    out: Annotated[
        Path | None, typer.Option(help="The sheet to write. By default demo.png.")
    ] = None,
    steps: Steps = None,
    overwrite: Overwrite = False,
) -> None:
    """Cut a hole in a photo of bricks, learn from the rest of it, and fill the hole."""
    from uffc_fast.inference.demo import DEFAULT_SHEET
    from uffc_fast.inference.demo import demo as run

    psnr = run(out, steps, overwrite)
    print(f"{printable(out or DEFAULT_SHEET)}: {psnr:.1f} dB PSNR inside the hole")

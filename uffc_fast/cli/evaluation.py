"""`uffc evaluate` and `uffc masks`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from uffc_fast.cli.options import Device, Mae, Overwrite, Precision
from uffc_fast.cli.scores import print_report
from uffc_fast.console import printable
from uffc_fast.errors import InputError
from uffc_fast.files import atomic_write

if TYPE_CHECKING:  # `uffc --help` does not wait for torch
    from uffc_fast.evaluation.methods import Scorable

Seed = Annotated[int | None, typer.Option(min=0, help="Of the masks. By default 0.")]
_KINDS = "lama, uffc, under-50, over-50, 10-20 to 40-50, mixed, centre, expansion or full-size"


def _to_score(models: list[str], results: list[Path], mae: str | None) -> dict[str, "Scorable"]:
    from uffc_fast.weights.models import load

    loaded = {name: load(name, mae) for name in models}
    if mae is not None and not any(model.config.has_priors for model in loaded.values()):
        raise InputError("--mae has no effect without a model that has priors")
    if both := loaded.keys() & set(map(str, results)):
        raise InputError(f"{min(both)} is given both as a model and as results")
    folders = {str(path): path for path in results}
    return {**loaded, **folders}


def evaluate(
    folder: Annotated[Path, typer.Argument(help="Photos to score on.")],
    model: Annotated[
        list[str] | None,
        typer.Option(help="May be repeated; the others are compared with the first."),
    ] = None,
    no_model: Annotated[
        bool, typer.Option("--no-model", help="Also score the fill from patches.")
    ] = False,
    results: Annotated[
        list[Path] | None, typer.Option(help="Another tool's results for --masks.")
    ] = None,
    masks: Annotated[
        Path | None, typer.Option(help="Your own masks: a folder, or one for all.")
    ] = None,
    invert: Annotated[
        bool, typer.Option("--invert", help="In --masks, black is the hole.")
    ] = False,
    large_hole: Annotated[
        bool, typer.Option("--large-hole", help="In --masks, holes of over 80 % are meant.")
    ] = False,
    kind: Annotated[list[str] | None, typer.Option(help=f"Only these masks: {_KINDS}.")] = None,
    metric: Annotated[
        list[str] | None, typer.Option(help="Only these: psnr, ssim, lpips, fid.")
    ] = None,
    size: Annotated[
        int | None, typer.Option(help="Of the crops. By default the models' own.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score only this many photos.")] = None,
    seed: Seed = None,
    json_: Annotated[
        Path | None, typer.Option("--json", help="Write the figures here too.")
    ] = None,
    per_photo: Annotated[
        Path | None, typer.Option(help="Write each photo's scores here, as CSV.")
    ] = None,
    sheet: Annotated[
        Path | None, typer.Option(help="The contact sheet. By default evaluation.jpg.")
    ] = None,
    overwrite: Overwrite = False,
    lpips: Annotated[
        str | None, typer.Option(help="torchvision's VGG-16 or AlexNet weights.")
    ] = None,
    inception: Annotated[str | None, typer.Option(help="The Inception weights for FID.")] = None,
    precision: Precision = None,
    device: Device = None,
    mae: Mae = None,
) -> None:
    """Print both papers' tables for one model, or for several side by side."""
    import uffc_fast as uf
    from uffc_fast.evaluation.sheet import declare_derived, declare_named
    from uffc_fast.hardware import pick_device
    from uffc_fast.outputs import Outputs

    weights = [Path(name) for name in (*(model or ()), mae, lpips, inception) if name]
    outputs = Outputs([folder, masks, *(results or ()), *weights], overwrite)
    for named in filter(None, (json_, per_photo)):
        outputs.named(named)
    if sheet is None:
        sheet = declare_derived(json_, outputs)
    else:
        declare_named(sheet, outputs)
    pick_device(device)

    report = uf.evaluate(
        folder,
        _to_score(model or [], results or [], mae) | ({"no model": None} if no_model else {}),
        kinds=kind or None,
        size=size,
        seed=seed,
        masks=masks,
        invert=invert,
        large_hole=large_hole,
        limit=limit,
        scores=metric or None,
        lpips=lpips,
        inception=inception,
        precision=precision,
        device=device,
        sheet=sheet,
        per_photo=per_photo,
    )
    if json_ is not None:  # first, since printing fails if its reader has gone
        with atomic_write(json_) as temporary:
            temporary.write_text(json.dumps(report, indent=1))
    print_report(report)
    print(printable(f"Contact sheet: {sheet}"))


def masks(
    photos: Annotated[
        Path | None, typer.Argument(help="Make one mask for each of these photos.")
    ] = None,
    *,
    out: Annotated[Path, typer.Option(help="A new folder.")],
    kind: Annotated[str, typer.Option(help=f"{_KINDS}.")] = "mixed",
    size: Annotated[
        int | None, typer.Option(min=16, max=8192, help="With photos, also writes their crops.")
    ] = None,
    count: Annotated[
        int | None, typer.Option(min=1, max=10**6, help="How many, without photos. By default 100.")
    ] = None,
    seed: Seed = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a set of masks."""
    from uffc_fast.evaluation.mask_sets import write_masks

    written = write_masks(
        out, kind, photos=photos, size=size, count=count, seed=seed or 0, overwrite=overwrite
    )
    print(f"{written} masks in {printable(out)}")

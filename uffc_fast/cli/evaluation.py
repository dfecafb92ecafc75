"""`uffc evaluate` and `uffc masks`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from uffc_fast.cli.options import Device, Mae, Precision, print_table
from uffc_fast.files import atomic_write

Seed = Annotated[int, typer.Option(min=0, help="Of the masks.")]
_KINDS = "lama, uffc, under-50, over-50, 10-20 to 40-50, mixed, centre, expansion or full-size"


def _cell(metric: str, number: float | None) -> str:
    if number is None:
        return "-"
    return (
        f"{number:.{0 if metric == 'pairs' else 2 if metric.startswith(('PSNR', 'FID')) else 4}f}"
    )


def evaluate(
    folder: Annotated[Path, typer.Argument(help="Photos to score on.")],
    model: Annotated[list[str] | None, typer.Option(help="May be repeated.")] = None,
    results: Annotated[
        list[Path] | None, typer.Option(help="Another tool's results for --masks.")
    ] = None,
    masks: Annotated[
        Path | None, typer.Option(help="Your own masks: a folder, or one for all.")
    ] = None,
    kind: Annotated[list[str] | None, typer.Option(help=f"Only these masks: {_KINDS}.")] = None,
    metric: Annotated[
        list[str] | None, typer.Option(help="Only these: psnr, ssim, lpips, fid.")
    ] = None,
    size: Annotated[
        int | None, typer.Option(help="Of the crops. By default the models' own.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score only this many photos.")] = None,
    seed: Seed = 0,
    json_: Annotated[
        Path | None, typer.Option("--json", help="Write the figures here too.")
    ] = None,
    sheet: Annotated[
        Path | None, typer.Option(help="The contact sheet. By default evaluation.jpg.")
    ] = None,
    lpips: Annotated[
        str | None, typer.Option(help="torchvision's VGG-16 or AlexNet weights.")
    ] = None,
    inception: Annotated[str | None, typer.Option(help="The Inception weights for FID.")] = None,
    precision: Precision = None,
    device: Device = None,
    mae: Mae = None,
) -> None:
    """Print both papers' tables for one model or several."""
    import uffc_fast as uf

    methods: dict[str, Any] = {name: uf.load(name, mae) for name in model or ()}
    methods |= {str(path): path for path in results or ()}
    sheet = sheet or (json_.with_suffix(".jpg") if json_ else Path("evaluation.jpg"))
    given: dict[str, Any] = {"kinds": kind, "scores": metric, "lpips": lpips}
    report = uf.evaluate(
        folder,
        methods,
        masks=masks,
        size=size,
        limit=limit,
        seed=seed,
        inception=inception,
        precision=precision,
        device=device,
        sheet=sheet,
        **{name: item for name, item in given.items() if item},
    )
    for name, table in report["tables"].items():
        print(f"\n{name}" + (f", {report['size']} px" if report["size"] else ""))
        rows = [(label, *(_cell(*pair) for pair in row.items())) for label, row in table.items()]
        print_table(("masks", *next(iter(table.values()))), rows)
    print("", *report["notes"], f"Contact sheet: {sheet}", sep="\n")
    if json_:
        with atomic_write(json_) as temporary:
            temporary.write_text(json.dumps(report, indent=1))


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
    count: Annotated[int, typer.Option(min=1, max=10**6, help="How many, without photos.")] = 100,
    seed: Seed = 0,
) -> None:
    """Write a set of masks."""
    from uffc_fast.evaluation.cases import write_masks

    print(f"{write_masks(out, kind, photos, size, count, seed)} masks in {out}")

"""`uffc train`, `uffc train-mae` and `uffc plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from uffc_fast.cli.options import Backend, Device, Precision, print_table
from uffc_fast.console import printable, working
from uffc_fast.errors import InputError

if TYPE_CHECKING:  # `uffc --help` does not wait for torch
    from uffc_fast.training.config.resolve import Given

Folder = Annotated[Path, typer.Argument(help="Photos, in any formats and subfolders.")]
Out = Annotated[Path, typer.Option(help="The run's folder.")]
Preset = Annotated[
    str | None,
    typer.Option(
        help="uffc (the default), big-uffc, lama, big-lama, far, uffc-far, tiny or tiny-lama."
    ),
]
Size = Annotated[int | None, typer.Option(help="The side of a crop.")]
BatchSize = Annotated[int | None, typer.Option(help="Images a step, in each process.")]
Steps = Annotated[int | None, typer.Option(help="The step to stop at.")]
Val = Annotated[
    Path | None, typer.Option(help="Photos to validate on. By default a few are held out.")
]
Init = Annotated[
    str | None, typer.Option(help="A model to fine-tune: big-lama, or a file or folder.")
]
Config = Annotated[Path | None, typer.Option(help="A YAML file of settings.")]
Set = Annotated[list[str] | None, typer.Option("--set", help="key=value; may be repeated.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")]
Memory = Annotated[float | None, typer.Option(help="GiB to stay within. By default what is free.")]


def _overrides(assignments: list[str] | None, **flags: object) -> "Given":
    """The flags that were given, and each `--set`, as settings."""
    from uffc_fast.settings import dotted, parse_assignments
    from uffc_fast.training.config import TrainConfig, resolve

    given = {key: item for key, item in flags.items() if item is not None}
    assigned = parse_assignments(assignments or ())
    for key in sorted(given.keys() & assigned.keys()):
        if dotted(TrainConfig, {key: given[key]}) != dotted(TrainConfig, {key: assigned[key]}):
            raise InputError(f"--{key} {given[key]} and --set {key}={assigned[key]} disagree")
    return resolve.requested(preset=None, file=None, overrides=given | assigned)


def train(
    folder: Folder,
    out: Out,
    preset: Preset = None,
    size: Size = None,
    batch: BatchSize = None,
    steps: Steps = None,
    val: Val = None,
    init: Init = None,
    resume: Resume = False,
    config: Config = None,
    set_: Set = None,
    memory: Memory = None,
    precision: Precision = None,
    backend: Backend = None,
    device: Device = None,
) -> None:
    """Train or fine-tune a model on a folder of photos."""
    from uffc_fast.training import checkpoint, run

    overrides = _overrides(
        set_,
        preset=preset,
        size=size,
        batch=batch,
        steps=steps,
        val=val,
        memory=memory,
        precision=precision,
        backend=backend,
        device=device,
    )
    run.train(folder, out, config=config, init=init, resume=resume, **overrides)
    print(printable(out / checkpoint.MODEL))


def train_mae(
    folder: Folder,
    out: Out,
    batch: BatchSize = None,
    steps: Steps = None,
    val: Val = None,
    init: Annotated[
        str | None, typer.Option(help="The MAE to start from. By default facebook/vit-mae-base.")
    ] = None,
    resume: Resume = False,
    config: Config = None,
    set_: Set = None,
    precision: Precision = None,
    device: Device = None,
) -> None:
    """Fine-tune the masked autoencoder that FAR models take their priors from."""
    from uffc_fast.training import checkpoint, run

    overrides = _overrides(
        set_, batch=batch, steps=steps, val=val, precision=precision, device=device
    )
    run.train_mae(folder, out, config=config, init=init, resume=resume, **overrides)
    print(printable(out / checkpoint.MODEL))


def plan(
    preset: Preset = None,
    size: Size = None,
    batch: BatchSize = None,
    init: Init = None,
    memory: Annotated[
        float | None, typer.Option(help="GiB to stay within. By default no limit.")
    ] = None,
    config: Config = None,
    set_: Set = None,
    precision: Precision = None,
) -> None:
    """Predict the memory of a training step, with no GPU. Only --init may download."""
    from uffc_fast.hardware import resolve_precision
    from uffc_fast.training import initial
    from uffc_fast.training.config import resolve, unused
    from uffc_fast.training.memory import GIB, Planner

    overrides = _overrides(
        set_, preset=preset, size=size, batch=batch, memory=memory, precision=precision
    )
    given = resolve.requested(preset=None, file=config, overrides=overrides)
    settings = resolve.from_scratch(given) if init is None else initial.read(init, given)[0]
    unused.check(settings, overrides)
    precision = resolve_precision(settings.precision, device=None)
    budget = (settings.memory or float("inf")) * GIB
    with working("planning the memory of a step"):
        found = Planner(settings, precision).fit(budget)

    run = f"{settings.preset}, {settings.size} px x {settings.batch}, {precision}"
    print(f"{run}: {found.settings.describe()}")
    parts = found.parts | {"total": found.total}
    print_table(("part", "GiB"), [(name, f"{need / GIB:.2f}") for name, need in parts.items()])

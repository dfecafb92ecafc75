"""The suites. Run them with `python -m bench`; they assert nothing about speed."""

from collections.abc import Callable

import pytest

from bench import modules, steps
from bench.case import GPU, HALF, Case, Options

Run = Callable[[Case], None]

_UNITS = [
    (16, 32, 32),
    (1, 32, 32),
    (16, 64, 64),
    (1, 64, 64),
    (16, 45, 75),
    (1, 45, 75),
    (1, 128, 128),
    (1, 256, 256),
]
_UNITS += [(16, 128, 128), (16, 256, 256)] * GPU
_STEPS = [(16, 256), (8, 512)] if GPU else [(2, 256)]


@pytest.mark.parametrize("name", modules.PRIMITIVES)
def test_kernel(run: Run, options: Options, name: str) -> None:
    run(modules.primitive(options, name))


@pytest.mark.parametrize(("batch", "height", "width"), _UNITS)
def test_unit(run: Run, options: Options, batch: int, height: int, width: int) -> None:
    run(modules.unit(options, batch, height, width))


def test_unit_k1(run: Run, options: Options) -> None:
    run(modules.unit(options, 16, 32, 32, kernel=1))


def test_block(run: Run, options: Options) -> None:
    run(modules.block(options, 16 if GPU else 2))


def test_generator(run: Run, options: Options) -> None:
    run(modules.generator(options, 16 if GPU else 2, 64 if options.small else 256))


@pytest.mark.parametrize("preset", ["uffc", "far"])
@pytest.mark.parametrize(("batch", "size"), _STEPS)
def test_step(run: Run, options: Options, preset: str, batch: int, size: int) -> None:
    run(steps.step(options, preset, *((1, 64) if options.small else (batch, size))))


@pytest.mark.parametrize("precision", dict.fromkeys(("float32", HALF)))
def test_inference(run: Run, options: Options, precision: str) -> None:
    run(steps.inference(options, precision, 64 if options.small else 512))


def test_aggregation(run: Run, options: Options) -> None:
    run(modules.aggregation(options, 8 if GPU else 2, 512))


@pytest.mark.parametrize("masks", ["uffc", "mixed"])
def test_loader(run: Run, options: Options, pytestconfig: pytest.Config, masks: str) -> None:
    run(modules.loader(options, pytestconfig.getoption("photos"), masks))

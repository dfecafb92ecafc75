"""Every case that `python -m bench` can time, and choosing among them."""

import functools
import pathlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from bench.speed import modules, steps
from bench.speed.case import GPU, Case, Options, Shape
from bench.speed.inference import inference
from uffc_fast.errors import InputError

SUITES = ("kernel", "unit", "block", "generator", "step", "inference", "aggregation", "loader")

_PLANE = Shape(16, 32, 32)  # the bottleneck of sixteen 256 px images
_BATCH = 16 if GPU else 2
_OTHER_PLANES = [
    Shape(1, 32, 32),
    Shape(16, 64, 64),
    Shape(1, 64, 64),
    Shape(16, 45, 75),
    Shape(1, 45, 75),
    Shape(1, 128, 128),
    Shape(1, 256, 256),
    *([Shape(16, 128, 128), Shape(16, 256, 256)] if GPU else []),
]
_AWKWARD_PICTURE = Shape(1, 536, 424)  # its planes' sides, 67 and 53, are primes
_TOY_BATCH, _TOY_SIDE = 2, 64


@dataclass(frozen=True)
class Entry:
    """A case that can be named and chosen before it is built."""

    title: str  # the suite, and then the variant
    make: Callable[[Options, Shape], Case]
    shape: Shape
    options: Options
    headline: bool = False

    @property
    def suite(self) -> str:
        return self.title.split()[0]

    @property
    def name(self) -> str:
        words = [self.title, str(self.shape)]
        if self.suite in ("kernel", "unit") and self.options.channels != Options.channels:
            words.append(f"{self.options.channels} channels")
        if self.suite != "loader":
            words.append(self.options.precision)
        return " ".join(words) + " toy" * self.options.small

    def build(self) -> Case:
        return self.make(self.options, self.shape)


def _standard(
    options: Options, inference_precisions: Sequence[str], photos: pathlib.Path | None
) -> Iterator[Entry]:
    entry = functools.partial(Entry, options=options)
    for name in modules.PRIMITIVES:
        yield entry(f"kernel {name}", functools.partial(modules.primitive, name=name), _PLANE)
    yield entry("unit", modules.unit, _PLANE, headline=True)
    for plane in _OTHER_PLANES:
        yield entry("unit", modules.unit, plane)
    yield entry("unit k1", functools.partial(modules.unit, kernel=1), _PLANE)
    yield entry("block", modules.block, Shape(_BATCH, 32, 32))
    yield entry("generator", modules.generator, Shape(_BATCH, 256, 256))
    for preset in ("uffc", "far"):
        make = functools.partial(steps.step, preset=preset)
        yield entry(f"step {preset}", make, Shape(_BATCH, 256, 256), headline=preset == "uffc")
        if GPU:
            yield entry(f"step {preset}", make, Shape(8, 512, 512))
    for precision in inference_precisions:
        yield Entry(
            "inference big-lama",
            inference,
            Shape(1, 512, 512),
            replace(options, precision=precision),
            headline=True,
        )
        odd = replace(options, precision=precision)
        yield Entry("inference big-lama", inference, _AWKWARD_PICTURE, odd)
    yield entry("aggregation", modules.aggregation, Shape(8 if GPU else 2, 64, 64))
    for masks in ("uffc", "mixed"):
        make = functools.partial(modules.loader, masks=masks, folder=photos)
        yield entry(f"loader {masks}", make, Shape(100, 256, 256))


def entries(
    options: Options,
    inference_precisions: Sequence[str],
    shape: Shape | None = None,
    photos: pathlib.Path | None = None,
) -> list[Entry]:
    """The headline cases first. A `shape` replaces every case's own."""
    found: dict[str, Entry] = {}
    standard = _standard(options, inference_precisions, photos)
    for entry in sorted(standard, key=lambda entry: not entry.headline):
        own = entry.shape
        if options.small:
            own = Shape(
                min(own.batch, _TOY_BATCH), min(own.height, _TOY_SIDE), min(own.width, _TOY_SIDE)
            )
        sized = replace(entry, shape=shape or own)
        found.setdefault(sized.name, sized)
    return list(found.values())


def matches(expression: str, entry: Entry) -> bool:
    """Words that the name must hold, or `headline`, joined by and, or, not and brackets."""
    text = entry.name + " headline" * entry.headline

    def truth(token: str) -> str:
        if token in ("and", "or", "not", "(", ")"):
            return token
        # Whole words for precisions, or float16 would pick bfloat16 too.
        return str(token in (text.split() if token == "float16" else text))

    tokens = re.findall(r"[()]|[^\s()]+", expression)
    try:
        code = " ".join(map(truth, tokens)) or "True"
        if re.search(r"(True|False|\)) \(", code):  # Python would take it for a call
            raise SyntaxError
        return bool(eval(code))  # it holds only True, False and the five operators
    except SyntaxError:
        raise InputError(
            f"cannot read -k {expression!r}; join words with and, or, not and brackets"
        ) from None

"""What can be counted: a training step or a picture, on a path, for a kind of card."""

from typing import NamedTuple

from bench.cost.cards import Card
from bench.cost.launches import Launches

STOCK = "stock"
PATHS = (STOCK, "reference", "torch", "triton", "cuda")
HALF = "half"  # whichever half precision the card trains in; for a picture, float16


class Case(NamedTuple):
    """A training step, or a picture if not `training`."""

    training: bool
    preset: str
    size: int
    batch: int
    precision: str = HALF
    memory: float | None = None  # GiB

    def precision_on(self, card: Card) -> str:
        """The type that it is counted in for `card`."""
        if self.precision != HALF:
            return self.precision
        return card.half if self.training else "float16"

    @property
    def title(self) -> str:
        if not self.training:
            images = f" x {self.batch}" if self.batch > 1 else ""
            precision = "half precision" if self.precision == HALF else self.precision
            return f"{self.preset} {self.size} px{images}, {precision}"
        budget = "" if self.memory is None else f" within {self.memory:g} GiB"
        precision = "" if self.precision == HALF else f", {self.precision}"
        return f"step, {self.preset} {self.size} px x {self.batch}{budget}{precision}"


STEP = Case(training=True, preset="uffc", size=256, batch=16)
LARGE_STEP = Case(training=True, preset="uffc", size=1024, batch=4, memory=8)
PICTURE = Case(training=False, preset="big-lama", size=512, batch=1)


class Count(NamedTuple):
    """The launches of one case on one path."""

    case: Case
    path: str
    card: str  # the name of the card that it was counted for
    versions: str
    rows: list[Launches]  # for the whole batch
    savings: str = ""  # what was traded for memory

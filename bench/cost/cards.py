"""The cards, and the one rule that turns counts into an estimate of time."""

from collections.abc import Iterable
from typing import NamedTuple

from bench.cost.launches import Launches

# Seconds between two kernels of a CUDA graph. It is assumed, not measured.
LAUNCH = 2.5e-6


class Card(NamedTuple):
    """The rates that estimates assume of a card, and the facts that choose its kernels."""

    name: str
    flops: float  # sustained, a second, in half-precision products that accumulate in float32
    bandwidth: float  # sustained bytes a second
    launch: float = LAUNCH  # seconds
    capability: int = 86
    processors: int = 28
    float32_share: float = 0.5  # of `flops`, which float32 products reach: tf32's by default

    @property
    def half(self) -> str:
        """The half precision that it trains in."""
        return "bfloat16" if self.capability >= 80 else "float16"


CARDS = {
    "3060": Card("RTX 3060", flops=23e12, bandwidth=317e9, capability=86, processors=28),
    "4060": Card("RTX 4060", flops=27e12, bandwidth=310e9, capability=89, processors=24),
    "4090": Card("RTX 4090", flops=140e12, bandwidth=1330e9, capability=89, processors=128),
    "T4": Card(
        "T4", flops=28e12, bandwidth=240e9, capability=75, processors=40, float32_share=0.125
    ),
    "H100": Card("H100", flops=500e12, bandwidth=3000e9, capability=90, processors=132),
}


def seconds(rows: Iterable[Launches], card: Card) -> float:
    """Each launch takes the longer of its arithmetic and its traffic, plus a launch cost."""
    total = 0.0
    for row in rows:
        rate = card.flops * (card.float32_share if row.float32 else 1)
        total += max(row.flops / rate, row.bytes / card.bandwidth) + row.number * card.launch
    return total

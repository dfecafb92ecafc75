"""What a step and a picture would cost on a GPU, counted without one. See docs/cost.md."""

from bench.cost.cards import CARDS, Card
from bench.cost.stored import estimates

__all__ = ["CARDS", "Card", "estimates"]

"""For each patch over the hole, the known patch that is most like it.

The search is PatchMatch (Barnes et al., SIGGRAPH 2009) with every patch moving at once: each tries
its neighbours' offsets, and random ones round its own.
"""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.patches import planes
from uffc_fast.patches.levels import Level

SIZE = 8  # pixels along a patch
NOISE = 1e-4  # a squared distance below which one match is as good as another

_RADII = (1, 3, 12)  # of the random tries
_FRESH_TRIES = 16  # for a patch that has no match to start from
_MOST_SOURCES = 2**14  # that random tries are drawn from; the rest are reached from those
# Comparisons at once: a CPU's stay in its cache, and a card's must outweigh their launches.
_CHUNK_ON_CPU, _CHUNK_ON_CARD = 1500, 100_000


class Likeness(NamedTuple):
    """What makes a good match, besides a small squared distance."""

    relit: float  # the share of a difference in mean colour that is forgiven, and then made up
    remoteness: float  # what each pixel of the way to the match adds to its cost, as a share


def _sources(level: Level) -> Tensor:
    """Where the top left pixel of a patch to copy may lie."""
    spoiled = planes.any_within(level.touched | ~level.known, SIZE)
    return F.pad(~spoiled, (0, SIZE - 1, 0, SIZE - 1))


def searchable(ladder: list[Level]) -> list[Level]:
    """The levels, from the finest, up to the first that has no whole patch to copy."""
    return list(itertools.takewhile(lambda level: _sources(level).any(), ladder))


class Field:
    """The patches that touch the hole of `level`, one every `stride` pixels, and their matches.

    `weight` [H, W] is how much each pixel counts in a comparison. The level must be `searchable`,
    with sides that `stride` divides. Call `start` or `inherit` first.
    """

    def __init__(self, level: Level, weight: Tensor, stride: int, likeness: Likeness) -> None:
        self.level, self.stride, self.likeness = level, stride, likeness
        self._weight = weight[:, :, None].contiguous()
        self._random = torch.Generator().manual_seed(0)  # on the CPU, for every device alike
        self._allowed = _sources(level)
        every = self._allowed.flatten().nonzero()[:, 0]
        if len(every) > _MOST_SOURCES:
            every = every[self._integers(len(every), _MOST_SOURCES)]
        width = weight.shape[1]
        self._sources = torch.stack([every // width, every % width], 1)

        active = planes.any_within(level.touched, SIZE)[::stride, ::stride]
        self.places = active.nonzero() * stride  # [N, 2]: each patch's top left pixel
        self._numbers = torch.zeros(active.shape, dtype=torch.long, device=weight.device)
        self._numbers[active] = torch.arange(len(self.places), device=weight.device)
        self.offsets = torch.zeros_like(self.places)  # [N, 2]: from each patch to its match
        self.costs = weight.new_ones(len(self.places))

    def _integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._random).to(self._weight.device)

    def _flat(self, places: Tensor) -> Tensor:
        """Indices into the flattened level. One outside it goes to an edge that is not allowed."""
        height, width = self._allowed.shape
        rows, columns = places.unbind(-1)
        outside = (rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)
        return (rows * width + columns).masked_fill_(outside, width - 1)

    def _at(self, places: Tensor) -> Tensor:
        """The numbers of the patches at `places`, or of the first where there is none."""
        rows, columns = (places // self.stride).unbind(-1)
        height, width = self._numbers.shape
        return self._numbers[rows.clamp(0, height - 1), columns.clamp(0, width - 1)]

    def cut(self, picture: Tensor, places: Tensor) -> Tensor:
        """[..., SIZE², C]: the patches of a contiguous `picture` [H, W, C] at `places` [..., 2]."""
        return self._cut(picture, self._flat(places))

    def _cut(self, picture: Tensor, flat: Tensor) -> Tensor:
        height, width, channels = picture.shape
        count = height * width - (SIZE - 1) * (width + 1)
        every = picture.as_strided((count, SIZE, SIZE * channels), (channels, width * channels, 1))
        return every.index_select(0, flat.flatten()).view(*flat.shape, SIZE**2, channels)

    def weights(self, places: Tensor) -> Tensor:
        """[N, SIZE², 1]: how much each pixel of the patches at `places` counts."""
        return self.cut(self._weight, places)

    def chunks(self, count: int, each: int = 1) -> list[slice]:
        """`count` patches in runs of a bounded size, if each takes `each` comparisons."""
        length = max(1, (_CHUNK_ON_CPU if self._weight.is_cpu else _CHUNK_ON_CARD) // each)
        return [slice(start, start + length) for start in range(0, count, length)]

    def _distances(self, own: Tensor, theirs: Tensor) -> Tensor:
        """[N, K] weighted mean squared differences, between flat indices [N] and [N, K]."""
        features, colours = self.level.features, self.level.colours
        weights = self._cut(self._weight, own)
        root = (weights / weights.sum(1, keepdim=True).clamp_min(planes.TINY)).sqrt_()
        by_channel = root.expand(-1, -1, features.shape[2]).reshape(len(own), 1, -1)
        errors = self._cut(features, theirs).flatten(2)
        errors.sub_(self._cut(features, own).flatten(1)[:, None]).mul_(by_channel)
        chosen = torch.eye(colours, features.shape[2], device=own.device).repeat(1, SIZE**2)
        means = torch.bmm(by_channel * chosen, errors.transpose(1, 2))
        squares = torch.linalg.vector_norm(errors, dim=2).square_()
        return squares.sub_(means.square_().sum(1), alpha=self.likeness.relit)

    def _best(self, places: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The best of `offsets` [N, K, 2] for each patch, and its cost."""
        own, theirs = self._flat(places), self._flat(places[:, None] + offsets)
        refused = ~self._allowed.flatten()[theirs]
        theirs.masked_fill_(refused, 0)
        runs = self.chunks(*theirs.shape)
        costs = torch.cat([self._distances(own[run], theirs[run]) for run in runs]) + NOISE
        way = torch.hypot(*offsets.float().unbind(2)) * self.level.scale
        costs *= 1 + self.likeness.remoteness * way
        costs, best = costs.masked_fill_(refused, math.inf).min(1)
        return offsets[torch.arange(len(best), device=best.device), best], costs

    def _anywhere(self, places: Tensor, count: int) -> Tensor:
        """[N, count, 2]: offsets to random sources."""
        chosen = self._integers(len(self._sources), len(places), count)
        return self._sources[chosen] - places[:, None]

    def start(self, rounds: int, suggestions: Tensor | None = None) -> None:
        """Search for some `rounds`, from random offsets and any `suggestions` [K, 2]."""
        tries = self._anywhere(self.places, _FRESH_TRIES)
        if suggestions is not None:
            tries = torch.cat([suggestions.expand(len(tries), -1, -1), tries], 1)
        self.offsets, self.costs = self._best(self.places, tries)
        for _ in range(rounds):
            self.search()

    def inherit(self, coarse: "Field") -> None:
        """Take the offsets of a sparser or smaller field, and find new ones where those fail."""
        ratio = coarse.level.scale // self.level.scale
        parents = coarse._at((self.places + SIZE // 2) // ratio - (SIZE - coarse.stride) // 2)
        self.offsets, self.costs = ratio * coarse.offsets[parents], coarse.costs[parents]
        lost = ~self._allowed.flatten()[self._flat(self.places + self.offsets)]
        if lost.any():
            places = self.places[lost]
            found = self._best(places, self._anywhere(places, _FRESH_TRIES))
            self.offsets[lost], self.costs[lost] = found

    def search(self) -> None:
        """One round of tries for every patch, against the features as they now are."""
        device = self.places.device
        sides = torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]], device=device)
        steps = torch.cat([self.stride * sides, SIZE // 2 * (2 + self._integers(3, 1)) * sides])
        radii = torch.tensor(_RADII, device=device)[:, None]
        offsets = torch.empty_like(self.offsets)
        for start in range(0, len(offsets), _CHUNK_ON_CARD):
            run = slice(start, start + _CHUNK_ON_CARD)
            places, own = self.places[run], self.offsets[run, None]
            jitter = self._integers(2**16, len(places), len(radii), 2) % (2 * radii + 1) - radii
            neighbours = self.offsets[self._at(places[:, None] + steps)]
            tries = torch.cat([own, neighbours, own + jitter, self._anywhere(places, 1)], 1)
            offsets[run], self.costs[run] = self._best(places, tries)
        self.offsets = offsets

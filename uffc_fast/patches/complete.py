"""Filling a hole from coarse to fine, by turns of searching and voting."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from uffc_fast.patches import levels, lines, planes, shifts
from uffc_fast.patches.field import SIZE, Field, Likeness, searchable
from uffc_fast.patches.levels import Level
from uffc_fast.patches.vote import crisp, vote


class _Effort(NamedTuple):
    largest: float  # hole, in the level's own pixels, that gets this effort
    stride: int
    turns: int


# The layout is settled at the coarse levels. Far finer ones only sharpen it, in time linear in
# their area.
_EFFORTS = (
    _Effort(3000, 2, 8),
    _Effort(9000, 2, 5),
    _Effort(40_000, 4, 4),
    _Effort(300_000, 4, 2),
    _Effort(math.inf, 4, 1),
)
_COARSEST = 28  # pixels: the hole is at most this thick where the search starts
_THINNEST_SHIFTED = 8  # a thinner hole is seen across by single patches
_FIRST_SEARCHES = 4
_RELIT = 0.85
_REMOTENESS = 1.5  # for a match as far away as the hole is thick
_TRUST, _TRUST_DECAY, _DEEPEST = 0.33, 0.6, 12  # in an estimated pixel, by its depth in the hole
_SHARPNESS, _LAST_SHARPNESS = 0.4, 1.0


def _finest(
    colours: Tensor, known: Tensor, hole: Tensor, multiple: int, thickness: float = 0
) -> Level:
    """Given the hole's `thickness`, lines are drawn across it, and count as known."""
    colours.masked_fill_(~known[:, :, None], 0)
    known = known | lines.bridge(colours, known, hole, thickness)
    features = torch.cat([colours, levels.texture(colours[:, :, 0], known)], 2)
    features, known, hole = (levels.padded(x, multiple) for x in (features, known, hole))
    return Level(features, colours.shape[2], known, hole, 1)


def _trust(level: Level) -> Tensor:
    """Known pixels count fully, and estimates less the deeper they lie: the edge leads."""
    box, weight = levels.bounds(level.touched, 1), level.known.float()
    known = level.known[box]
    fading = _TRUST * _TRUST_DECAY ** levels.depth(~known).clamp_max(_DEEPEST)
    weight[box] = torch.where(known, 1, fading * level.touched[box])
    return weight


def _first_guess(ladder: list[Level], likeness: Likeness, thickness: float) -> Tensor | None:
    """Fill the last level's hole, and return the shifts that did it, in that level's pixels.

    They are found one level finer, where more of a pattern is left.
    """
    level, coarsest = ladder[max(len(ladder) - 2, 0)], ladder[-1]
    found = shifts.best_shifts(level, likeness) if thickness >= _THINNEST_SHIFTED else None
    shifts.guess(level, found, likeness.relit)
    if level is not coarsest:
        reduced = planes.pooled(level.features, 2)
        coarsest.features[coarsest.hole] = reduced[coarsest.hole]
    return None if found is None else found * level.scale // coarsest.scale


def _follow(level: Level, guide: Level) -> None:
    """Give the hole of `level` the colours of `guide`, which is at full size."""
    guide = levels.pyramid(guide, level.scale.bit_length())[-1]
    colours, where = level.features[:, :, : level.colours], level.hole & guide.known
    colours[where] = guide.features[where][:, : level.colours]


def _enlarge_into(level: Level, coarse: Level) -> None:
    box = levels.bounds(coarse.touched, 2)
    large = tuple(slice(2 * span.start, 2 * span.stop) for span in box)
    features = level.features[large]
    estimate = planes.enlarged(coarse.features[box], 2, features.shape)
    features.copy_(torch.where(level.known[large][:, :, None], features, estimate))


def _refine(ladder: list[Level], likeness: Likeness, suggestions: Tensor | None) -> None:
    """From the first guess in the last level to the fill of the first."""
    field = None
    for level in reversed(ladder):
        area = int(level.touched.sum())
        _, stride, turns = next(effort for effort in _EFFORTS if area <= effort.largest)
        coarse, field = field, Field(level, _trust(level), stride, likeness)
        if coarse is None:
            field.start(_FIRST_SEARCHES, suggestions)
        else:
            _enlarge_into(level, coarse.level)
            field.inherit(coarse)
        if level.scale == 1:  # the lines that were drawn are now made of real patches too
            level.known = level.known & ~level.touched
        for _ in range(turns):
            vote(field, _SHARPNESS)
            field.search()
        vote(field, _LAST_SHARPNESS if level.scale == 1 else _SHARPNESS)


def complete(image: Tensor, known: Tensor, hole: Tensor, guide: Tensor | None = None) -> Tensor:
    """The pixels [N, C] of `hole`, made of patches from where `image` is `known`.

    No other pixel of `image` is read, and the same arguments give the same result. `guide` is the
    picture with some other fill in the hole, whose broad shapes the search starts from. If no whole
    patch is known, the fill is smooth.
    """
    box = levels.bounds(hole, SIZE)
    thickness = 2 * float(levels.depth(hole[box]).max())
    halvings = min(math.log2(thickness / _COARSEST) + 1, math.log2(min(hole.shape) / (2 * SIZE)))
    halvings = max(int(halvings), 0)
    colours, multiple = levels.Colours(image, known), max(4 << halvings, SIZE)
    finest = _finest(colours.encode(image), known, hole, multiple, thickness)
    ladder = searchable(levels.pyramid(finest, halvings + 1))
    likeness = Likeness(_RELIT, _REMOTENESS / max(thickness, _COARSEST))
    if not ladder:
        shifts.guess(finest, None, _RELIT)
        return colours.decode(finest.features[box][hole[box]][:, : finest.colours])

    suggestions = _first_guess(ladder, likeness, thickness)
    if guide is not None:
        _follow(ladder[-1], _finest(colours.encode(guide), known | hole, hole, multiple))
    _refine(ladder, likeness, suggestions)
    filled, steepness = finest.features[box].split([finest.colours, 2], 2)
    return colours.decode(crisp(filled, filled[:, :, 0], steepness)[hole[box]])

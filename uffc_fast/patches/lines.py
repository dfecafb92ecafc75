"""Thin straight lines that run into a wide hole and come out on its far side.

A thin line all but vanishes at the scales where such a hole is laid out, and the search then lets
it fade. So it is found beforehand and drawn across, and the search builds round it (after Sun et
al., SIGGRAPH 2005, whose user draws the line).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.patches import levels, planes

_THINNEST = 96  # pixels: the search carries lines across a thinner hole by itself
_WIDEST_SEEN = 224  # a wider hole is reduced to this, in whose pixels the sizes below are
_REACH = 36  # how far from the hole a line is followed
_HALF_WIDTH = 6  # of the band that is drawn
_LEAST_COHERENCE = 0.8  # on each side: the mean slope across the line, over the RMS slope along it
_LEAST_SALIENCE = 3  # that mean slope, over the median of all the slopes round the hole
_LEAST_LIKENESS = 0.6  # the cosine between its profiles on the two sides
_MOST_LINES = 6
_ANGLES_AT_ONCE = 32


class _Line(NamedTuple):
    angle: float  # of its normal, from the rows' axis
    offset: float  # along that normal, from the hole's middle


def _turned(places: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    """Vectors [N, 2], across and along the lines of `angles` [A]; each [A, N]."""
    cosine, sine = angles.cos(), angles.sin()
    return torch.stack((cosine, sine), 1) @ places.T, torch.stack((-sine, cosine), 1) @ places.T


def _scores(places: Tensor, slopes: Tensor, angles: Tensor, radius: int) -> Tensor:
    """[A, 2 * radius + 1], by angle and offset: the weaker side's slope; 0 where it is no line."""
    (across, along), (signed, _) = _turned(places, angles), _turned(slopes, angles)
    bins = 2 * (across.round_().long() + radius) + (along > 0)

    def summed(values: Tensor) -> Tensor:
        sums = signed.new_zeros(len(angles), 2 * (2 * radius + 1))
        return sums.scatter_add_(1, bins, values.expand_as(signed)).unflatten(1, (-1, 2))

    squares, counts = slopes.square().sum(1), summed(signed.new_ones(()))
    means, spread = (summed(each) / counts.clamp_min(1) for each in (signed, squares))
    is_line = (counts > _REACH / 2) & (means.square() > _LEAST_COHERENCE**2 * spread)
    is_line &= means.square() > _LEAST_SALIENCE**2 * squares.median()
    return means.abs().amin(2) * (is_line.all(2) & (means.prod(2) > 0))


def _found(brightness: Tensor, known: Tensor, hole: Tensor, middle: Tensor) -> Iterator[_Line]:
    """The strongest first, and none within the band of another."""
    ring = (levels.depth(known) > 3) & (levels.depth(~hole) < _REACH)
    if not ring.any():
        return
    places = ring.nonzero() - middle
    slopes = torch.stack(torch.gradient(planes.blurred(brightness)), 2)[ring]
    radius = math.ceil(places.norm(dim=1).max())
    angles = torch.arange(2 * radius) * (math.pi / (2 * radius))
    runs = angles.split(_ANGLES_AT_ONCE)
    scores = torch.cat([_scores(places, slopes, run, radius) for run in runs])
    offsets = torch.arange(-radius, radius + 1)
    for _ in range(_MOST_LINES):
        turn, place = divmod(int(scores.argmax()), len(offsets))
        if scores[turn, place] == 0:
            return
        yield _Line(float(angles[turn]), float(offsets[place]))
        alike = (angles - angles[turn]).cos()[:, None]
        is_near = (offsets * alike.sign() - offsets[place]).abs() <= _HALF_WIDTH
        scores[is_near & (alike.abs() > 0.98)] = 0


def _are_one_thin_line(first: Tensor, last: Tensor) -> bool:
    """Whether two profiles [width, C] stand out alike from one ground. A NaN says no.

    An edge between two areas is left to the search, which sees it at every scale.
    """
    grounds = torch.stack((first[0], first[-1], last[0], last[-1]))
    ridges = [profile - (profile[0] + profile[-1]) / 2 for profile in (first, last)]
    depth = torch.stack([ridge.norm(dim=1).max() for ridge in ridges]).min()
    likeness = F.cosine_similarity(ridges[0].flatten(), ridges[1].flatten(), dim=0)
    return bool(torch.pdist(grounds).max() < depth and likeness > _LEAST_LIKENESS)


def _draw(
    colours: Tensor, ends: Tensor, free: Tensor, line: _Line, middle: Tensor, scale: int
) -> None:
    """Blend the line's profile in `ends`, from one side to the other, over what is still `free`."""
    axes = (torch.arange(side) - centre for side, centre in zip(free.shape, middle, strict=True))
    rows, columns = torch.meshgrid(*axes, indexing="ij")
    cosine, sine, half = math.cos(line.angle), math.sin(line.angle), _HALF_WIDTH * scale
    across = rows * cosine + columns * sine - line.offset * scale
    along = columns * cosine - rows * sine
    bins = (across + half + 0.5).floor_().long()
    band = (bins >= 0) & (bins <= 2 * half)
    target = band & free
    sides = [band & ends & side for side in (along <= 0, along > 0)]
    if not all(area.any() for area in (target, *sides)):
        return
    profiles = []
    for side in sides:
        values = F.pad(colours[side], (0, 1), value=1)
        sums = values.new_zeros(2 * half + 1, values.shape[1]).index_add_(0, bins[side], values)
        profiles.append(sums[:, :-1] / sums[:, -1:])
    if not _are_one_thin_line(*profiles):
        return
    first, last = (profile[bins[target]] for profile in profiles)
    start, stop = (along[side].mean() for side in sides)
    colours[target] = first.lerp(
        last, ((along[target] - start) / (stop - start)).clamp_(0, 1)[:, None]
    )
    free &= ~target


def bridge(colours: Tensor, known: Tensor, hole: Tensor, thickness: float) -> Tensor:
    """Draw any such lines into `colours` [H, W, C], which are 0 where not `known`, and say where.

    It works on the CPU, whose sums have a fixed order.
    """
    drawn = torch.zeros_like(hole)
    if thickness < _THINNEST:
        return drawn
    scale = math.ceil(max(hole[levels.bounds(hole, 0)].shape) / _WIDEST_SEEN)
    box = levels.bounds(hole, _REACH * scale)
    picture, is_known, is_hole = (x[box].cpu() for x in (colours, known, hole))
    brightness, share, touched = (
        planes.pooled(x.float(), scale) for x in (picture[:, :, 0], is_known, is_hole)
    )
    if min(share.shape) < 2:
        return drawn
    middle = (touched > 0).nonzero().float().mean(0)
    near = levels.depth(touched == 0) < _REACH / 2
    ends = is_known & (planes.enlarged(near.float(), scale, is_known.shape, "nearest") > 0)
    free = is_hole.clone()
    for line in _found(brightness, share == 1, touched > 0, middle):
        _draw(picture, ends, free, line, (middle + 0.5) * scale - 0.5, scale)
    colours[box], drawn[box] = picture.to(colours.device), (is_hole & ~free).to(hole.device)
    return drawn

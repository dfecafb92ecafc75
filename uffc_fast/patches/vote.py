"""From a field of matches to pixels: a weighted mean of the patches that lie over each.

This is the vote of Wexler, Shechtman and Irani (TPAMI 2007).
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.patches import levels, planes
from uffc_fast.patches.field import SIZE, Field
from uffc_fast.patches.levels import Box

_MOST_GAIN = 1.6


def _ballots(field: Field, picture: Tensor, run: slice, sharpness: float, relit: float) -> Tensor:
    """[N, SIZE², C + 1]: the matches of a run of patches times their weights, and the weights."""
    places, colours = field.places[run], field.level.colours
    matches, weights = field.cut(picture, places + field.offsets[run]), field.weights(places)
    trust = weights.sum(1, keepdim=True) + planes.TINY
    if relit:
        gap = torch.bmm((weights / trust).transpose(1, 2), field.cut(picture, places) - matches)
        gap[:, :, colours:] = 0
        matches.add_(gap, alpha=relit)
    taper = torch.sin((torch.arange(SIZE, device=picture.device) + 0.5) * math.pi / SIZE)
    say = trust * field.costs[run, None, None] ** -sharpness * torch.outer(taper, taper).view(-1, 1)
    return torch.cat([matches.mul_(say), say], 2)


def _tally(
    field: Field, picture: Tensor, sharpness: float, relit: float, first: int
) -> tuple[Box, Tensor, Tensor]:
    """What the matches make of `picture`: a box round them, its pixels, and which got any vote."""
    stride, span = field.stride, SIZE // field.stride
    corner = field.places.amin(0)
    cells = (field.places - corner) // stride
    rows, columns = (cells.amax(0) + span).tolist()
    numbers = cells[:, 0] * columns + cells[:, 1]
    sums = picture.new_zeros(rows * columns, stride, stride * (picture.shape[2] - first + 1))
    for run in field.chunks(len(cells)):
        ballots = _ballots(field, picture, run, sharpness, relit)[:, :, first:]
        ballots = ballots.reshape(len(ballots), span, stride, span, -1)
        # No cell comes twice in one call, so a card too adds in a fixed order.
        for down, across in itertools.product(range(span), repeat=2):
            shifted = numbers[run] + (down * columns + across)
            sums.index_add_(0, shifted, ballots[:, down, :, across])
    sums = sums.view(rows, columns, stride, -1).transpose(1, 2)
    sums = sums.reshape(rows * stride, columns * stride, -1)
    top, left = corner.tolist()
    box = slice(top, top + rows * stride), slice(left, left + columns * stride)
    voted = sums[:, :, -1] > 0
    return box, sums[:, :, :-1] / torch.where(voted, sums[:, :, -1], 1)[:, :, None], voted


def seamless(
    field: Field, picture: Tensor, sharpness: float, relit: float, first: int = 0
) -> tuple[Box, Tensor]:
    """A box round the hole, and the part of `picture` in it with the hole as the matches vote.

    A match's weight is its cost to the power of minus `sharpness`. `relit` is the share of the way
    that its mean colour is moved towards that of the patch it replaces. Where the matches miss the
    known pixels round the hole, that error is spread smoothly inward, which leaves no step.
    Only the channels from the `first` on are returned.
    """
    box, result, voted = _tally(field, picture, sharpness, relit, first)
    level, before = field.level, picture[box][:, :, first:]
    hole = level.touched[box] & ~level.known[box]
    # Beside the hole, texture was measured from too few pixels to be held to.
    with_rim = planes.any_within(F.pad(hole, (1, 2, 1, 2)), 4) & voted
    is_colour = torch.arange(first, picture.shape[2], device=picture.device) < level.colours
    replaced = torch.where(is_colour, hole[:, :, None], with_rim[:, :, None])
    anchors = (voted & level.known[box])[:, :, None] & ~replaced
    result += planes.membrane(before - result, anchors.float())
    return box, torch.where(replaced, result, before)


def vote(field: Field, sharpness: float, first: int = 0) -> None:
    """Replace the estimate in the hole of the field's level, from its `first` channel on."""
    features = field.level.features
    relit = field.likeness.relit if first < field.level.colours else 0
    box, result = seamless(field, features, sharpness, relit, first)
    features[box][:, :, first:] = result


def crisp(colours: Tensor, brightness: Tensor, steepness: Tensor) -> Tensor:
    """`colours` [H, W, C] with the fine contrast given back that a mean of patches loses.

    `brightness` [H, W] is theirs, and `steepness` [H, W, 2] the voted `levels.texture` of the
    patches. Where the patches agree, as along an edge, nothing changes.
    """
    left = levels.texture(brightness, torch.ones_like(brightness, dtype=torch.bool))
    wanted, left = (planes.blurred(x.sum(2, keepdim=True), 3) for x in (steepness, left))
    gain = (wanted / left.clamp_min(planes.TINY)).clamp_(1, _MOST_GAIN)
    return planes.blurred(colours, 2).lerp_(colours, gain)

"""A first guess for a hole, from the shifts of the picture that best repeat the ring round it.

A patch sees too little to carry a straight line or a regular pattern across a hole, but a shift
along the line, or by a period, does so in one piece (He and Sun, ECCV 2012). Every shift is tried,
by FFT, for the whole ring and for each of a few sectors, since two lines need two shifts.
"""

import math

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

from uffc_fast.patches import planes
from uffc_fast.patches.field import NOISE, Likeness
from uffc_fast.patches.levels import Box, Level, bounds, depth

_FOR_THE_WHOLE, _SECTORS, _FOR_A_SECTOR = 6, 4, 3  # shifts
_RING = 5  # pixels in which the ring's weight falls to 1 / e; it ends at three times that
_LEAST_RING, _LEAST_HOLE = 0.6, 0.7  # the shares of each that a shift must find known pixels for
_SHARPNESS = 4
_DISSENT = 0.3  # beside the error on the ring
_REMOTENESS = 0.2  # beside a patch's: a shift has to clear the whole hole


class _Correlator:
    """Compares a part of a level with every shift of it. A shift wraps round at the edges."""

    def __init__(self, level: Level, likeness: Likeness) -> None:
        self._level, self._likeness = level, likeness
        self._size = [next_fast_len(side * 9 // 8, real=True) for side in level.known.shape]
        values = level.features.permute(2, 0, 1)
        self._moments = torch.cat([level.known[None], values.square().sum(0, True), values])
        self._there = torch.fft.rfft2(self._moments, self._size)

    def _mismatch(self, ring: Tensor, hole: Tensor) -> Tensor:
        """By shift: the mean squared difference over `ring`, or infinity if too little is known."""
        weighted = torch.cat([hole[None] / hole.sum(), ring / ring.sum() * self._moments])
        spectra = torch.fft.rfft2(weighted, self._size).conj_physical_()
        here, there, colours = spectra[1:], self._there, slice(2, 2 + self._level.colours)
        squares = here[0] * there[1] + here[1] * there[0] - 2 * (here[2:] * there[2:]).sum(0)
        gaps = here[0] * there[colours] - here[colours] * there[0]
        sums = torch.fft.irfft2(
            torch.cat([spectra[:2] * there[0], squares[None], gaps]), self._size
        )
        cover, overlap, means = sums[0], sums[1], sums[2:] / sums[1].clamp_min(_LEAST_RING)
        costs = (means[0] - self._likeness.relit * means[1:].square().sum(0)).clamp_min_(0)
        return costs.masked_fill_((overlap < _LEAST_RING) | (cover < _LEAST_HOLE), math.inf)

    def best(self, ring: Tensor, hole: Tensor, count: int) -> Tensor:
        """Up to `count` shifts [K, 2] that match the weights `ring` and clear the area `hole`."""
        # Of two shifts that wrap to the same place, it is the one that keeps the hole's middle in.
        middle = hole.nonzero().sum(0) // hole.sum()
        down, across = (
            (torch.arange(side, device=ring.device) + centre) % side - centre
            for side, centre in zip(self._size, middle, strict=True)
        )
        way = torch.hypot(down[:, None].float(), across.float()) * self._level.scale
        remoteness = _REMOTENESS * self._likeness.remoteness
        scores = -(self._mismatch(ring, hole) + NOISE / 10) * (1 + remoteness * way)
        is_peak = scores == planes.largest_near(scores)
        scores, index = scores.masked_fill_(~is_peak, -math.inf).flatten().topk(count)
        index = index[scores.isfinite()]
        return torch.stack([down[index // len(across)], across[index % len(across)]], 1)


def _sectors(hole: Tensor) -> Tensor:
    """[H, W]: for each pixel, which is the nearest of a few points spread far apart in `hole`."""
    axes = (torch.arange(side, device=hole.device) for side in hole.shape)
    rows, columns = torch.meshgrid(*axes, indexing="ij")
    distances = [rows + columns]  # so that the first is the farthest from a corner
    for count in range(_SECTORS):
        nearest = torch.stack(distances[min(count, 1) :]).amin(0)
        row, column = divmod(int(torch.where(hole, nearest, -1).argmax()), hole.shape[1])
        distances.append((rows - row).square() + (columns - column).square())
    return torch.stack(distances[1:], 2).argmin(2)


def best_shifts(level: Level, likeness: Likeness) -> Tensor:
    """[K, 2]. There are none if no shift brings known pixels over the hole."""
    box, (height, width) = bounds(level.touched, 3 * _RING), level.known.shape
    margins = (box[1].start, width - box[1].stop, box[0].start, height - box[0].stop)
    touched = level.touched[box]
    distance, sectors = depth(~touched), _sectors(touched)
    ring = torch.exp(-distance / _RING) * (level.known[box] & (distance < 3 * _RING))

    correlator, found = _Correlator(level, likeness), [sectors.new_zeros(0, 2)]
    parts = [
        (sectors >= 0, _FOR_THE_WHOLE),
        *((sectors == n, _FOR_A_SECTOR) for n in range(_SECTORS)),
    ]
    for part, count in parts:
        weights, hole = F.pad(ring * part, margins), F.pad(touched & part, margins)
        if weights.any() and hole.any():
            found.append(correlator.best(weights, hole, count))
    return torch.cat(found).unique(dim=0)


def _fit(misses: Tensor, compared: Tensor, colours: int, relit: float) -> tuple[Tensor, Tensor]:
    """From what each shift misses the ring by: that, and its square, spread over the hole.

    Both vary slowly, so they are worked out at half the size.
    """
    squares = misses.square().sum(3, keepdim=True)
    share, squares, small = (planes.pooled(x, 2) for x in (compared, squares, misses))
    near = planes.blurred(torch.cat([share, squares, small[..., :colours]], 3))
    means = near[..., 1:] / near[..., :1].clamp_min(planes.TINY)
    errors = (means[..., :1] - relit * means[..., 1:].square().sum(3, keepdim=True)).clamp_min_(0)
    on_ring = torch.cat([errors, small / share.clamp_min(planes.TINY)], 3)
    spread = planes.membrane(on_ring, (share > 0).float())
    unseen = share.sum((0, 1)) == 0
    return spread[..., 1:], (spread[..., :1] + NOISE).masked_fill_(unseen, math.inf)


def _dissent(copies: Tensor, say: Tensor) -> Tensor:
    """How far each of `copies` [h, w, K, C] is from their mean, nearby.

    A shift can fit all of the ring and still bring some object into the middle. Few others do.
    """
    mean = (copies * say).sum(2, keepdim=True) / say.sum(2, keepdim=True).clamp_min(planes.TINY)
    return planes.blurred((copies - mean).square_().sum(3, keepdim=True))


def _blend(level: Level, shifts: Tensor, relit: float, box: Box) -> tuple[Tensor, Tensor]:
    """The shifted pictures in `box`, each where it fits the ring nearby; and where any reaches."""
    height, width = level.known.shape
    rows, columns = (torch.arange(s.start, s.stop, device=shifts.device) for s in box)
    rows, columns = rows[:, None, None] + shifts[:, 0], columns[None, :, None] + shifts[:, 1]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    there = (rows.clamp(0, height - 1) * width + columns.clamp(0, width - 1)).flatten()
    copies = level.features.flatten(0, 1).index_select(0, there).view(*inside.shape, -1)
    usable = (inside & level.known.flatten()[there].view_as(inside))[..., None]  # [h, w, K, 1]

    compared = (usable & level.known[box][:, :, None, None]).float()
    misses = (level.features[box][:, :, None] - copies).mul_(compared)
    correction, errors = _fit(misses, compared, level.colours, relit)
    copies += planes.enlarged(correction, 2, copies.shape)
    is_whole = planes.pooled(usable.float(), 2) == 1
    errors = errors + _DISSENT * _dissent(planes.pooled(copies, 2), is_whole / errors)
    say = planes.enlarged(errors**-_SHARPNESS, 2, copies.shape) * usable
    total = say.sum(2)
    return copies.mul_(say).sum(2) / torch.where(total > 0, total, 1), total > 0


def guess(level: Level, shifts: Tensor | None, relit: float) -> None:
    """Fill the hole of `level` from `shifts`, and smoothly wherever none of them reaches."""
    box = bounds(level.touched, 2 * _RING)
    features, settled = level.features[box], level.known[box][:, :, None]
    if shifts is not None and len(shifts):
        blend, reached = _blend(level, shifts, relit, box)
        features.copy_(torch.where(settled, features, blend))
        settled = settled | reached
    features.copy_(planes.membrane(features, settled.float()))

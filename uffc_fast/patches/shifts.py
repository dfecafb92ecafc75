"""A first guess for a hole, from the shifts of the picture that best repeat the ring round it.

A patch sees too little to carry a straight line or a regular pattern across a hole, but a shift
along the line, or by a period, does so in one piece (He and Sun, ECCV 2012). Every shift is tried,
by FFT.
"""

import math

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

from uffc_fast.patches import planes
from uffc_fast.patches.field import Likeness
from uffc_fast.patches.levels import Level, bounds, depth

_COUNT = 12
_RING = 5  # pixels in which the ring's weight falls to 1 / e; it ends at three times that
_LEAST_RING, _LEAST_HOLE = 0.6, 0.7  # the shares of each that a shift must find known pixels for
_SHARPNESS = 4
_REMOTENESS = 0.2  # beside a patch's: a shift has to clear the whole hole
_NOISE = 1e-4


def _ring(level: Level) -> Tensor:
    """Weights [H, W] that add up to one."""
    box, weights = bounds(level.touched, 3 * _RING), level.features.new_zeros(level.known.shape)
    distance = depth(~level.touched[box])
    weights[box] = torch.exp(-distance / _RING) * (level.known[box] & (distance < 3 * _RING))
    return weights / weights.sum().clamp_min(planes.TINY)


def best_shifts(level: Level, likeness: Likeness) -> Tensor:
    """[K, 2], the best first. There are none if no shift brings known pixels over the hole."""
    size = [next_fast_len(side * 3 // 2, real=True) for side in level.known.shape]

    def spectrum(x: Tensor) -> Tensor:
        return torch.fft.rfft2(x, size)

    def by_shift(product: Tensor) -> Tensor:
        return torch.fft.irfft2(product, size)

    ring, touched = _ring(level), level.touched.float()
    values = level.features.permute(2, 0, 1) * level.known
    squares, colours = values.square().sum(0), slice(level.colours)
    known_there, values_there = spectrum(level.known.float()), spectrum(values)
    ring_here, values_here = spectrum(ring).conj(), spectrum(ring * values).conj()

    overlap = by_shift(ring_here * known_there)
    cover = by_shift(spectrum(touched / touched.sum()).conj() * known_there)
    errors = by_shift(
        ring_here * spectrum(squares)
        + spectrum(ring * squares).conj() * known_there
        - 2 * (values_here * values_there).sum(0)
    )
    gaps = by_shift(ring_here * values_there[colours] - values_here[colours] * known_there)
    share = overlap.clamp_min(_LEAST_RING)
    costs = (errors / share - likeness.relit * (gaps / share).square().sum(0)).clamp_min(0)

    down, across = (torch.fft.fftfreq(n, 1 / n, device=costs.device).round() for n in size)
    way = torch.hypot(down[:, None], across) * level.scale
    costs = (costs + _NOISE / 10) * (1 + _REMOTENESS * likeness.remoteness * way)
    costs[(overlap < _LEAST_RING) | (cover < _LEAST_HOLE) | (way == 0)] = math.inf
    costs[costs > -F.max_pool2d(-costs[None], 3, 1, 1)[0]] = math.inf  # only the local minima
    lowest, index = costs.flatten().topk(_COUNT, largest=False)
    index = index[lowest.isfinite()]
    return torch.stack([down[index // size[1]], across[index % size[1]]], 1).long()


def _local_mean(x: Tensor) -> Tensor:
    return planes.blurred(planes.blurred(planes.blurred(x)))


def _blend(level: Level, shifts: Tensor, relit: float, box: tuple[slice, slice]) -> Tensor:
    """[h, w, C + 1]: the shifted pictures, each where it fits the ring nearby; and if any did."""
    height, width = level.known.shape
    rows, columns = (torch.arange(s.start, s.stop, device=shifts.device) for s in box)
    rows, columns = rows[:, None, None] + shifts[:, 0], columns[None, :, None] + shifts[:, 1]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    there = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
    copies, usable = level.features[there], (inside & level.known[there])[..., None]  # [h, w, K, C]

    both = (usable & level.known[box][:, :, None, None]).float()
    misses = (level.features[box][:, :, None] - copies) * both
    count = _local_mean(both).clamp_min(planes.TINY)
    errors = _local_mean(misses.square().sum(3, keepdim=True)) / count
    errors -= relit * (_local_mean(misses) / count).square().sum(3, keepdim=True)
    spread = planes.membrane(torch.cat([misses, errors.clamp_min(0)], 3), both)
    say = usable * (spread[..., -1:] + _NOISE) ** -_SHARPNESS
    mean = ((copies + spread[..., :-1]) * say).sum(2) / say.sum(2).clamp_min(planes.TINY)
    return torch.cat([mean, usable.any(2)], 2)


def guess(level: Level, shifts: Tensor, relit: float) -> None:
    """Fill the hole of `level` from `shifts`, and smoothly wherever none of them reaches."""
    box = bounds(level.touched, 3 * _RING)
    features, settled = level.features[box], level.known[box][:, :, None]
    if len(shifts):
        blend = _blend(level, shifts, relit, box)
        features.copy_(torch.where(settled, features, blend[:, :, :-1]))
        settled = settled | (blend[:, :, -1:] > 0)
    features.copy_(planes.membrane(features, settled.float()))

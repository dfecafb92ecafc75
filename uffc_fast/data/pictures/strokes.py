"""From how far each pixel of a mask is from its ground to the strokes that were drawn.

A stroke ends at half of its own strength, which leaves a soft edge where it was drawn. Strokes are
taken from the strongest down, so that a dim one is not lost beside a bright one. What is left is
the fading edge of a stroke, or noise.
"""

import numpy as np
from scipy import ndimage

LOSSY_NOISE = 3 / 255  # of white: what a lossy format adds, even far from an edge
_RINGING_REACH = 16  # pixels: JPEG's noise stays in the blocks that an edge crosses
_EIGHT_WAYS = np.ones((3, 3), bool)


class Unclear(Exception):
    """The mask has no flat ground, or its paint looks like a picture."""


def grown(area: np.ndarray, radius: int) -> np.ndarray:
    """A boolean area with `radius` more pixels each way."""
    return ndimage.maximum_filter(area, 2 * radius + 1)


def bounds(area: np.ndarray, margin: int = 0) -> tuple[slice, slice]:
    """The box round the true pixels, of which there must be some."""
    rows, columns = np.flatnonzero(area.any(1)), np.flatnonzero(area.any(0))
    return (
        slice(max(rows[0] - margin, 0), rows[-1] + 1 + margin),
        slice(max(columns[0] - margin, 0), columns[-1] + 1 + margin),
    )


def connected_to(seeds: np.ndarray, area: np.ndarray) -> np.ndarray:
    """The connected parts of `area` that hold a seed."""
    labels, count = ndimage.label(area, _EIGHT_WAYS)
    chosen = np.zeros(count + 1, bool)
    chosen[labels[seeds & area]] = True
    return chosen[labels]


def _peaks(strength: np.ndarray) -> np.ndarray:
    """Pixels that are stronger than all four of their neighbours: noise has many, paint few."""
    peaks = np.zeros(strength.shape, bool)
    middle = strength[1:-1, 1:-1]
    above_both_rows = (middle > strength[:-2, 1:-1]) & (middle > strength[2:, 1:-1])
    above_both_columns = (middle > strength[1:-1, :-2]) & (middle > strength[1:-1, 2:])
    peaks[1:-1, 1:-1] = above_both_rows & above_both_columns
    return peaks


def _fade(strength: np.ndarray, stroke: np.ndarray, peak: float) -> int:
    """How many pixels the edge of a stroke takes to fade out, judged by its slope."""
    drops = []
    for values, inside in ((strength, stroke), (strength.T, stroke.T)):
        edge = inside[1:] != inside[:-1]
        drops.append(np.abs(values[1:][edge].astype(np.float32) - values[:-1][edge]))
    every = np.concatenate(drops)
    if not every.size:
        return 0
    slope = max(float(np.percentile(every, 60)), peak / 200)
    return int(1.4 * peak / slope + 0.5)


def _ground_noise(values: np.ndarray, grains: np.ndarray, peak: float) -> float:
    """The strength up to which the ground itself varies, given its pixels and its peaks."""
    noise = 0.0
    if grains.size > max(values.size / 100, 8):  # as in a scan
        noise = 3 * float(np.median(grains))
    elif np.count_nonzero(values) > 0.9 * values.size:  # uneven, as in a network's output
        noise = min(16 * float(np.median(values)), peak / 3)
    if noise > peak / 3 or np.count_nonzero(values > peak / 7) > 0.9 * values.size:
        raise Unclear
    return noise


def _ringing(strength: np.ndarray, edges: np.ndarray, ripples: np.ndarray, peak: float) -> float:
    """The strength up to which pixels near a stroke are the ripples of lossy compression.

    `ripples` are the peaks there. Unlike those of a dim stroke, they lie all along the `edges`.
    """
    ripples = ripples[ripples < peak / 4]
    if ripples.size < 4 or ripples.min() == ripples.max():
        return 0
    beside = grown(edges, 1) & ~edges
    disturbed = grown((strength > 0) & ~edges, 2)
    if np.count_nonzero(disturbed & beside) < np.count_nonzero(beside) / 4:
        return 0
    return min(2.5 * float(np.percentile(ripples, 90)), peak / 3)


def _check_flat(strength: np.ndarray, stroke: np.ndarray, peaks: np.ndarray, peak: float) -> None:
    inside = stroke & ~grown(~stroke, 2)
    values = strength[inside]
    if values.size > 50 and np.count_nonzero(peaks & inside) > values.size / 50:
        low, high = np.percentile(values.astype(np.float32), (10, 90))
        if high - low > peak / 5:
            raise Unclear


def strokes(strength: np.ndarray, least: float = 0) -> np.ndarray:
    """All that was drawn, given [H, W] that is 0 on the ground. Up to `least` is taken for noise.

    Raises `Unclear` if there is no telling paint from ground.
    """
    hole = np.zeros(strength.shape, bool)
    peak = float(strength.max())
    if peak <= least:
        return hole
    marked = strength > 0
    if np.count_nonzero(strength == peak) == np.count_nonzero(marked):
        return marked
    box = bounds(marked, _RINGING_REACH)
    hole[box] = _soft_strokes(strength[box], peak, least)
    return hole


def with_thin_strokes_whole(hole: np.ndarray, strength: np.ndarray) -> np.ndarray:
    """`hole`, as `strokes` found it in `strength`, without the gaps that a lossy format makes.

    Such a format keeps colour at half size, so a thin line fades and swells along its length.
    """
    if not hole.any():
        return hole
    box = bounds(strength > LOSSY_NOISE * strength.max())
    found, part = hole[box], strength[box]
    by_thick = grown(~grown(~found, 3), 6)
    thin = found & ~by_thick
    whole = hole.copy()
    if thin.any():
        whole[box] |= connected_to(thin, (part > np.median(part[thin]) / 3) & ~by_thick)
    return whole


def _soft_strokes(strength: np.ndarray, peak: float, least: float) -> np.ndarray:
    peaks = _peaks(strength)
    hole = strength > peak / 2
    _check_flat(strength, hole, peaks, peak)
    fade = _fade(strength, hole, peak)
    edges = grown(hole, fade)
    near = grown(hole, _RINGING_REACH)
    far = ~(near | edges)
    ground = far if far.mean() > 0.1 else ~hole
    ringing = _ringing(strength, edges, strength[near & peaks], peak)
    if ringing:  # then it was once saved in a lossy format, whatever it is in now
        least = max(least, LOSSY_NOISE * peak)
    noise = max(_ground_noise(strength[ground], strength[ground & peaks], peak), least)
    ripples = max(ringing, noise, 4 * least)
    # Ripples rise and fall from pixel to pixel, so a solid patch stands out at a lower strength.
    is_solid = ndimage.minimum_filter(strength, 5) > max(ripples / 2, noise)

    while True:
        is_paint = (strength > ripples) | is_solid | (~near & (strength > noise))
        # Paint within a fading edge belongs to that edge, unless there is ground between them.
        rest = is_paint & ~(edges & connected_to(hole, is_paint | hole))
        if not rest.any():
            return hole
        peak = float(strength[rest].max())
        strong = (strength > peak / (3 if ripples > noise else 2)) & ~hole
        # A stroke goes on among ripples that are as strong, and across the edge that it meets.
        stroke = connected_to(rest & strong, strong & (rest | ~edges))
        stroke |= strong & grown(stroke, fade)
        hole |= stroke
        edges |= grown(stroke, _fade(strength, stroke, peak))
        if ripples > noise:
            near |= grown(stroke, _RINGING_REACH)

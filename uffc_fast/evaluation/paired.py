"""How far one method's scores lie from another's on the same cases, and how sure that is."""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95


class Difference(TypedDict):
    """A mean difference, and its confidence interval. One photo gives no interval."""

    mean: float
    low: float | None
    high: float | None


def difference(
    scores: Sequence[float], baseline: Sequence[float], photos: Sequence[str]
) -> Difference:
    """`scores` less `baseline`, case by case, with Student's interval.

    The cases of one photo are not independent, so the error is clustered by their `photos`. With
    one case a photo, that is the paired t interval.
    """
    gaps = np.subtract(scores, baseline)
    mean = float(gaps.mean())
    _, photo_of_case = np.unique(photos, return_inverse=True)
    totals = np.bincount(photo_of_case, weights=gaps - mean)
    count = len(totals)
    if count < 2:
        return {"mean": mean, "low": None, "high": None}
    error = math.sqrt(count / (count - 1) * float(totals @ totals)) / len(gaps)
    reach = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * error
    return {"mean": mean, "low": mean - reach, "high": mean + reach}

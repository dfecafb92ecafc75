import numpy as np
import pytest

from uffc_fast.data.masks import KINDS, random_mask


def shares(kind, height, width, count=150):
    rng = np.random.default_rng(0)
    return np.array([random_mask(kind, rng, height, width).mean() for _ in range(count)])


@pytest.mark.parametrize("size", [(32, 32), (64, 200)])
@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        *[(f"{n}-{n + 10}", n / 100, (n + 10) / 100) for n in (10, 20, 30, 40)],
        *[
            ("mixed", 0.1, 0.5),
            ("under-50", 0.24, 0.5),
            ("over-50", 0.5, 0.9999),
            ("uffc", 0.24, 0.9999),
        ],
        *[("centre", 0.38, 0.42), ("expansion", 0.47, 0.77), ("lama", 0.0001, 0.9999)],
    ],
)
def test_share_hidden(kind, low, high, size):
    found = shares(kind, *size, 40)
    assert low <= found.min() and found.max() <= high


@pytest.mark.parametrize("kind", ["lama", "uffc"])
def test_the_share_does_not_fall_with_resolution(kind):
    assert shares(kind, 512, 512).mean() == pytest.approx(shares(kind, 64, 64).mean(), abs=0.04)


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_mask_has_the_size_asked(kind):
    mask = random_mask(kind, np.random.default_rng(0), 1300, 1901)
    assert mask.shape == (1300, 1901) and mask.dtype == bool and mask.any()

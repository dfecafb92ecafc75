"""The detail that a reduced fill gets, with the true picture standing in for the model."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import uffc_fast as uf
from support import DEVICE, picture, small_model
from uffc_fast.patches import planes
from uffc_fast.patches.complete import complete
from uffc_fast.patches.detail import add_detail

Y, X = np.mgrid[:203, :222]
HOLE = (abs(Y - 100) < 44) & (abs(X - 110) < 46)


def detailed(photo, shrink, under=np.nan):
    """The grey `photo` with its hole reduced, and then enlarged with detail and without."""
    truth, hole = torch.tensor(photo, dtype=torch.float32)[:, :, None], torch.tensor(HOLE)
    small = planes.pooled(truth, shrink)
    given = (x.to(DEVICE) for x in (truth.masked_fill(hole[..., None], under), ~hole, hole, small))
    result = photo.copy()
    result[HOLE] = add_detail(*given, shrink)[:, 0].cpu()
    return result, planes.enlarged(small, shrink, photo.shape, "bicubic")[:, :, 0].numpy()


@pytest.mark.parametrize("shrink", [2, 3, 4, 9])
def test_the_grain_is_the_photos_and_the_shapes_are_the_models(shrink):
    rng = np.random.default_rng(0)
    shapes = 0.5 + 1.5 * ndimage.gaussian_filter(rng.normal(size=X.shape), 8)
    photo = shapes + rng.normal(0, 0.03, X.shape)
    result, bicubic = detailed(photo, shrink)
    assert 0.8 < (result - shapes)[HOLE].std() / 0.03 < 1.2
    assert (bicubic - shapes)[HOLE].std() / 0.03 < 0.6
    assert np.abs(ndimage.gaussian_filter(result - photo, 1.5 * shrink))[HOLE].mean() < 0.002
    assert np.array_equal(result, detailed(photo, shrink, under=1)[0])


@pytest.mark.parametrize("slope", [0.07, 0.4, 0.9])
def test_a_straight_edge_is_sharper_than_bicubics_and_no_more_jagged(slope):
    above = (Y - 100 - slope * (X - 110) + 0.5).clip(0, 1)
    photo = 0.25 + 0.5 * above + np.random.default_rng(0).normal(0, 0.01, X.shape)

    def wobble(picture):
        """Of where the edge crosses each column, in pixels."""
        near = abs(Y - 100 - slope * (X - 110)) < 6
        return (((picture - photo) / 0.5) * near).sum(0)[75:145].std()

    result, bicubic = detailed(photo, 4)
    assert np.abs(result - photo)[HOLE].max() < np.abs(bicubic - photo)[HOLE].max()
    assert wobble(result) < max(wobble(bicubic), 0.15)


def test_the_switch_changes_only_what_was_reduced():
    model, photo = small_model(), picture(222, 203)
    hole = HOLE.copy()
    hole[3:7, 3:7] = True
    on, off = (uf.inpaint(model, photo, hole, detail=detail) for detail in (True, False))
    assert np.array_equal(on[~HOLE], off[~HOLE])
    assert (on != off).any(2)[HOLE].mean() > 0.9


def test_the_search_stays_on_its_device_and_repeats_itself():
    photo, hole = (
        torch.tensor(picture(222, 203), device=DEVICE) / 255,
        torch.tensor(HOLE).to(DEVICE),
    )
    first, second = (complete(photo, ~hole, hole) for _ in range(2))
    assert first.device == DEVICE and torch.equal(first, second)

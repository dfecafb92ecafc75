"""The fill with no model, through `uf.inpaint`."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

import uffc_fast as uf
from support import picture, uffc

Y, X = np.mgrid[:192, :224]
HOLE = (Y - 90) ** 2 + (X - 115) ** 2 < 34**2


def filled(photo, hole=HOLE):
    return uf.inpaint(None, np.where(hole, 0, photo), hole)


@pytest.mark.parametrize(
    "pattern",
    [
        (X // 11 + Y // 11) % 2,
        (X + 2 * Y) % 7 < 3,
        abs(2 * (Y - 90) - (X - 115)) < 5,
        Y > 97,
        (Y % 14 < 2) | ((X + Y // 14 % 2 * 13) % 26 < 2),
    ],
    ids=["checks", "fine stripes", "a slanted line", "a horizon", "bricks"],
)
def test_lines_and_patterns_carry_through(pattern):
    photo = 0.2 + 0.6 * pattern + np.random.default_rng(0).normal(0, 0.01, X.shape)
    assert ((filled(photo) > 0.5) != pattern)[HOLE].mean() < 0.005


@pytest.mark.parametrize("slope", [0, 0.3])
def test_a_thin_line_on_a_mottled_wall_crosses_a_wide_hole(slope):
    rows, columns = np.mgrid[:360, :420]
    rng = np.random.default_rng(0)
    wall = 0.7 + ndimage.gaussian_filter(rng.normal(0, 0.8, rows.shape), 9)
    distance = abs(rows - 190 - slope * (columns - 210))
    photo = wall - 0.2 * np.exp(-(distance**2) / 2) + rng.normal(0, 0.005, rows.shape)
    hole = (abs(rows - 180) < 65) & (abs(columns - 210) < 80)
    result = filled(photo, hole)
    on_it, beside = (
        np.where(near, result, np.nan) for near in (distance < 2, abs(distance - 5) < 1)
    )
    assert (np.nanmean(beside, 0) - np.nanmin(on_it, 0))[130:290].min() > 0.08


def test_grain_is_kept_and_the_light_has_no_seam():
    light = 0.8 - ((Y - 90) ** 2 + (X - 80) ** 2) / 60_000 + X / 2000
    grain = np.random.default_rng(0).normal(0, 0.02, X.shape)
    left = filled(light + grain) - light
    assert 0.6 < left[HOLE].std() / 0.02 < 1.3
    rim = HOLE & ((Y - 90) ** 2 + (X - 115) ** 2 > 31**2)
    assert max(abs(left[rim & side].mean()) for side in (X < 100, X > 130, Y < 75, Y > 105)) < 0.006


def test_16_bits_are_not_cut_to_8():
    photo = (30_000 + 40 * (X // 4 % 2)).astype(np.uint16)
    result = filled(photo)
    assert result.dtype == np.uint16 and np.abs(result - photo.astype(int)).max() <= 1


def test_four_inks_are_copied_together():
    inks = (
        np.random.default_rng(0).integers(0, 256, (12, 14, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    )
    image = Image.frombytes("CMYK", HOLE.shape[::-1], np.dstack([inks, inks[:, :, 0]]).tobytes())
    result = np.array(uf.inpaint(None, image, HOLE)).astype(int)
    assert np.abs(result[:, :, 3] - result[:, :, 0]).max() <= 1


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    size=st.tuples(st.integers(2, 130), st.integers(1, 130)),
    boxes=st.lists(st.tuples(*[st.floats(0, 1)] * 4), min_size=1, max_size=4),
    specks=st.sampled_from([0, 0.01, 0.5]),
)
def test_any_hole_is_filled_the_same_whatever_is_under_it(size, boxes, specks):
    hole = np.random.default_rng(0).random(size) < specks
    for top, left, down, across in boxes:
        row, column = int(top * size[0]), int(left * size[1])
        hole[row : row + 1 + int(down * size[0]), column : column + 1 + int(across * size[1])] = 1
    hole[-1, -1], hole[0, 0] = True, False
    photo = 0.4 + picture(*size[::-1]) / 255 / 5
    first, second = (
        uf.inpaint(None, np.where(hole[..., None], under, photo), hole, large_hole=True)
        for under in (np.nan, 1)
    )
    assert np.array_equal(first, second) and np.array_equal(first[~hole], photo[~hole])
    assert first.min() > 0.2 and first.max() < 0.8


def test_evaluate_scores_it_as_inpaint_fills(photos, tmp_path):
    options = ["--size", 48, "--kind", "centre", "--metric", "psnr", "--json", tmp_path / "a.json"]
    assert uffc("evaluate", photos, "--no-model", *options) == 0
    functions = {"no model": lambda photo, hole: uf.inpaint(None, photo, hole)}
    expected = uf.evaluate(photos, functions, size=48, kinds=["centre"], scores=["psnr"])
    assert json.loads((tmp_path / "a.json").read_text())["tables"] == expected["tables"]

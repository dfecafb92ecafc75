"""`uf.inpaint`, its windows, and the packed model."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import uffc_fast as uf
from support import error, picture, small_model
from uffc_fast.data.pictures.strokes import grown
from uffc_fast.inference import by_model, by_patches, fit, windows
from uffc_fast.inference.channels import Gap
from uffc_fast.inference.runner import Runner
from uffc_fast.metrics.fidelity import psnr
from uffc_fast.training.tasks import single_photo


def box_hole(width, height):
    hole = np.zeros((height, width), bool)
    hole[height // 3 : height // 2 + 1, width // 3 : width // 2 + 1] = True
    return hole


@pytest.mark.parametrize("size", [(2, 1), (1, 9), (31, 23), (101, 67)])
@pytest.mark.parametrize("full", [False, True])
def test_any_size_and_only_the_hole_changes(size, full):
    model, photo, hole = small_model(), picture(*size), box_hole(*size)
    hole[0, 0] = False
    result = uf.inpaint(model, photo, hole, full=full)
    assert result.dtype == np.uint8 and np.array_equal(result[~hole], photo[~hole])
    assert np.array_equal(
        result, uf.inpaint(model, np.where(hole[..., None], 7, photo), hole, full=full)
    )


def test_every_kind_in_gives_that_kind_out():
    model, photo, hole = small_model().train(), picture(40, 32), box_hole(40, 32)
    image, mask = torch.tensor(photo).permute(2, 0, 1) / 255, torch.tensor(hole)[None].float()
    batch = uf.inpaint(model, torch.stack([image, image]), torch.stack([mask, 0 * mask]), full=True)
    assert model.training and torch.equal(batch[1], image)
    torch.testing.assert_close(batch[:1], model.eval().complete(image[None], mask[None]))
    expected = batch[0].permute(1, 2, 0).numpy()
    for given_, top in [(photo, 255), (photo.astype(np.uint16) * 257, 65535), (photo / 255, 1)]:
        result = uf.inpaint(model, given_, hole, full=True)
        assert result.dtype == given_.dtype and np.abs(result / top - expected).max() < 0.51 / 255


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "I"])
def test_pil_modes(mode):
    image, hole = (
        Image.fromarray(picture(41, 32)).convert("L" if mode[0] == "I" else mode).convert(mode),
        box_hole(41, 32),
    )
    result = uf.inpaint(small_model(), image, Image.fromarray(hole))
    before, after = np.array(image), np.array(result)
    assert result.mode == mode and np.array_equal(after[~hole], before[~hole])
    assert not np.array_equal(after[hole], before[hole])


def test_invert_dilate_and_masks_that_are_wrong(caplog):
    model, photo, hole = small_model(), picture(40, 32), np.zeros((32, 40), bool)
    assert np.array_equal(uf.inpaint(model, photo, hole), photo) and "is empty" in caplog.text
    hole[10:12, 10:12] = True
    grown = np.zeros_like(hole)
    grown[7:15, 7:15] = True
    assert np.array_equal(
        uf.inpaint(model, photo, ~hole, invert=True, dilate=3), uf.inpaint(model, photo, grown)
    )
    with pytest.raises(uf.InputError, match="mask is 32x40, but the photo is 40x32"):
        uf.inpaint(model, photo, hole.T)
    with pytest.raises(uf.InputError, match=r"\(40x32\) covers all of the photo \(40x32\)"):
        uf.inpaint(model, photo, hole | True)
    with pytest.raises(uf.InputError, match="runs from 0 to 1"):
        uf.inpaint(model, photo.astype(float), hole)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    size=st.tuples(st.integers(2, 700), st.integers(1, 700)),
    boxes=st.lists(st.tuples(*[st.floats(0, 1)] * 4), min_size=1, max_size=5),
)
def test_windows_fill_each_pixel_once_from_known_ones_and_stay_small(size, boxes):
    hole, reach = np.zeros(size, bool), windows.Reach.of(32)
    for top, left, down, across in boxes:
        row, column = int(top * size[0]), int(left * size[1])
        hole[
            row : row + 1 + int(down**3 * size[0]), column : column + 1 + int(across**3 * size[1])
        ] = True
    hole[-1, -1], hole[0, 0] = True, False
    planes, remaining = np.where(hole, np.nan, 0.5)[..., None], hole.copy()

    def network(images, unknown):
        assert unknown[0].numel() <= 2.25 * reach.window**2
        seen = images.movedim(1, 3)[~unknown]
        torch.testing.assert_close(seen, torch.full_like(seen, 0.5))
        assert not unknown.flatten(1).all(1).any()
        return torch.full_like(images, 0.5)

    by_model.fill([Gap(planes, hole, remaining)], network, reach)
    assert sum(window.target.sum() for window in windows.windows(hole, reach)) == hole.sum()
    assert not remaining.any()
    np.testing.assert_allclose(planes, 0.5, atol=1e-5)


def test_a_thick_hole_is_reduced_and_a_long_one_is_not():
    hole = np.zeros((3000, 4000), bool)
    hole[100:110], hole[1000:2500, 1000:2500] = True, True
    blob, *wire = windows.windows(hole, windows.Reach.of(256))
    assert len(wire) > 1 and {w.shrink for w in wire} == {1} and blob.shrink == 4


def test_a_thin_part_is_not_reduced_with_the_thick_one_that_it_touches():
    blob = np.zeros((2000, 3000), bool)
    blob[500:1500, 1000:2000] = True
    hole = blob.copy()
    hole[990:1030] = hole[::50, ::50] = True
    is_reduced = np.zeros_like(hole)
    for window in windows.windows(hole, windows.Reach.of(256)):
        is_reduced[window.box][window.core] |= window.target & (window.shrink > 1)
    assert is_reduced[blob].all() and not is_reduced[~grown(blob, 24)].any()


def test_a_reduced_window_lands_in_the_right_place():
    ramp = np.add.outer(np.arange(300), 2 * np.arange(300))[..., None] / 900
    planes, hole = ramp.copy(), box_hole(300, 300)
    reach = windows.Reach(32, 16, 24, 64)
    (window,) = windows.windows(hole, reach)
    truth, _ = by_model.reduced(ramp[window.box], np.zeros_like(hole)[window.box], window.shrink)
    by_model.fill([Gap(planes, hole, hole.copy())], lambda *_: truth[None].clone(), reach)
    assert window.shrink > 1 and np.abs(planes - ramp).max() < 0.5 / 900


@pytest.mark.parametrize("unit", ["uffc", "ffc", "spatial", "priors"])
def test_packing_changes_nothing(unit, priors):
    model = small_model(**priors) if unit == "priors" else small_model(unit=unit)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1)
    image, hole = torch.rand(3, 40, 56), torch.tensor(box_hole(56, 40))
    expected = Runner(model)(image, hole)
    for backend in ("torch", "reference"):
        with uf.use_backend(backend):
            assert error(Runner(model, pack=True)(image, hole), expected) < 1e-5
    assert torch.equal(Runner(model)(image, hole), expected)
    half = Runner(model, "bfloat16", pack=True)(image, hole)
    assert 40 < psnr(*(x[None, :, hole, None] for x in (half, expected))) < 100


def test_learning_from_the_photo_continues_stripes_and_never_looks_under_the_mask():
    stripes = np.tile(np.arange(40) // 4 % 2 * 200 + 20, (40, 1)).astype(np.uint8)
    hole = np.zeros((40, 40), bool)
    hole[14:26, 13:27] = True
    result = uf.inpaint(None, np.where(hole, 0, stripes), hole, steps=10, precision="float32")
    assert np.abs(result[hole] - stripes[hole].astype(int)).mean() < 25  # a flat fill scores 100
    fills = [uf.inpaint(None, np.where(hole, v, stripes), hole, steps=2) for v in (0, 255)]
    assert np.array_equal(*fills)


def test_a_learned_fill_guides_the_search_and_none_of_its_mesh_comes_through():
    y, x = np.mgrid[:160, :160]
    photo = 0.3 + 0.4 * (np.hypot(y - 30, x - 30) < 25)[..., None]
    hole = np.hypot(y - 100, x - 100) < 36
    guide = (
        photo
        + (hole * (0.4 * (np.hypot(y - 100, x - 100) < 25) + 0.1 * (-1) ** (x + y)))[..., None]
    )
    alone, guided = photo.copy(), photo.copy()
    by_patches.fill(Gap(alone, hole, hole.copy()), torch.device("cpu"))
    by_patches.fill(Gap(guided, hole, hole.copy()), torch.device("cpu"), guide)
    middle = np.s_[90:110, 90:110, 0]
    assert alone[middle].max() < 0.31 and guided[middle].mean() > 0.35
    assert np.abs(np.diff(guided[middle])).mean() < 0.02  # the guide's is 0.2


@pytest.mark.parametrize(("errors", "best"), [([1, 2, 2, 2], 0), ([5, 4, 3, 4, 4, 4], 2)])
def test_fit_stops_when_it_stops_improving_and_keeps_its_best(monkeypatch, errors, best):
    model, checked = small_model(), []

    def scripted(task, _):
        checked.append(copy.deepcopy(task.ema.state_dict()))
        return errors[len(checked) - 1]

    monkeypatch.setattr(single_photo, "_mean_error", scripted)
    recipe = fit.Recipe(steps=50, batch=1, crop=32, thickest=16, check_every=1, patience=3)
    hole = box_hole(128, 128)
    fitted, _ = fit.fit(Gap(picture(128, 128), hole, hole), model, recipe=recipe)
    assert len(checked) == len(errors)
    torch.testing.assert_close(checked[0], model.state_dict())
    torch.testing.assert_close(fitted.state_dict(), checked[best], rtol=0, atol=0)
    assert any(not torch.equal(checked[best][key], value) for key, value in checked[-1].items())

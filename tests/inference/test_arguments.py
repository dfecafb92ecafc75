"""Boxes, erased parts, names, paths, lists and batches."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import uffc_fast as uf
from support import photo_folder, picture, small_model, uffc
from uffc_fast.inference import by_model, windows
from uffc_fast.inference.channels import Gap
from uffc_fast.inference.runner import Runner

PIXELS = picture(56, 48)
HOLE = np.zeros((48, 56), bool)
HOLE[5:20, 10:30] = True  # as in the `inpaint` fixture's mask.png


@pytest.fixture
def batches(monkeypatch):
    """The shape of each batch of holes that a network is given."""
    shapes, run = [], Runner.__call__
    monkeypatch.setattr(Runner, "__call__", lambda *a: shapes.append(a[2].shape) or run(*a))
    return shapes


def test_boxes_are_in_the_photo_as_it_is_seen_and_add_to_a_mask(inpaint):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(PIXELS)).save("a.png", exif=exif)
    hole = HOLE.copy()
    hole[40:, :6] = True
    assert uffc("inpaint", "a.png", "--box", "10,5,20,15", "--box", "-4, 40, 10, 99") == 0
    assert np.array_equal(Image.open("a_inpainted.png"), uf.inpaint(None, PIXELS, hole))
    assert inpaint("a.png", "--box", "0,40,6,8", "--out", "b.png") == 0
    assert np.array_equal((np.array(Image.open("b.png")) != PIXELS).any(2), hole)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a mask or --box"),
        (["--invert"], "invert has no effect"),
        (["--box", "1,2,3"], "a box is X,Y,W,H"),
        (["--box", "1,2,0,4"], "a box is X,Y,W,H"),
        (["--box", "1.5,2,3,4"], "a box is X,Y,W,H"),
        (["--box", "56,0,4,4"], "outside the photo, which is 56x48"),
        (["--box", "-9,0,4,4"], "outside the photo"),
        (["--box", "0,0,99,99"], "covers all of the photo"),
        (["--box", "1,2,3,4", "--no-detail"], "no effect"),
    ],
)
def test_a_mistaken_box_is_one_line(inpaint, arguments, cause):
    Image.fromarray(PIXELS).save("a.png")
    assert cause in uffc("inpaint", "a.png", *arguments) and not Path("a_inpainted.png").exists()


def test_an_erased_part_needs_no_mask(inpaint, caplog):
    erased = np.dstack([PIXELS, ~HOLE * np.uint8(255)])
    erased[5, 10:30, 3] = 200  # an eraser's soft edge
    expected = np.dstack([uf.inpaint(None, PIXELS, HOLE), np.full(HOLE.shape, 255)])
    assert np.array_equal(uf.inpaint(None, erased), expected)
    Image.fromarray(erased).save(photo_folder(Path("in"), 1) / "erased.png")
    assert "1 of 2 photos failed" in uffc("inpaint", "in", "--out", "out")
    assert np.array_equal(Image.open("out/erased.png"), expected)
    assert (
        "A trained model does better" in caplog.text and "photo0.png: nothing says" in caplog.text
    )
    assert "--overwrite" in uffc("inpaint", "in", "--out", "out")


def test_names_paths_and_lists(inpaint):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(PIXELS)).save("a.png", exif=exif)
    expected = uf.inpaint(uf.load("model.safetensors"), PIXELS, HOLE)
    result = uf.inpaint("model.safetensors", "a.png", Path("mask.png"), device="cpu")
    assert np.array_equal(result, expected) and np.array_equal(
        ImageOps.exif_transpose(result), expected
    )

    inpainter = uf.Inpainter(Path("model.safetensors"), device="cpu")
    other = picture(40, 32)
    first, second, third = inpainter(
        [Path("a.png"), PIXELS, other], ["mask.png", HOLE, np.zeros((32, 40), bool)]
    )
    assert isinstance(first, Image.Image) and np.abs(second - expected.astype(int)).max() <= 1
    assert np.array_equal(third, other) and inpainter([], HOLE) == []

    imagecodecs.imwrite("deep.png", PIXELS.astype(np.uint16) * 257)
    for cause, arguments in {
        "more bits a sample": (None, "deep.png", HOLE),
        "cannot read absent.png": (None, "absent.png", HOLE),
        "2 masks for 3 images": (None, [PIXELS] * 3, [HOLE] * 2),
        "the model must be": (PIXELS, HOLE),
        "the image must be": (None, [[1]], HOLE),
    }.items():
        with pytest.raises(uf.InputError, match=cause):
            uf.inpaint(*arguments)


def test_a_batch_in_either_layout_runs_as_one(batches):
    model, images = small_model(), torch.rand(3, 48, 56, 3)
    masks = torch.tensor(np.stack([HOLE, HOLE[::-1], HOLE[:, ::-1]])).float()
    result = uf.inpaint(model, images, masks, full=True)
    assert batches == [(3, 48, 56)] and result.shape == images.shape
    alone = model.complete(images.movedim(3, 1), masks[:, None]).movedim(1, 3)
    torch.testing.assert_close(result, alone)
    assert torch.equal(uf.inpaint(model, images, masks[..., None], full=True), result)
    assert np.array_equal(uf.inpaint(model, images.numpy(), masks.numpy(), full=True), result)
    assert torch.equal(
        uf.inpaint(model, images.movedim(3, 1), masks, full=True).movedim(1, 3), result
    )


def test_batches_of_windows_are_bounded_and_give_what_one_at_a_time_does(monkeypatch):
    hole = np.zeros((300, 900), bool)
    hole[150:154] = hole[20:280:80, 20::80] = True
    sizes = []

    def network(images, holes):
        """Every known pixel of a window shows in its fill."""
        sizes.append(holes.shape)
        return images.mean((2, 3), keepdim=True).expand_as(images).clone()

    def filled():
        planes = picture(900, 300) / 255
        by_model.fill([Gap(planes, hole, hole.copy())], network, windows.Reach.of(32))
        return planes

    monkeypatch.setattr(by_model, "BATCH_PIXELS", 10_000)
    together = filled()
    assert max(size[0] for size in sizes) > 4 and max(size.numel() for size in sizes) <= 10_000
    monkeypatch.setattr(by_model, "_LOOKAHEAD", 1)
    np.testing.assert_allclose(together, filled(), atol=1e-6)


def test_a_folder_runs_in_batches_and_one_failure_spoils_no_other(inpaint, batches, monkeypatch):
    folder = photo_folder(Path("in"), 3)
    assert inpaint("in", "--out", "out") == 0 and [shape[0] for shape in batches] == [3]

    def fussy(runner, images, holes, run=Runner.__call__):
        if (images.flatten(1).amax(1) == 0).any():
            raise uf.InputError("the model's output is not finite")
        return run(runner, images, holes)

    monkeypatch.setattr(Runner, "__call__", fussy)
    Image.new("RGB", (56, 48)).save(folder / "photo1.png")
    assert "1 of 3 photos failed" in inpaint("in", "--out", "again")
    assert sorted(path.name for path in Path("again").iterdir()) == ["photo0.png", "photo2.png"]

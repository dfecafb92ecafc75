"""Whole runs: resuming, being killed, fine-tuning, odd folders and several processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch
from PIL import Image

import uffc_fast as uf
from support import FIXTURES, ROOT, TOY, as_flags, logged, small_model, statistics, two_ranks, uffc
from uffc_fast.training import checkpoint
from uffc_fast.training.tasks.mae import choose_hidden
from uffc_fast.weights import tensors

ARCHITECTURE = ("model.width", "model.blocks")


def state(run):
    return tensors.read(run / checkpoint.CHECKPOINT)[0]


def log(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize(
    "more",
    [{}, {"preset": "tiny", "precision": "bfloat16", "size": 64, "min_size": 32, "size_cycle": 4}],
)
def test_resuming_is_exact(photos, tmp_path, recipe, more):
    settings = recipe | {"loss.self_perceptual_start": 2, "decay_steps": 6} | more
    uf.train(photos, tmp_path / "whole", **settings | {"steps": 6})
    uf.train(photos, tmp_path / "parts", **settings | {"steps": 3})
    model = uf.train(photos, tmp_path / "parts", resume=True, steps=6, workers=1)
    assert_identical(state(tmp_path / "parts"), state(tmp_path / "whole"))
    assert [r["step"] for r in log(tmp_path / "parts") if "l1" in r] == [1, 2, 3, 4, 5, 6]
    for name in ("model", "checkpoint"):
        assert_identical(
            uf.load(tmp_path / "parts" / f"{name}.safetensors").state_dict(), model.state_dict()
        )


def test_a_run_learns_and_leaves_its_files(photos, tmp_path):
    run = tmp_path / "run"
    uf.train(
        photos, run, "tiny", **TOY | {"steps": 40, "val_every": 10, "model.width": 4, "val": photos}
    )
    scores = [r for r in log(run) if "val_psnr" in r]
    assert scores[-1]["val_psnr"] > scores[0]["val_psnr"]
    header = tensors.read(run / checkpoint.CHECKPOINT)[1]
    assert header["best"] == min(r["val_perceptual"] for r in scores)
    assert len(list((run / "previews").iterdir())) == 4 and any((run / "tensorboard").iterdir())
    assert uf.load(run / "best.safetensors").config.equalize


def test_a_run_is_never_overwritten_or_invented(photos, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(uf.InputError, match="nothing to resume"):
        uf.train(photos, run, resume=True)
    uf.train(photos, run, "tiny", **TOY)
    before = state(run)
    with pytest.raises(uf.InputError, match="continue it with --resume"):
        uf.train(photos, run, "tiny", **TOY)
    with pytest.raises(uf.InputError, match="resuming cannot make it 8"):
        uf.train(photos, run, resume=True, model={"width": 8})
    with checkpoint.locked(run), pytest.raises(uf.InputError, match="another process"):
        uf.train(photos, run, resume=True)
    assert_identical(state(run), before)


def test_a_full_disk_leaves_the_last_checkpoint(photos, tmp_path, monkeypatch):
    run = tmp_path / "run"
    uf.train(photos, run, "tiny", **TOY)
    before = state(run)

    def half(_, path, __):
        path.write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", half)
    assert "No space left" in uffc("train", photos, "--out", run, "--resume", "--steps", 8)
    assert_identical(state(run), before)
    assert not list(run.glob(".partial*"))


def test_signals_and_kills_lose_nothing(photos, tmp_path):
    settings, run = (
        TOY | {"preset": "tiny", "steps": 100_000, "decay_steps": 50, "checkpoint_every": 2},
        tmp_path / "run",
    )
    for attempt, number in enumerate([signal.SIGINT, signal.SIGKILL, signal.SIGTERM]):
        lines = len(log(run)) if attempt else 0
        command = [
            "train",
            photos,
            "--out",
            run,
            *as_flags(settings | {"workers": 1}),
            *["--resume"] * bool(attempt),
        ]
        process = subprocess.Popen(
            [sys.executable, "-m", "uffc_fast", *command],
            cwd=ROOT,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        while (
            not (run / "log.jsonl").exists()
            or (run / "log.jsonl").read_text().count("\n") < lines + 3
        ):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        os.killpg(process.pid, number)
        output, step = (
            process.communicate(timeout=60)[1],
            tensors.read(run / checkpoint.CHECKPOINT)[1]["step"],
        )
        assert "Traceback" not in output
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number and step == log(run)[-1]["step"]
    uf.train(photos, tmp_path / "whole", **settings | {"steps": step})
    torch.testing.assert_close(state(run), state(tmp_path / "whole"), rtol=0, atol=0)


def test_unreadable_photos_are_named_once_and_counted(photos, tmp_path, caplog):
    (photos / "bad.jpg").write_text("not a picture")
    (photos / "cut.png").write_bytes((photos / "photo0.png").read_bytes()[:900])
    uf.train(photos, photos / "run", "tiny", **TOY | {"steps": 12})
    assert caplog.text.count("bad.jpg") == caplog.text.count("cut.png") == 1
    assert log(photos / "run")[-2]["unreadable"] == 2
    uf.train(photos, photos / "run", resume=True, steps=13)
    assert "changed" not in caplog.text  # its own previews are not photos
    for good in photos.glob("photo*"):
        good.unlink()
    shutil.rmtree(photos / "run")
    with pytest.raises(uf.InputError, match="none of the pictures"):
        uf.train(photos, tmp_path / "run", "tiny", **TOY)


def test_own_masks_and_held_out_photos(photos, tmp_path):
    from uffc_fast.training.config import resolve
    from uffc_fast.training.feed import Feed

    (photos / "masks").mkdir()
    mask = Image.new("1", (64, 64))
    mask.paste(1, (0, 0, 16, 64))
    mask.save(photos / "masks" / "left.png")
    feed = Feed(
        photos,
        tmp_path / "run",
        resolve.from_scratch({"size": 32, "mask_folder": str(photos / "masks")}),
    )
    assert len(feed.photos) == 5  # six, less one held out, and no mask
    assert feed.batches[0][0].mask.all(2)[:, 0].tolist() == [[True] * 8 + [False] * 24] * 10


def without_architecture(settings):
    return {k: v for k, v in settings.items() if k not in (*ARCHITECTURE, "warmup")}


def test_fine_tuning_is_gentle(photos, tmp_path, recipe, caplog):
    source, run = FIXTURES / "lama_tiny.weights.safetensors", tmp_path / "run"
    start = uf.load(source)
    settings = without_architecture(recipe) | {"steps": 2, "discriminator_warmup": 2}
    model = uf.train(photos, run, "lama", init=source, **settings)
    assert_identical(model.state_dict(), start.state_dict())  # only the discriminator has moved
    model = uf.train(photos, run, resume=True, steps=4)
    assert (model.config.unit, model.config.blocks, model.config.equalize) == ("ffc", 2, False)
    assert_identical(statistics(model), statistics(start))
    rate = 1e-4  # a tenth of the preset's; Adam has taken two steps of about that length
    assert logged(run, "lr")[4] == pytest.approx(rate)
    assert 0 < (model.decoder.head.weight - start.decoder.head.weight).abs().max() < 2 * rate
    assert "new discriminator" in caplog.text and "statistics are frozen" in caplog.text

    again = tmp_path / "again"
    uf.train(
        photos,
        again,
        "lama",
        init=run / checkpoint.CHECKPOINT,
        **without_architecture(recipe) | {"discriminator_lr": 0},
    )
    assert_identical(
        tensors.under(state(again), "discriminator."), tensors.under(state(run), "discriminator.")
    )
    assert log(again)[0]["step"] == 1 and "adversarial" in log(again)[0]


def test_fine_tuning_at_a_higher_resolution_keeps_the_position_map(photos, tmp_path):
    uf.save(small_model(), tmp_path / "small.safetensors")
    model = uf.train(
        photos,
        tmp_path / "run",
        init=tmp_path / "small.safetensors",
        **without_architecture(TOY) | {"size": 128},
    )
    assert (model.config.size, model.config.position_size) == (128, (4, 4))


def test_missing_weights_stop_the_run(photos, tmp_path):
    with pytest.raises(uf.InputError, match="need pretrained weights"):
        uf.train(photos, tmp_path / "run", **TOY | {"loss.resnet_weights": "missing.pth"})
    uf.train(photos, tmp_path / "run", "tiny", **TOY)  # and leave nothing in the way


def test_train_mae_then_far(photos, tmp_path, recipe, mae_folder):
    settings = {
        "batch": 2,
        "val_images": 1,
        "precision": "float32",
        "lr": 1e-2,
        "warmup": 0,
        "log_every": 1,
    }
    uf.train_mae(photos, tmp_path / "whole", init=mae_folder, steps=6, **settings)
    uf.train_mae(photos, tmp_path / "mae", init=mae_folder, steps=3, **settings)
    assert uffc("train-mae", photos, "--out", tmp_path / "mae", "--resume", "--steps", 6) == 0
    assert_identical(state(tmp_path / "mae"), state(tmp_path / "whole"))
    losses = [r["pixels"] for r in log(tmp_path / "mae") if "pixels" in r]
    assert losses[-1] < losses[0]

    source, run = FIXTURES / "lama_tiny.weights.safetensors", tmp_path / "far"
    far = {"model.mae": tmp_path / "mae", "model.mae_width": 16, "model.prior_attention": 2}
    uf.train(photos, run, "far", init=source, **without_architecture(recipe) | far)
    model = uf.train(photos, run, resume=True, steps=5)
    assert model.priors.feature_scales.all() and model.priors.attention_scales.all()
    assert uf.load(run).config.mae_digest == model.frozen.mae.digest


def test_the_mae_hides_touched_patches_first():
    mask = torch.zeros(2, 1, 256, 256)
    mask[0, :, 17, :], mask[1] = 1, 1
    hidden = choose_hidden(mask, torch.rand(2, 256))
    assert hidden.sum(1).tolist() == [192, 192] and hidden[0, 16:32].all()


def test_two_ranks(photos, tmp_path, recipe):
    first, second = two_ranks(photos, tmp_path, recipe | {"loss.self_perceptual_start": 0})
    assert not torch.equal(first["image"], second["image"])
    assert_identical(first["final"], second["final"])

    from uffc_fast.data.batches import Batch
    from uffc_fast.training.config import resolve
    from uffc_fast.training.tasks import networks
    from uffc_fast.training.tasks.inpainting import Inpainting

    config = resolve.from_scratch(json.loads((tmp_path / "settings.json").read_text()))
    grads = []
    for seen in (first, second):
        alone = Inpainting(config, torch.device("cpu"), networks.build(config))
        assert "r1" in alone.backward(Batch(seen["image"], seen["mask"]), alone.phase(0))
        grads.append(
            {
                n: torch.cat([p.grad.flatten() for p in net.parameters()])
                for n, net in alone.networks.items()
            }
        )
    for name in ("model", "discriminator"):
        torch.testing.assert_close(
            first[name], (grads[0][name] + grads[1][name]) / 2, rtol=1e-4, atol=1e-5
        )

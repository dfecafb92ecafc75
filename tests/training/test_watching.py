"""What a run says when it starts, and what it shows and logs as it goes."""

import json
import logging
import re
import time

import pytest

import uffc_fast as uf
from support import ROOT, TOY, logged, small_model, uffc


def test_a_run_opens_with_what_it_found(photos, tmp_path, caplog):
    caplog.set_level(logging.INFO, "uffc_fast")
    model = uf.train(photos, tmp_path / "run", "tiny", **TOY)
    uf.train(photos, tmp_path / "run", resume=True, steps=5)
    first, second = (line for line in caplog.messages if line.startswith("Device: CPU"))
    count = sum(p.numel() for p in model.parameters())
    found = f"in float32; 5 photos, 1 held out; {count:,} parameters; "
    assert caplog.messages[0] == first and first.endswith(f"{found}4 steps")
    assert second.endswith(f"{found}resumed from step 4 of 5")


def test_the_loss_is_shown_and_the_log_is_stamped_and_defined(photos, tmp_path, recipe, capsys):
    run, began = tmp_path / "run", time.time()
    uf.train(photos, run, **recipe | {"discriminator_warmup": 1, "log_every": 1})
    records = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
    stamps = [record["time"] for record in records]
    assert began - 1 < stamps[0] and stamps == sorted(stamps) and stamps[-1] < time.time() + 1

    last, losses = records[-2], logged(run, "loss")
    weights = {"adversarial": 10, "feature_matching": 100, "resnet": 30, "mae": 1}
    weights |= {"l1": 10, "frequency": 10, "wavelet": 10, "self_perceptual": 1}
    assert list(losses) == [2, 3, 4]  # the generator's, so none while it waits
    assert losses[4] == pytest.approx(sum(last[name] * w for name, w in weights.items()))
    assert f"loss {losses[4]:.4g}" in capsys.readouterr().err

    manual = (ROOT / "docs" / "training.md").read_text(encoding="utf-8")
    assert not {key for record in records for key in record} - set(re.findall(r"`(\w+)`", manual))


def test_plan_takes_its_architecture_from_init(tmp_path, capsys):
    uf.save(small_model("lama", width=16, blocks=3), tmp_path / "lama.safetensors")

    def plan(*options):
        assert uffc("plan", "--size", 256, *options) == 0
        return capsys.readouterr().out.split("\n", 1)

    title, table = plan("--init", tmp_path)
    assert title.startswith("tiny-lama")
    assert table == plan("--preset", "tiny-lama", "--set", "model.equalize=false")[1]
    assert table != plan("--init", tmp_path, "--preset", "tiny")[1]

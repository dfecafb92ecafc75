"""What only a card can show: CUDA graphs, and no wait for the device."""

import time

import pytest
import torch

import uffc_fast as uf
from support import DEVICE, GPU, TOY, assert_all_close, error, small_model, two_ranks
from uffc_fast.data.batches import Batch
from uffc_fast.graphs import Graphed
from uffc_fast.inference.runner import Runner
from uffc_fast.ops.backends import trial
from uffc_fast.training.config import resolve
from uffc_fast.training.memory import allocator
from uffc_fast.training.tasks import networks
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not GPU, reason="needs a GPU")


def test_graphed_steps_equal_eager_ones_and_never_sync(backend, recipe, caplog):
    config = resolve.from_scratch(recipe | {"lr": 1e-5, "discriminator_lr": 1e-5})
    batches = [
        Batch(torch.rand(2, 3, 32, 32), torch.rand(2, 1, 32, 32) > 0.7).to(DEVICE)
        for _ in range(12)
    ]
    results = []
    for graphs in (True, False):
        trainer = Trainer(Inpainting(config, DEVICE, networks.build(config)), graphs=graphs)
        with uf.use_backend(backend):
            results.append([trainer.step(batch, step) for step, batch in enumerate(batches)][-1])
            torch.cuda.set_sync_debug_mode("error")
            try:
                trainer.step(batches[0], 12)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert "without CUDA graphs" not in caplog.text
    assert_all_close(*({k: v for k, v in r.items() if "gradient" not in k} for r in results), 1e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_whole_run(photos, tmp_path, precision, caplog, recwarn):
    settings = TOY | {"device": "cuda", "precision": precision, "workers": 2, "steps": 20}
    uf.train(photos, tmp_path / "run", "tiny", **settings)
    model = uf.train(photos, tmp_path / "run", resume=True, steps=30)
    assert model.config.precision == precision and "without CUDA graphs" not in caplog.text
    assert not [warning for warning in recwarn if "capturable" in str(warning.message)]
    assert not torch.backends.cudnn.benchmark and torch.cuda.get_per_process_memory_fraction() == 1


def test_two_processes_keep_their_graphs(photos, tmp_path, recipe):
    """They share the one card, and so talk through gloo, as they would on Windows."""
    settings = recipe | {"device": "cuda:0", "steps": 10, "loss.self_perceptual_start": 0}
    # Not `auto`, which captures again when it moves on to the kernels.
    first, second = two_ranks(photos, tmp_path, settings | {"backend": "torch"})
    assert first["passes in Python"] == 8  # for each of two phases, three eager and a capture
    assert first["replays"] == 4
    torch.testing.assert_close(first["final"], second["final"], rtol=0, atol=0)


def test_a_spoilt_capture_leaves_the_card_usable(caplog):
    def waits(x, _):
        return x * torch.ones(1 << 26, device=DEVICE).sum().item()

    graphed, x, stream = (
        Graphed(waits, 0),
        torch.ones(1, device=DEVICE),
        torch.cuda.current_stream(),
    )
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    assert graphed(x) == 1 << 26 and "without CUDA graphs" in caplog.text
    assert torch.cuda.current_stream() == stream and torch.rand(1, device=DEVICE) < 1
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < before + (1 << 27)
    assert Graphed(lambda x, _: x + 1, 0)(x) == 2 and caplog.text.count("without CUDA") == 1


def test_the_cap_and_the_segments_last_as_long_as_the_run():
    def expandable(mib):
        address = torch.empty(mib << 20, dtype=torch.uint8, device=DEVICE).data_ptr()
        segments = torch.cuda.memory_snapshot()
        return next(
            s["is_expandable"] for s in segments if 0 <= address - s["address"] < s["total_size"]
        )

    for _ in range(2):
        with allocator.limited(DEVICE, 1) as budget:
            assert budget == (allocator.GIB, allocator.MARGIN) and expandable(100)
            with pytest.raises(torch.OutOfMemoryError):
                expandable(500)
        assert not expandable(500)


def test_trials_time_the_card_and_not_python():
    x = torch.ones(8, device=DEVICE)

    def slow_to_launch():
        time.sleep(0.002)
        return x + 1

    assert trial.device_seconds(slow_to_launch, DEVICE) < 0.001


def test_inference_replays_a_graph(caplog):
    model, hole = small_model("tiny-lama"), torch.rand(40, 56) > 0.7
    runner = Runner(small_model("tiny-lama").to(DEVICE), pack=True)
    for image in torch.rand(40, 3, 40, 56):
        result = runner(image, hole)
    assert (
        error(result, Runner(model)(image, hole)) < 1e-2
        and "without CUDA graphs" not in caplog.text
    )

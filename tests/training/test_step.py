"""One step: its gradients, its memory settings, and numbers that are not finite."""

import copy
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import uffc_fast as uf
from support import assert_all_close, error, statistics
from uffc_fast.data.batches import Batch
from uffc_fast.losses import adversarial, perceptual, pixels
from uffc_fast.training import memory
from uffc_fast.training.config import resolve
from uffc_fast.training.memory import allocator
from uffc_fast.training.optimiser import MAX_BAD_STEPS
from uffc_fast.training.tasks import networks
from uffc_fast.training.tasks.inpainting import Inpainting, Phase
from uffc_fast.training.tasks.protocol import MemorySettings
from uffc_fast.training.tasks.seeds import seeded
from uffc_fast.training.trainer import Trainer

CPU = torch.device("cpu")
EVERYTHING = Phase(generator=True, r1=True, self_perceptual=True)


def task_for(settings, **more):
    config = resolve.from_scratch(resolve.requested(None, None, settings | more))
    return Inpainting(config, CPU, networks.build(config))


def trainer_for(settings, **more):
    return Trainer(task_for(settings, **more))


def update(trainer, batch, phase):
    """The part of a step that a CUDA graph captures."""
    return trainer.optimiser.step(trainer.backward(batch, phase))


def batch_of(count, size=32):
    return Batch(torch.rand(count, 3, size, size), (torch.rand(count, 1, size, size) > 0.7).float())


def in_float64(task):
    for network in (*task.networks.values(), *task.frozen()):
        network.double()
    return task


def results(task):
    grads = {
        n: torch.cat([p.grad.flatten() for p in net.parameters()])
        for n, net in task.networks.items()
    }
    return grads | statistics(task.model)


def plain_step(task, t, mask):
    """One summed loss and one backward pass for each player, in stock operations."""
    model, discriminator = task.model, task.discriminator
    y, real = model.predict(t, mask), t.clone().requires_grad_()
    (real_logits, real_features), (fake_logits, fake_features) = (
        discriminator(real),
        discriminator(y),
    )
    terms = {
        "adversarial": adversarial.generator_loss(fake_logits),
        "feature_matching": adversarial.feature_matching(fake_features, real_features, True),
        "l1": pixels.l1(y, t),
        "frequency": pixels.frequency(y, t),
        "wavelet": pixels.wavelet(y, t),
        "resnet": perceptual.resnet(y, t, task.resnet),
        "mae": perceptual.mae(y, t, task.mae),
        "self_perceptual": perceptual.self_perceptual(y, t, model.encoder),
    }
    total = sum(getattr(task.config.loss, name) * term for name, term in terms.items())
    total.backward(inputs=list(model.parameters()))
    terms["discriminator"] = adversarial.discriminator_loss(
        real_logits, discriminator(y.detach())[0], mask
    )
    terms["r1"] = adversarial.r1(real_logits, real) * 256**2 / 32**2
    (terms["discriminator"] + 0.001 * 2 * terms["r1"]).backward(
        inputs=list(discriminator.parameters())
    )
    return terms


@pytest.mark.parametrize("lean", [MemorySettings(), MemorySettings(1, 2), MemorySettings(3, 1)])
def test_the_step_equals_the_plain_one(recipe, lean):
    ours, plain = (in_float64(task_for(recipe)) for _ in range(2))
    t, mask = (x.double() for x in batch_of(3)[:2])
    terms = ours.backward(Batch(t, mask), EVERYTHING, memory=lean)
    with uf.use_backend("reference"):
        assert_all_close(terms, plain_step(plain, t, mask), 1e-6)
    assert_all_close(results(ours), results(plain), 1e-6)


def test_a_seed_is_freed_once_it_has_been_used():
    x, seed = torch.ones(3, requires_grad=True), torch.full((3,), 2.0)
    alive, seen, middle = weakref.ref(seed), [], 3 * x
    total = seeded([5 * middle], [seed])
    del seed
    x.register_hook(lambda _: seen.append(alive()))
    total.backward()
    assert x.grad.tolist() == [30] * 3 and seen == [None]


def test_the_loss_alone_keeps_only_the_mae_layers_that_it_runs(recipe, priors):
    alone = task_for(recipe).mae
    assert (len(alone.layers), len(alone.decoder_layers)) == (1, 0)
    shared = task_for(recipe | {f"model.{key}": item for key, item in priors.items()}).mae
    assert (len(shared.layers), len(shared.decoder_layers)) == (2, 2)


def test_a_split_batch_differs_only_through_batch_statistics(recipe):
    settings = recipe | {"preset": "tiny", "freeze_norm": True, "gentle_start": False}
    whole, split, batch = task_for(settings), task_for(settings), batch_of(3)
    assert_all_close(
        split.backward(batch, split.phase(0), memory=MemorySettings(splits=2)),
        whole.backward(batch, whole.phase(0)),
        1e-5,
    )
    assert_all_close(results(split), results(whole), 1e-4)


def test_an_update_is_clipped_adam_with_slower_outer_taps(recipe):
    settings, batch = recipe | {"preset": "tiny", "clip": 0.01, "decay_steps": 0}, batch_of(2)
    ours, plain = task_for(settings), task_for(settings)
    start = copy.deepcopy(plain.model.state_dict())
    adam = torch.optim.Adam(plain.model.parameters(), plain.config.lr)
    Trainer(ours).step(batch, 0)
    plain.backward(batch, plain.phase(0))
    assert torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.01) > 0.01
    adam.step()
    rates = torch.full((3, 3), 0.1).index_put((torch.tensor(1), torch.tensor(1)), torch.tensor(1.0))
    for key, tensor in plain.model.state_dict().items():
        moved = (tensor - start[key]) * (rates if key.endswith("_weight") else 1)
        torch.testing.assert_close(
            ours.model.state_dict()[key], start[key] + moved, rtol=0, atol=1e-6
        )


class _NoHostSync(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.__name__.split(".")[0] not in (
            "_local_scalar_dense",
            "nonzero",
            "lift_fresh",
            "equal",
        )
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_step_never_waits_for_the_device(recipe, precision):
    trainer, batch = trainer_for(recipe, precision=precision), batch_of(2)
    with _NoHostSync():
        terms = update(trainer, batch, EVERYTHING)
    assert terms["l1"].isfinite()


@pytest.mark.parametrize("poison", ["input", "term", "gradient"])
def test_what_is_not_finite_changes_nothing_and_is_named(recipe, monkeypatch, poison):
    trainer, batch = trainer_for(recipe, preset="tiny", **{"loss.adversarial": 1}), batch_of(2)
    trainer.step(batch, 0)
    before = copy.deepcopy(trainer.optimiser.state())
    if poison == "input":
        batch.image[0, 0, 0, 0] = torch.nan
    else:
        broken = {
            "term": lambda y, t: y.sum() * torch.inf,
            "gradient": lambda y, t: (y - y).sum().sqrt(),
        }
        monkeypatch.setattr(pixels, "l1", broken[poison])
    for _ in range(MAX_BAD_STEPS):
        trainer.optimiser.check_progress({}, 0)
        terms = update(trainer, batch, trainer.task.phase(1))
    torch.testing.assert_close(trainer.optimiser.state(), before, rtol=0, atol=0)
    with pytest.raises(
        uf.TrainingError, match="model_gradient" if poison == "gradient" else ": l1"
    ):
        trainer.optimiser.check_progress(terms, 0)


def test_loss_scaling_backs_off_without_counting_as_a_fault(recipe):
    trainer, batch = trainer_for(recipe, preset="tiny", precision="float16"), batch_of(2)
    trainer.optimiser.scale.fill_(2.0**30)
    before = trainer.task.model.decoder.head.weight.clone()
    for step in range(24):
        trainer.step(batch, step)
        assert trainer.optimiser.bad_steps == 0
    assert 2**8 <= trainer.optimiser.scale < 2**24
    assert 0 < error(trainer.task.model.decoder.head.weight, before) < 1


def test_running_out_of_memory_retries_leaner(recipe, monkeypatch):
    ours, plain, batch = trainer_for(recipe), trainer_for(recipe), batch_of(2)
    real = perceptual.resnet

    def hungry(*args):
        if ours.memory.recompute < 2:
            raise torch.OutOfMemoryError
        return real(*args)

    plain.step(batch, 0)
    monkeypatch.setattr(perceptual, "resnet", hungry)
    ours.fallbacks = [MemorySettings(1)]
    with pytest.raises(uf.TrainingError, match="lower --size"):
        ours.step(batch, 0)
    ours.fallbacks = [MemorySettings(2), MemorySettings(3)]
    ours.step(batch, 0)
    assert ours.memory == MemorySettings(2)
    torch.testing.assert_close(ours.optimiser.state(), plain.optimiser.state(), rtol=0, atol=0)


@pytest.mark.parametrize("lean", [MemorySettings(), MemorySettings(4, 1), MemorySettings(4, 1, 2)])
def test_the_prediction_equals_a_real_steps_tensors(recipe, lean):
    from uffc_fast.training.memory.tally import Tally

    settings = recipe | {
        "preset": "tiny",
        "size": 64,
        "batch": 4,
        "model.blocks": 2,
        "loss.adversarial": 1,
    }
    task = task_for(settings, precision="bfloat16")
    with Tally() as tally:
        task.backward(batch_of(4, 64), task.heaviest_phase(), memory=lean)
    plan = memory.Planner(task.config, "bfloat16").predict(lean, 64, 4)
    assert plan.parts["activations and gradients"] == pytest.approx(tally.peak, rel=0.05)
    assert plan.total < memory.upper_bound(task.config)


@pytest.mark.parametrize(
    ("preset", "size", "batch", "precision", "gib"),
    [
        ("uffc", 1024, 4, "bfloat16", 8),
        ("uffc", 2048, 1, "float16", 8),
        ("uffc", 512, 4, "float16", 4),
        ("uffc-far", 1024, 2, "bfloat16", 8),
    ],
)
def test_high_resolution_fits_a_small_card_unsplit(preset, size, batch, precision, gib):
    """Also on a card that reports a little less than it was sold as, with the wider margin."""
    config = resolve.from_scratch({"preset": preset, "size": size, "batch": batch})
    unsplit = [lean for lean in memory.fastest_to_leanest(config) if lean.splits == 1]
    plan = memory.Planner(config, precision, allocator.FRAGMENTED_MARGIN).predict(
        unsplit[-1], size, batch
    )
    assert plan.total <= 7.75 / 8 * gib * memory.GIB


def test_1024_px_x_4_runs_no_block_again_in_8_gib():
    config = resolve.from_scratch({"preset": "uffc", "size": 1024, "batch": 4})
    assert memory.Planner(config, "bfloat16").fit(8 * memory.GIB).settings.recompute == 1


def test_what_cannot_fit_is_refused_with_a_size_that_would():
    config = resolve.from_scratch({"preset": "tiny", "size": 2048, "batch": 2, "model.blocks": 1})
    planner = memory.Planner(config, "bfloat16")
    with pytest.raises(uf.InputError, match=r"--size \d+ --batch 1 would fit") as refusal:
        planner.fit(memory.GIB)
    size, leanest = int(str(refusal.value).split("--size ")[1].split()[0]), MemorySettings(3, 1)
    assert (
        planner.predict(leanest, size, 1).total
        <= memory.GIB
        < planner.predict(leanest, size + 64, 1).total
    )


def test_refusing_a_huge_size_takes_few_simulations():
    config = resolve.from_scratch({"preset": "tiny", "size": 8192, "batch": 64, "model.blocks": 1})
    planner = memory.Planner(config, "bfloat16")
    with pytest.raises(uf.InputError, match="would fit"):
        planner.fit(0.9 * memory.GIB)
    assert len(planner._plans) <= 5


def test_changing_sizes_keep_nothing(recipe):
    from uffc_fast.training.memory.tally import Tally

    trainer, kept = trainer_for(recipe, preset="tiny"), []
    with Tally() as tally:
        for step, size in enumerate([64, 48, 32, 48, 80, 64]):
            trainer.step(batch_of(2, size), step)
            kept.append(tally.live)
    assert len(set(kept)) == 1 and kept[0] < 1000


def test_a_plan_covers_an_mae_of_another_width(priors):
    given = {f"model.{key}": item for key, item in priors.items()} | {"preset": "tiny", "batch": 1}
    plan = memory.Planner(resolve.from_scratch(given), "float32").fit(float("inf"))
    assert plan.parts["frozen networks"] > 0.3 * memory.GIB

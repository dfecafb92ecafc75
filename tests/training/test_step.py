"""One step: its gradients, its savings, and what it does with numbers that are not finite."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import uffc_fast as uf
from support import assert_all_close, error, statistics
from uffc_fast.data.batches import Batch
from uffc_fast.losses import adversarial, perceptual, pixels
from uffc_fast.training import memory, networks, resolve
from uffc_fast.training.inpainting import Inpainting, Phase
from uffc_fast.training.learner import MAX_BAD_STEPS, Savings
from uffc_fast.training.stepper import Stepper

CPU = torch.device("cpu")
EVERYTHING = Phase(True, True, True)


def learner_for(settings, **more):
    config = resolve.from_scratch(resolve.requested(None, None, settings | more))
    return Inpainting(config, CPU, networks.build(config))


def batch_of(count, size=32):
    return Batch(torch.rand(count, 3, size, size), (torch.rand(count, 1, size, size) > 0.7).float())


def in_float64(learner):
    for network in (*learner.networks.values(), *learner.frozen()):
        network.double()
    return learner


def results(learner):
    grads = {
        n: torch.cat([p.grad.flatten() for p in net.parameters()])
        for n, net in learner.networks.items()
    }
    return grads | statistics(learner.model)


def plain_step(learner, t, mask):
    """One summed loss and one backward pass for each player, in stock operations."""
    model, critic = learner.model, learner.discriminator
    y, real = model.predict(t, mask), t.clone().requires_grad_()
    (real_logits, real_features), (fake_logits, fake_features) = critic(real), critic(y)
    terms = {
        "adversarial": adversarial.generator_loss(fake_logits),
        "feature_matching": adversarial.feature_matching(fake_features, real_features, True),
        "l1": pixels.l1(y, t),
        "frequency": pixels.frequency(y, t),
        "wavelet": pixels.wavelet(y, t),
        "resnet": perceptual.resnet(y, t, learner.resnet),
        "mae": perceptual.mae(y, t, learner.mae),
        "self_perceptual": perceptual.self_perceptual(y, t, model.encoder),
    }
    total = sum(getattr(learner.config.loss, name) * term for name, term in terms.items())
    total.backward(inputs=list(model.parameters()))
    terms["discriminator"] = adversarial.discriminator_loss(
        real_logits, critic(y.detach())[0], mask
    )
    terms["r1"] = adversarial.r1(real_logits, real) * 256**2 / 32**2
    (terms["discriminator"] + 0.001 * 2 * terms["r1"]).backward(inputs=list(critic.parameters()))
    return terms


@pytest.mark.parametrize("savings", [Savings(), Savings(1, 2), Savings(3, 1)])
def test_the_step_equals_the_plain_one(recipe, savings):
    ours, plain = (in_float64(learner_for(recipe)) for _ in range(2))
    t, mask = (x.double() for x in batch_of(3)[:2])
    ours.savings = savings
    terms = ours.gradients(Batch(t, mask), EVERYTHING)
    with uf.use_backend("reference"):
        assert_all_close(terms, plain_step(plain, t, mask), 1e-6)
    assert_all_close(results(ours), results(plain), 1e-6)


def test_a_split_batch_differs_only_through_batch_statistics(recipe):
    settings = recipe | {"preset": "tiny", "freeze_norm": True, "gentle_start": False}
    whole, split, batch = learner_for(settings), learner_for(settings), batch_of(3)
    split.savings = Savings(splits=2)
    assert_all_close(
        split.gradients(batch, split.phase(0)), whole.gradients(batch, whole.phase(0)), 1e-5
    )
    assert_all_close(results(split), results(whole), 1e-4)


def test_an_update_is_clipped_adam_with_slower_outer_taps(recipe):
    settings, batch = recipe | {"preset": "tiny", "clip": 0.01, "decay_steps": 0}, batch_of(2)
    ours, plain = learner_for(settings), learner_for(settings)
    start = copy.deepcopy(plain.model.state_dict())
    adam = torch.optim.Adam(plain.model.parameters(), plain.config.lr)
    Stepper(ours)(batch, 0)
    plain.gradients(batch, plain.phase(0))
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
    learner, batch = learner_for(recipe, precision=precision), batch_of(2)
    with _NoHostSync():
        terms = learner.update(batch, EVERYTHING)
    assert terms["l1"].isfinite()


@pytest.mark.parametrize("poison", ["input", "term", "gradient"])
def test_what_is_not_finite_changes_nothing_and_is_named(recipe, monkeypatch, poison):
    learner, batch = learner_for(recipe, preset="tiny", **{"loss.adversarial": 1}), batch_of(2)
    Stepper(learner)(batch, 0)
    before = copy.deepcopy(learner.state())
    if poison == "input":
        batch.image[0, 0, 0, 0] = torch.nan
    else:
        broken = {
            "term": lambda y, t: y.sum() * torch.inf,
            "gradient": lambda y, t: (y - y).sum().sqrt(),
        }
        monkeypatch.setattr(pixels, "l1", broken[poison])
    for _ in range(MAX_BAD_STEPS):
        learner.check({}, 0)
        terms = learner.update(batch, learner.phase(1))
    torch.testing.assert_close(learner.state(), before, rtol=0, atol=0)
    with pytest.raises(
        uf.TrainingError, match="model_gradient" if poison == "gradient" else ": l1"
    ):
        learner.check(terms, 0)


def test_loss_scaling_backs_off_without_counting_as_a_fault(recipe):
    learner, batch = learner_for(recipe, preset="tiny", precision="float16"), batch_of(2)
    learner.scale.fill_(2.0**30)
    before, stepper = learner.model.decoder.head.weight.clone(), Stepper(learner)
    for step in range(24):
        stepper(batch, step)
        assert learner.bad_steps == 0
    assert 2**8 <= learner.scale < 2**24
    assert 0 < error(learner.model.decoder.head.weight, before) < 1


def test_running_out_of_memory_retries_leaner(recipe, monkeypatch):
    ours, plain, batch = learner_for(recipe), learner_for(recipe), batch_of(2)
    real = perceptual.resnet

    def hungry(*args):
        if ours.savings.recompute < 2:
            raise torch.OutOfMemoryError
        return real(*args)

    Stepper(plain)(batch, 0)
    monkeypatch.setattr(perceptual, "resnet", hungry)
    with pytest.raises(uf.TrainingError, match="lower --size"):
        Stepper(ours, [Savings(1)])(batch, 0)
    Stepper(ours, [Savings(2), Savings(3)])(batch, 0)
    assert ours.savings == Savings(2)
    torch.testing.assert_close(ours.state(), plain.state(), rtol=0, atol=0)


@pytest.mark.parametrize("savings", [Savings(), Savings(4, 1), Savings(4, 1, 2)])
def test_the_prediction_equals_a_real_steps_tensors(recipe, savings):
    from uffc_fast.training.memory.tally import Tally

    settings = recipe | {
        "preset": "tiny",
        "size": 64,
        "batch": 4,
        "model.blocks": 2,
        "loss.adversarial": 1,
    }
    learner = learner_for(settings, precision="bfloat16")
    learner.savings = savings
    with Tally() as tally:
        learner.gradients(batch_of(4, 64), learner.heaviest_phase())
    plan = memory.planner_for(learner.config, "bfloat16").predict(savings, 64, 4)
    assert plan.parts["activations and gradients"] == pytest.approx(tally.peak, rel=0.05)
    assert plan.total < memory.ceiling(learner.config)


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
    config = resolve.from_scratch({"preset": preset, "size": size, "batch": batch})
    unsplit = [savings for savings in memory.ladder(config) if savings.splits == 1]
    plan = memory.planner_for(config, precision).predict(unsplit[-1], size, batch)
    assert plan.total <= gib * memory.GIB


def test_what_cannot_fit_is_refused_with_a_size_that_would():
    config = resolve.from_scratch({"preset": "tiny", "size": 2048, "batch": 2, "model.blocks": 1})
    planner = memory.planner_for(config, "bfloat16")
    with pytest.raises(uf.InputError, match=r"--size \d+ --batch 1 would fit") as refusal:
        planner.fit(memory.GIB)
    size, leanest = int(str(refusal.value).split("--size ")[1].split()[0]), Savings(3, 1)
    assert (
        planner.predict(leanest, size, 1).total
        <= memory.GIB
        < planner.predict(leanest, size + 64, 1).total
    )


def test_changing_sizes_keep_nothing(recipe):
    from uffc_fast.training.memory.tally import Tally

    stepper, kept = Stepper(learner_for(recipe, preset="tiny")), []
    with Tally() as tally:
        for step, size in enumerate([64, 48, 32, 48, 80, 64]):
            stepper(batch_of(2, size), step)
            kept.append(tally.live)
    assert len(set(kept)) == 1 and kept[0] < 1000


def test_a_plan_covers_an_mae_of_another_width(priors):
    given = {f"model.{key}": item for key, item in priors.items()} | {"preset": "tiny", "batch": 1}
    plan = memory.planner_for(resolve.from_scratch(given), "float32").fit(float("inf"))
    assert plan.parts["frozen networks"] > 0.3 * memory.GIB

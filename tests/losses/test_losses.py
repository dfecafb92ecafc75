import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import uffc_fast as uf
from support import DEVICE, assert_all_close, error, from_hub, picture, small_model, vectors
from uffc_fast.losses import adversarial, perceptual, pixels
from uffc_fast.models.mae import normalise
from uffc_fast.ops import frozen
from uffc_fast.weights.models import discriminator_from
from uffc_fast.weights.pretrained import RESNET, load_resnet


def test_gan_vectors():
    v = vectors("gan_losses")
    critic = discriminator_from(
        {k.replace("state.", "discriminator."): t for k, t in v.items()}, ""
    ).double()
    real, fake = (v[name].double().requires_grad_() for name in ("real", "fake"))
    (real_logits, real_features), (fake_logits, fake_features) = critic(real), critic(fake)
    ours = {
        "logits_real": real_logits,
        "logits_fake": fake_logits,
        "adversarial": adversarial.generator_loss(fake_logits),
        "feature_matching": adversarial.feature_matching(fake_features, real_features, True),
        "l1_known": pixels.l1_known(fake, real, v["mask"]),
        "r1": adversarial.r1(critic.logits_for_r1(real), real),
    }
    total = 10 * ours["adversarial"] + 100 * ours["feature_matching"] + 10 * ours["l1_known"]
    (grad,) = torch.autograd.grad(total, fake, retain_graph=True)
    assert error(grad, v["grad.fake"]) < 1e-6
    loss = adversarial.discriminator_loss(real_logits, fake_logits, v["mask"]) + 0.001 * ours["r1"]
    loss.backward()
    ours |= {"discriminator_loss": loss} | {
        f"grad.{k}": p.grad for k, p in critic.named_parameters()
    }
    torch.testing.assert_close(ours, {key: v[key] for key in ours}, rtol=0, atol=1e-9)


def test_frequency_and_wavelet_values():
    y, t = torch.rand(2, 2, 3, 8, 12, dtype=torch.float64)
    assert pixels.frequency(y, t) == pytest.approx(
        np.abs(np.fft.fft2((y - t).numpy(), norm="ortho")).mean()
    )
    odd = (y - t)[..., :7, :11]
    assert pixels.frequency(odd, 0 * odd) == pytest.approx(
        np.abs(np.fft.fft2(odd.numpy(), norm="ortho")).mean()
    )
    # An orthonormal transform: the three detail bands hold what the 2x2 means do not.
    detail = (y - t).square().sum() - 4 * F.avg_pool2d(y - t, 2).square().sum()
    assert pixels.wavelet(y, t) == pytest.approx((detail / (0.75 * y.numel())).sqrt())


@pytest.mark.parametrize("term", [pixels.l1, pixels.frequency, pixels.wavelet, pixels.grain])
def test_a_perfect_picture_has_a_finite_gradient(term):
    t = torch.rand(1, 3, 24, 32)
    y = t.clone().requires_grad_()
    assert torch.autograd.grad(term(y, t), y)[0].isfinite().all()


def test_grain_prefers_other_grain_to_blur():
    t, other = torch.rand(2, 1, 3, 32, 32)
    blurred = torch.full_like(t, 0.5)
    assert pixels.l1(blurred, t) < pixels.l1(other, t)
    assert pixels.grain(other, t) < pixels.grain(blurred, t) / 2


def test_grain_takes_no_coloured_speckle_for_grey_grain():
    t, grey = torch.rand(2, 1, 1, 32, 32).expand(-1, -1, 3, -1, -1)
    assert pixels.grain(torch.rand(1, 3, 32, 32), t) > 3 * pixels.grain(grey, t)


def test_self_perceptual_leaves_its_encoder_alone():
    model = small_model().train()
    before, (y, t) = copy.deepcopy(model.state_dict()), torch.rand(2, 2, 3, 32, 32)
    perceptual.self_perceptual(y.requires_grad_(), t, model.encoder).backward()
    assert y.grad.any() and all(p.grad is None for p in model.parameters())
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("long_side", [64, 6])
def test_self_perceptual_keeps_only_sign_bits_and_is_the_references(
    backend, monkeypatch, long_side
):
    monkeypatch.setattr(frozen, "_LONG_SIDE", long_side)  # at 6, every halving mends its edges
    encoder = small_model(width=8).encoder.to(DEVICE).train()
    for stage in encoder.stages:
        for statistic in (stage.norm.running_mean, stage.norm.bias.data):
            statistic.normal_(std=0.1)
        stage.norm.running_var.uniform_(0.5, 2)
    y, t = torch.rand(2, 2, 3, 24, 32, device=DEVICE)
    results = {}
    for name in ("reference", "torch", backend):
        saved = []
        keep = torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.append(x) or x, lambda x: x
        )
        with uf.use_backend(name), keep:
            loss = perceptual.self_perceptual(y.requires_grad_(), t, encoder)
        results[name] = {"loss": loss, "grad": torch.autograd.grad(loss, y)[0]}
        assert_all_close(results[name], results["reference"], 1e-5)
    assert sum(x.is_floating_point() for x in saved) == 2  # the two differences


def compare_with_timm(ours, theirs, backend="torch"):
    y, t = (
        torch.tensor(picture(56, 40, seed)).permute(2, 0, 1)[None].double() / 255 for seed in (0, 1)
    )
    pairs = zip(
        theirs.double().eval()(normalise(y.requires_grad_())), theirs(normalise(t)), strict=True
    )
    expected = ours.scale * sum(F.mse_loss(a, b) for a, b in pairs)
    with uf.use_backend(backend):
        loss = perceptual.resnet(y, t, ours.double())
    assert error(loss, expected) < 1e-5  # BatchNorm was folded in float32
    assert error(torch.autograd.grad(loss, y)[0], torch.autograd.grad(expected, y)[0]) < 1e-5


FEATURES = {"features_only": True, "out_indices": (1, 2, 3, 4), "output_stride": 8}


@pytest.mark.parametrize("backend", ["reference", "torch"])
@pytest.mark.parametrize("kind", ["resnet18", "resnet26", "ade20k"])
def test_resnet_equals_timms(tmp_path, kind, backend):
    import timm

    deep = {"stem_type": "deep", "stem_width": 64} if kind == "ade20k" else {}
    theirs = timm.create_model("resnet26" if deep else kind, **FEATURES, **deep)
    for module in theirs.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.data.uniform_(0.2, 0.9)
    state = theirs.state_dict()
    if deep:  # its own names for the stem, SyncBN's buffers, and the format of its day
        names = {
            "conv1.0": "conv1",
            "conv1.1": "bn1",
            "conv1.3": "conv2",
            "conv1.4": "bn2",
            "conv1.6": "conv3",
            "bn1": "bn3",
        }
        state = {
            f"{names.get(m, m)}.{leaf}": t
            for k, t in state.items()
            for m, _, leaf in [k.rpartition(".")]
        }
        state |= {"bn1._tmp_running_mean": torch.zeros(64), "bn1._running_iter": torch.ones(1)}
    torch.save(state, tmp_path / "encoder_epoch_20.pth", _use_new_zipfile_serialization=not deep)
    compare_with_timm(load_resnet(str(tmp_path)), theirs, backend)


@pytest.mark.hub
def test_the_real_resnet():
    import timm

    ours = from_hub(load_resnet, RESNET)
    compare_with_timm(
        ours, timm.create_model(RESNET.removeprefix("timm/"), pretrained=True, **FEATURES)
    )

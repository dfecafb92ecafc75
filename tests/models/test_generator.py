import copy
import itertools

import pytest
import torch

import uffc_fast as uf
from support import FIXTURES, assert_all_close, small_model, statistics, vectors
from uffc_fast.models.equalize import equalize
from uffc_fast.ops.backends.cpu import CPU


@pytest.mark.parametrize("backend", ["reference", "torch"])
@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize("name", ["lama_tiny", "uffc_tiny"])
def test_published_vectors(name, mode, backend):
    model = uf.load(FIXTURES / f"{name}.weights.safetensors").double().train(mode == "train")
    io = vectors(f"{name}.io")
    with uf.use_backend(backend):
        out = model(io["image"].double(), io["mask"].double())
    torch.testing.assert_close(out.float(), io[f"out_{mode}"], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("preset", "overrides", "millions"),
    [("uffc", {}, 72.3), ("uffc", {"range_kernel": 1}, 51.0), ("lama", {}, 27.0)],
)
def test_parameter_counts(preset, overrides, millions):
    with torch.device("meta"):
        model = uf.create_model(preset, **overrides)
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == millions


def _pass(model, backend, image, mask):
    model = copy.deepcopy(model)
    with uf.use_backend(backend):
        out = model.predict(image, mask)
    (out - image).square().mean().backward()
    grads = torch.cat([p.grad.flatten() for p in model.parameters()])
    return {"out": out, "grads": grads, **statistics(model)}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("recompute", [0, 1, 2, 4])
@pytest.mark.parametrize("unit", ["uffc", "ffc", "inflated-ffc", "spatial"])
def test_savings_change_no_output_gradient_or_statistic(unit, recompute, training):
    model = small_model(unit=unit, blocks=2).double().train(training)
    image = torch.rand(2, 3, 24, 40, dtype=torch.float64)
    mask = (torch.rand(2, 1, 24, 40) > 0.6).double()
    expected = _pass(model, "reference", image, mask)
    model.recompute = recompute
    assert_all_close(_pass(model, "torch", image, mask), expected, 1e-9)
    assert_all_close(_pass(model, "reference", image, mask), expected, 1e-12)


def test_each_part_that_runs_again_frees_memory_and_the_first_frees_the_spectra():
    model, kept = small_model(blocks=2).train(), []
    image, mask = torch.rand(2, 3, 32, 32), torch.zeros(2, 1, 32, 32)
    for model.recompute in range(5):
        saved = {}
        keep = lambda x, saved=saved: saved.setdefault(x.data_ptr(), x)  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            model(image, mask)
        kept.append(saved.values())
    sizes = [sum(x.nbytes for x in tensors) for tensors in kept]
    assert all(a > b for a, b in itertools.pairwise(sizes))
    spectra = [sum(x.shape == (2, 4, 3, 24) for x in tensors) for tensors in kept]
    assert spectra[:3] == [8, 4, 2]  # a unit's hidden tensor has that shape too


def test_equalization_matches_the_known_pixels_moments():
    output, image = torch.rand(2, 2, 3, 16, 16, dtype=torch.float64)
    mask = torch.zeros(2, 1, 16, 16)
    mask[0, :, :9], mask[1] = 1, 1
    result = equalize(output * 0.2, image, mask)
    for statistic in (torch.mean, torch.std):
        ours, theirs = (statistic(x[0, :, 9:], dim=(1, 2)) for x in (result, image))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    assert torch.equal(result[1], output[1] * 0.2)


@pytest.mark.parametrize("of_the_image", [False, True])
def test_equalizations_gradient(of_the_image):
    output, image = torch.rand(2, 2, 2, 4, 5, dtype=torch.float64)
    mask = torch.rand(2, 1, 4, 5, dtype=torch.float64).round(decimals=1)
    mask[1] = 1
    leaves = (output.requires_grad_(), image.requires_grad_(of_the_image))
    assert torch.autograd.gradcheck(lambda *x: equalize(*x, mask), leaves)


def test_a_lean_generator_rebuilds_every_other_input_and_each_only_once(monkeypatch):
    model, rebuilt, real = small_model(blocks=3).double().train(), [], CPU.norm_relu
    image, mask = torch.rand(2, 3, 24, 40).double(), torch.zeros(2, 1, 24, 40).double()
    expected = _pass(model, "torch", image, mask)
    model.recompute = 1
    monkeypatch.setattr(
        CPU, "norm_relu", lambda *args: rebuilt.append(args[2] is not None) or real(*args)
    )
    torch.testing.assert_close(_pass(model, "torch", image, mask), expected, rtol=0, atol=1e-12)
    assert sum(rebuilt) == 2  # the second block's two streams


def test_wrong_arguments_are_named():
    with pytest.raises(uf.InputError, match="did you mean 'big-lama'"):
        uf.create_model("biglama")
    with pytest.raises(uf.InputError, match="did you mean 'width'"):
        uf.create_model("tiny", widht=4)
    with pytest.raises(uf.InputError, match="multiples of 8"):
        small_model()(torch.zeros(1, 3, 33, 32), torch.zeros(1, 1, 33, 32))

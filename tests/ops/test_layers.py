"""The special cases of the `torch` back end, each against the stock operations."""

import pytest
import torch

import uffc_fast as uf
from support import assert_all_close, differentiate, error, vectors
from uffc_fast import ops
from uffc_fast.models.layers import Conv
from uffc_fast.ops import cpu_convolution, torch_convolution, torch_primitives


def compare(conv, x, tolerance, autocast=None):
    grad = torch.randn_like(conv(x))
    ours = differentiate(conv, x, grad, "torch", autocast)
    assert_all_close(ours, differentiate(conv.double(), x.double(), grad, "reference"), tolerance)


def spy(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(1) or real(*args))
    return calls


@pytest.mark.parametrize(("outputs", "kernel", "stride"), [(3, 7, 1), (8, 7, 1), (8, 3, 2)])
@pytest.mark.parametrize("size", [(8, 8), (16, 24), (10, 14)])
def test_mending_the_border(monkeypatch, size, outputs, kernel, stride):
    monkeypatch.setattr(torch_convolution, "_LARGE", 0)
    calls = spy(monkeypatch, torch_convolution, "_without_copy")
    compare(Conv(5, outputs, kernel, stride).double(), torch.randn(2, 5, *size).double(), 1e-12)
    assert calls


@pytest.mark.parametrize("size", [(32, 32), (35, 31)])
def test_winograd(monkeypatch, size):
    calls = spy(monkeypatch, cpu_convolution, "winograd")
    compare(Conv(128, 128, 3), torch.randn(2, 128, *size), 1e-5)
    assert calls


@pytest.mark.parametrize("stride", [1, 2])
def test_tap_products(monkeypatch, stride):
    calls = spy(monkeypatch, cpu_convolution, "tap_products")
    compare(Conv(128, 128, 3, stride), torch.randn(2, 128, 6, 7), 2**-7, torch.bfloat16)
    assert calls


def test_tap_products_with_dilation_and_roll(monkeypatch):
    unit, (x, grad) = (
        uf.UnbiasedFourierUnit(2, (5, 8)).double(),
        torch.randn(2, 3, 2, 5, 8).double(),
    )
    monkeypatch.setattr(cpu_convolution, "suits_tap_products", lambda *_: True)
    monkeypatch.setattr(torch_primitives, "_CACHED_ELEMENTS", 170)  # and two images at a time
    assert_all_close(
        differentiate(unit, x, grad, "torch"), differentiate(unit, x, grad, "reference"), 1e-10
    )


@pytest.mark.parametrize("backend", ["reference", "torch"])
@pytest.mark.parametrize("rate", [2, 4])
def test_aggregation_vectors(rate, backend):
    v = vectors("prior_attention")
    with uf.use_backend(backend):
        out = ops.aggregate(v[f"rate{rate}.x"].double(), v["attention"].double())
    torch.testing.assert_close(out, v[f"rate{rate}.out"], rtol=0, atol=1e-12)


def test_aggregation_of_an_oblong_and_its_gradient():
    x, seed = torch.randn(2, 2, 3, 32, 96).double()
    attention, results = torch.randn(2, 256, 256).double().softmax(2), []
    for backend in ("torch", "reference"):
        with uf.use_backend(backend):
            out = ops.aggregate(x.requires_grad_(), attention)
        results.append(torch.cat((out, *torch.autograd.grad(out, x, seed))))
    assert error(*results) < 1e-12

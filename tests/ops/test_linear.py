"""Frozen linear layers and feature distances, against the stock operations."""

import pytest
import torch
from torch import nn

import uffc_fast as uf
from support import DEVICE, assert_all_close
from uffc_fast import ops
from uffc_fast.models.mae import Layer


def results(backend, function, x, *others):
    x = x.clone().requires_grad_()
    with uf.use_backend(backend):
        out = function(x, *others)
    return {"out": out, "grad": torch.autograd.grad(out.float().sin().sum(), x)[0]}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])
def test_a_frozen_transformer_layer(backend, dtype, tolerance):
    layer = Layer(32, heads=2, mlp_width=48, eps=1e-6).requires_grad_(False).to(DEVICE, dtype)
    x = torch.randn(2, 9, 32).to(DEVICE, dtype)
    ours = [results(name, layer, x) for name in ("torch", backend)]
    expected = results("reference", layer.double(), x.double())
    for each in ours:
        assert_all_close(each, expected, tolerance)


def test_a_part_that_is_not_used_has_no_gradient():
    layer, x = nn.Linear(16, 48).requires_grad_(False), torch.randn(3, 16)

    def middle(x):
        return ops.frozen_linear_parts(x, layer, parts=3)[1]

    assert_all_close(results("torch", middle, x), results("reference", middle, x), 1e-5)


def test_only_the_residual_needs_a_gradient():
    layers = [nn.Linear(*widths).requires_grad_(False) for widths in ((4, 8), (8, 4))]

    def summed(residual):
        return ops.frozen_linear(torch.ones(3, 4), *layers, residual=residual)

    x = torch.randn(3, 4)
    assert_all_close(results("torch", summed, x), results("reference", summed, x), 1e-5)


def test_weights_that_learn_get_their_gradients():
    layers = [nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 4)]
    ops.frozen_linear(torch.ones(3, 4), *layers).sum().backward()
    assert layers[1].weight.grad.any()


@pytest.mark.parametrize("shapes", [[(2, 3, 4, 5)] * 2, [(2, 7, 3)] * 2, [(2, 7, 3), (3,)]])
def test_a_distance_is_the_mean_squared_error(shapes):
    x, target = map(torch.randn, shapes)
    expected = results("reference", lambda x: (x - target).square().mean(), x)
    for backend in ("torch", "reference"):
        assert_all_close(results(backend, ops.squared_distance, x, target), expected, 1e-6)

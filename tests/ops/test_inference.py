"""What only packed weights get: results that are kept, and LaMa's unit as matrix products."""

import gc
import weakref

import pytest
import torch

import uffc_fast as uf
from support import DEVICE, error, small_model
from uffc_fast.inference.packing import packed
from uffc_fast.models.units import FourierUnit
from uffc_fast.ops import small_planes
from uffc_fast.ops.batchnorm import folded
from uffc_fast.ops.constants import constant, derived
from uffc_fast.ops.tensors import nchw, nhwc


def test_only_a_constant_keeps_what_is_derived_from_it_and_only_while_it_lives():
    ordinary, fixed = torch.ones(2), constant(torch.ones(2))
    assert derived(ordinary, "key", ordinary.neg) is not derived(ordinary, "key", ordinary.neg)
    kept = weakref.ref(derived(fixed, "key", fixed.neg))
    assert derived(fixed, "key", None) is kept()
    del fixed
    gc.collect()
    assert kept() is None


@torch.no_grad()
def by_products_and_literally(x, dtype, residual):
    unit = FourierUnit(x.shape[1]).double().eval()
    unit.norm.bias.normal_()
    with uf.use_backend("reference"):
        expected = unit(x) + residual * x
    scale, bias = folded(unit.norm, None)
    weight = constant((unit.conv.weight * scale[:, None, None, None]).to(DEVICE, dtype))
    image = nhwc(x.to(DEVICE, dtype, copy=True))
    return nchw(small_planes.unit(image, weight, bias.to(weight), residual)), expected


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("size", [(3, 4), (4, 5), (8, 8), (33, 7), (6, 130)])
def test_the_products_are_lamas_unit(size, residual):
    x = torch.randn(2, 3, *size).double()
    assert error(*by_products_and_literally(x, torch.float64, residual)) < 1e-12


def test_a_packed_model_takes_them(monkeypatch):
    model, image = small_model("tiny-lama").to(DEVICE).double().eval(), torch.rand(2, 3, 40, 56)
    image, calls, unit = image.to(DEVICE).double(), [], small_planes.unit
    monkeypatch.setattr(small_planes, "suits", lambda *_: True)
    monkeypatch.setattr(small_planes, "unit", lambda *args: calls.append(1) or unit(*args))
    with torch.no_grad():
        ours = packed(model, torch.float64)(image, image[:, :1].round())
        assert calls and error(ours, model(image, image[:, :1].round())) < 1e-12


def test_float16_bears_the_largest_bright_plane():
    side = small_planes._LONGEST_SIDE
    x = torch.randn(1, 4, side, side).double() * 100 + 1000  # its DC bin is 160,000
    assert error(*by_products_and_literally(x, torch.float16, residual=False)) < 2**-9

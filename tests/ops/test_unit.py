import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import uffc_fast as uf
from support import assert_all_close, differentiate, error, vectors
from uffc_fast.models.units import ORIGINAL_KEYS, FourierUnit
from uffc_fast.ops import reference
from uffc_fast.ops.backends.torch.fourier import project_hermitian
from uffc_fast.ops.uffc import resample_position
from uffc_fast.weights.tensors import under

SWITCHES = ["range_transform", "position_map", "dynamic_skip", "adaclip"]


@pytest.mark.parametrize("backend", ["reference", "torch", "auto"])
@pytest.mark.parametrize("case", ["k1_even", "k1_odd_clipped", "k3_clipped", "k3_smallest"])
def test_published_vectors(case, backend):
    v = vectors(f"unit_{case}")
    unit = uf.UnbiasedFourierUnit.from_original(under(v, "state.")).double()
    ours = differentiate(unit, v["x"].double(), v["grad_out"], backend)
    expected = {name: v[f"grad.{key}"] for name, key in ORIGINAL_KEYS.items()}
    expected |= {"out": v["out"], "x": v["grad.x"]}
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-9)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(2, 5), st.integers(3, 12), st.integers(4, 13)),
    kernel=st.sampled_from([1, 3]),
    off=st.sampled_from([None, *SWITCHES]),
)
def test_fast_path_equals_the_literal_steps(shape, kernel, off):
    torch.manual_seed(0)
    switches = {off: False} if off else {}
    unit = uf.UnbiasedFourierUnit(shape[1], (6, 8), kernel, **switches).double()
    unit.range_weight.data *= 8  # so that the clip bites
    x, grad = torch.randn(2, *shape, dtype=torch.float64)
    expected = differentiate(unit, x, grad, "reference")
    torch.testing.assert_close(differentiate(unit, x, grad, "torch"), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_ablation_changes_the_function(switch):
    full = uf.UnbiasedFourierUnit(3, (8, 8))
    ablated = uf.UnbiasedFourierUnit(3, (8, 8), **{switch: False})
    for name, p in ablated.named_parameters():
        p.data = getattr(full, name).data[tuple(slice(n) for n in p.shape)]
    x = torch.rand(1, 3, 8, 8)
    assert error(ablated(x), full(x)) > 1e-2


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_a_share_of_adaclip_lies_between_none_and_all(backend):
    unit = uf.UnbiasedFourierUnit(3, (6, 8)).double()
    unit.range_weight.data *= 30  # so that the clip bites
    x, grad = torch.randn(2, 2, 3, 6, 7, dtype=torch.float64)
    results = []
    for unit.adaclip in (False, True, 0.25):
        results.append(differentiate(unit, x, grad, backend))
    none, whole, quarter = results
    assert error(none["out"], whole["out"]) > 0.1
    assert_all_close(quarter, {key: none[key].lerp(whole[key], 0.25) for key in none}, 1e-10)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("kernel", "size"), [(1, (6, 8)), (1, (5, 7)), (3, (4, 9))])
def test_ffc_equals_the_literal_steps(kernel, size, training):
    unit = FourierUnit(3, kernel).double().train(training)
    x, grad = torch.randn(2, 2, 3, *size, dtype=torch.float64)
    expected = differentiate(copy.deepcopy(unit), x, grad, "reference")
    assert_all_close(differentiate(unit, x, grad, "torch"), expected, 1e-10)


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_an_image_does_not_depend_on_its_batch(backend):
    unit = uf.UnbiasedFourierUnit(2, (6, 6)).double()
    unit.range_weight.data *= 30
    x = torch.randn(2, 2, 6, 6, dtype=torch.float64)
    x[1] = x[1] * 50 + 20
    with uf.use_backend(backend):
        torch.testing.assert_close(unit(x)[:1], unit(x[:1]))


def test_position_map_is_resampled_in_normalised_frequency():
    stored = torch.rand(6, 4, dtype=torch.float64)
    rows = [np.interp(np.arange(9) * 6 / 9, np.arange(6), c, period=6) for c in stored.T]
    expected = [np.interp(np.linspace(0, 3, 6), np.arange(4), r) for r in np.transpose(rows)]
    np.testing.assert_allclose(resample_position(stored, 9, 11), expected, atol=1e-12)
    assert resample_position(stored, 6, 7) is stored


@pytest.mark.parametrize(("height", "width"), [(4, 6), (5, 7)])
def test_projection_gives_the_spectrum_that_the_cpu_inverts(height, width):
    z = torch.randn(2, height, width // 2 + 1, 3, dtype=torch.complex128)
    image = torch.fft.irfft2(z, s=(height, width), dim=(1, 2))
    literal = reference.hermitian(torch.view_as_real(z).permute(0, 3, 4, 1, 2), width)
    project_hermitian(z, width)
    torch.testing.assert_close(z, torch.fft.rfft2(image, dim=(1, 2)))
    torch.testing.assert_close(literal.permute(0, 3, 4, 1, 2), torch.view_as_real(z))


def test_the_compiled_reference_does_not_take_the_forms_for_export():
    traced = []
    unit = torch.compile(FourierUnit(2), backend=lambda g, _: traced.append(g.code) or g)
    with uf.use_backend("reference"):
        unit(torch.randn(1, 2, 4, 4))
    assert "rfft2" in traced[0]


@pytest.mark.parametrize("kind", ["uffc", "ffc"])
def test_float16_survives_a_dc_bin_past_its_range(kind):
    unit = uf.UnbiasedFourierUnit(1) if kind == "uffc" else FourierUnit(1)
    x, grad = 400 + 20 * torch.rand(1, 1, 256, 256), torch.randn(1, 1, 256, 256) / 16
    assert x.mean() * 256 > torch.finfo(torch.float16).max
    expected = differentiate(copy.deepcopy(unit), x, grad, "reference")
    ours = differentiate(unit, x, grad, "torch", torch.float16)
    assert all(tensor.isfinite().all() for tensor in ours.values())
    assert error(ours["out"], expected["out"]) < 4 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize("make", [uf.UnbiasedFourierUnit, FourierUnit])
def test_compiles_as_one_graph(make):
    unit = make(4)
    twin = copy.deepcopy(unit)
    twin.compile(fullgraph=True, backend="aot_eager")
    for size in [(8, 8), (5, 9)]:
        x, grad = torch.randn(2, 2, 4, *size)
        expected = differentiate(unit, x, grad, "torch")
        assert_all_close(differentiate(twin, x, grad, "torch"), expected, 1e-5)


@pytest.mark.parametrize("make", [uf.UnbiasedFourierUnit, FourierUnit])
@pytest.mark.parametrize("power", [1, 2])
def test_a_second_derivative_is_refused_and_the_reference_has_one(make, power):
    unit, x = make(2).double(), torch.randn(1, 2, 4, 4, dtype=torch.float64, requires_grad=True)
    with pytest.raises(uf.BackendError, match="reference"):
        torch.autograd.grad(unit(x).pow(power).sum(), x, create_graph=True)
    with uf.use_backend("reference"):
        assert torch.autograd.gradgradcheck(lambda x: unit(x).pow(power), x)


@pytest.mark.parametrize("shape", [(1, 2, 2, 8), (1, 2, 8, 3), (1, 3, 8, 8), (2, 8, 8)])
def test_a_wrong_shape_is_named(shape):
    with pytest.raises(uf.InputError, match="H >= 3 and W >= 4"):
        uf.UnbiasedFourierUnit(2)(torch.zeros(shape))

"""Fourier transforms by tables, against float64 and beside cuFFT's result in bfloat16."""

import pytest
import torch

from support import DEVICE, error
from tests.kernels.test_primitives import BF16, F16, F32, fenced, widened
from uffc_fast.kernels import tables
from uffc_fast.ops.backends import availability
from uffc_fast.ops.backends.call import Call
from uffc_fast.ops.backends.torch import TORCH

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture
def candidates(backend):
    if availability.capability(DEVICE) < 80:
        pytest.skip("there Triton has no tensor cores")
    return availability.candidates(DEVICE)


def assert_as_good_as_stock(kernels, name, *args):
    """Image by image, and relative to each one's peak."""
    exact = getattr(TORCH, name)(*map(widened, args))
    ours, stock = (getattr(primitives, name)(*args) for primitives in (kernels, TORCH))
    assert not torch.equal(ours, stock)
    for a, b, true in zip(ours.cpu(), stock.cpu(), exact, strict=True):
        peak = true.abs().max()
        assert error(a.double() / peak, true / peak) <= 1.1 * error(b.double() / peak, true / peak)


def test_loud_and_faint_images_keep_their_digits(candidates):
    sizes = torch.tensor([1e-25, 1, 1e25], device=DEVICE).view(-1, 1, 1, 1)
    x, y = (fenced(3, 6, 6, 8, dtype=BF16).mul_(sizes) for _ in range(2))
    assert_as_good_as_stock(candidates["triton"], "spectrum", x, BF16, 1.0)
    assert_as_good_as_stock(candidates["triton"], "image", y, 11, BF16, 1.0)


def test_a_faint_channel_keeps_its_digits(candidates):
    x = fenced(1, 8, 8, 4, dtype=BF16)
    x[..., 0] *= 1e-6
    exact = TORCH.spectrum(widened(x), torch.float64, 1e6)[..., :2]
    assert error(candidates["triton"].spectrum(x, BF16, 1e6)[..., :2], exact) < 2**-8


def test_a_bright_image_leaks_less_than_its_own_rounding(candidates):
    bright = fenced(1, 36, 20, 4) + 40
    exact = TORCH.spectrum(widened(bright), torch.float64, 1.0).flatten(1, 2)[:, 1:]
    ours, stock = (
        primitives.spectrum(bright.to(BF16), BF16, 1.0).flatten(1, 2)[:, 1:]
        for primitives in (candidates["triton"], TORCH)
    )
    assert error(ours, exact) <= 1.1 * error(stock, exact)


def test_zeros_stay_zeros_and_a_fault_stays_in_its_channel(candidates):
    x = fenced(1, 3, 4, 2, dtype=BF16).zero_()
    assert not candidates["triton"].spectrum(x, BF16, 1.0).any()
    x[0, 1, 1, 0] = torch.nan
    found = candidates["triton"].spectrum(x, BF16, 1.0)
    assert found[..., :2].isnan().all() and not found[..., 2:].any()


@pytest.mark.parametrize(
    ("variant", "given", "wanted"),
    [("triton-library", BF16, BF16), ("triton", F16, F16), ("triton", F32, BF16)],
)
def test_cufft_stays_a_candidate_and_serves_the_finer_types(
    candidates, monkeypatch, variant, given, wanted
):
    monkeypatch.setattr(tables, "for_rows", None)
    call = Call.of("spectrum", fenced(1, 4, 4, 2, dtype=given), wanted, 1.0)
    assert candidates[variant].has_kernel(call)
    assert error(call.on(candidates[variant]), call.on(TORCH)) < 2**-8

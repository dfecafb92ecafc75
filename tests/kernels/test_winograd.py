"""Winograd's way in bfloat16, against float64 and beside stock PyTorch's error in that type."""

import numpy as np
import pytest
import torch

from support import DEVICE, GPU, error
from tests.kernels.test_primitives import BF16, DILATED, F16, fenced, widened
from uffc_fast.kernels import toom_cook
from uffc_fast.kernels.winograd import MOST_CHANNELS, TritonTransforms
from uffc_fast.ops.backends import availability, counts, variant
from uffc_fast.ops.backends import kernels as kernel_primitives
from uffc_fast.ops.backends.call import Call
from uffc_fast.ops.backends.protocol import PLAIN, Epilogue, Geometry
from uffc_fast.ops.backends.torch import TORCH
from uffc_fast.ops.constants import constant

only_triton = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture
def kernels(backend, monkeypatch):
    """Triton's primitives, made to take Winograd's way at any size, a few tiles at a time."""
    monkeypatch.setattr(variant, "_LEAST_CHANNELS", 1)
    monkeypatch.setattr(variant, "_LEAST_POSITIONS", 1)
    monkeypatch.setattr(TritonTransforms, "forward_run", 500 if GPU else 3)
    found = availability.candidates(DEVICE)["triton-winograd"]
    monkeypatch.setattr(found._products, "gather_product", None)  # so that it cannot stand in
    return found


def operands(batch, height, width, inputs, outputs, mapped):
    """The weights are float32 masters, which stock rounds."""
    x = fenced(batch, height, width, inputs, dtype=BF16)
    grad = fenced(batch, height, width, outputs, dtype=BF16)
    weight = fenced(outputs, 3, 3, inputs + mapped).permute(0, 3, 1, 2)
    return x, grad, weight, fenced(height, width) if mapped else None


def assert_as_good_as_stock(kernels, name, *args):
    def results(primitives, arguments):
        found = getattr(primitives, name)(*arguments)
        return [t for t in (found if isinstance(found, tuple) else (found,)) if t is not None]

    exact = results(TORCH, map(widened, args))
    for ours, stock, true in zip(results(kernels, args), results(TORCH, args), exact, strict=True):
        # Both sum the position map's gradient in float32.
        assert error(ours, true) <= max(1.5 * error(stock, true), 1e-5)


@pytest.mark.parametrize("side", toom_cook.FORMS)
def test_the_matrices_make_a_convolution_and_its_gradients(side):
    rng, form = np.random.default_rng(0), toom_cook.FORMS[side]
    x, taps, grad = (rng.normal(size=n) for n in (6, side, 7 - side))
    inputs, weights, gradients = form.input @ x, form.weight @ taps, form.gradient @ grad
    assert np.allclose(form.output @ (inputs * weights), np.correlate(x, taps))
    assert np.allclose(form.input_gradient @ (gradients * weights), np.convolve(grad, taps))
    assert np.allclose(form.weight_gradient @ (gradients * inputs), np.correlate(x, grad))


CASES = [  # batch, height, width, inputs, outputs, position map, geometry
    (1, 3, 3, 8, 8, True, DILATED),
    (1, 9, 3, 8, 8, True, DILATED),
    (2, 2, 3, 8, 8, False, Geometry()),
    (1, 5, 6, 3, 8, True, Geometry()),
    (1, 5, 5, 8, 8, False, Geometry()),
    (1, 10, 4, 8, 8, False, DILATED),
    (1, 7, 9, 8, 8, False, DILATED),
] + [(16, 32, 17, 384, 384, True, geometry) for geometry in (Geometry(), DILATED)] * GPU


@only_triton
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case[:5])))
def test_forward_and_both_gradients(kernels, case):
    *sizes, geometry = case
    x, grad, weight, position = operands(*sizes)
    forward = Epilogue(addend=grad, relu=True, residual=grad)
    assert_as_good_as_stock(kernels, "convolve", x, weight, position, geometry, forward)
    backward = Epilogue(addend=x, gate=x)
    assert_as_good_as_stock(
        kernels, "convolve_backward", grad, x, weight, position, geometry, backward
    )


@only_triton
@pytest.mark.parametrize(
    ("shape", "side", "dilation"),
    [((2, 1, 2, 8), 4, 1), ((1, 5, 7, 8), 4, 1), ((1, 4, 9, 8), 3, 4)]
    + [((16, 17, 17, 512), 4, 1)] * GPU,
)
def test_zero_padding_and_the_discriminators_four_taps(kernels, monkeypatch, shape, side, dilation):
    monkeypatch.setattr(kernel_primitives, "_CUDNN", None)
    geometry, inputs = Geometry(dilation, zero_padded=True), shape[-1]
    x, weight = (
        fenced(*shape, dtype=BF16),
        fenced(inputs - 2, side, side, inputs).permute(0, 3, 1, 2),
    )
    grad = fenced(*geometry.output_shape(x, weight), dtype=BF16)
    assert_as_good_as_stock(kernels, "convolve", x, weight, None, geometry)
    for wanted in [(True, True), (True, False), (False, True)]:
        backward = (grad, x, weight, None, geometry, Epilogue(addend=x), *wanted)
        assert_as_good_as_stock(kernels, "convolve_backward", *backward)


@only_triton
def test_more_channels_than_one_program_takes(kernels):
    x, grad, weight, _ = operands(1, 2, 2, 130, 2, False)
    assert_as_good_as_stock(kernels, "convolve_backward", grad, x, weight, None, Geometry())
    x, _, weight, _ = operands(1, 2, 2, 2, 130, False)
    assert_as_good_as_stock(kernels, "convolve", x, weight, None, Geometry())


@only_triton
def test_zero_padding_and_sign_bits(kernels):
    x, grad, weight, _ = operands(1, 1, 18, 8, 8, False)
    geometry = Geometry(dilation=4, zero_padded=True)
    through_relu = Epilogue(bias=fenced(8, dtype=BF16), relu=True)
    out, signs = kernels.convolve_with_signs(x, weight, geometry, through_relu)
    assert torch.equal(TORCH.gate(grad, signs), grad * (out > 0))
    for epilogue in (through_relu, Epilogue(gate=signs)):
        assert_as_good_as_stock(kernels, "convolve", x, weight, None, geometry, epilogue)


@only_triton
@pytest.mark.parametrize(("size", "gradient"), [(1e-12, 1e12), (1e9, 1e-25)])
def test_sizes_far_outside_float16(kernels, size, gradient):
    x, grad, weight, _ = operands(1, 4, 4, 8, 8, False)
    x, grad = x * size, grad * gradient
    assert_as_good_as_stock(kernels, "convolve", x, weight, None, Geometry())
    assert_as_good_as_stock(kernels, "convolve_backward", grad, x, weight, None, Geometry())


@only_triton
def test_the_dc_bin_of_a_bright_image_does_not_drown_the_other_tiles(kernels):
    """At 2048 px, features of mean 40 and deviation 1 have a DC bin of 10,000."""
    x, _, weight, _ = operands(1, 4, 16, 32, 8, False)
    x[0, 0, 0] = 1e4
    exact = TORCH.convolve(*map(widened, (x, weight)), None, Geometry())
    ours, stock = (p.convolve(x, weight, None, Geometry()) for p in (kernels, TORCH))
    for part in (np.s_[:], np.s_[:, :, 4:]):
        assert error(ours[part], exact[part]) <= 1.5 * error(stock[part], exact[part])


@only_triton
def test_the_largest_sum_does_not_overflow_and_zeros_stay_zeros(kernels):
    x, grad, weight, _ = operands(1, 4, 4, MOST_CHANNELS, 1, False)
    out = kernels.convolve(x.fill_(1), weight.fill_(1), None, Geometry())
    assert error(out, torch.full(out.shape, 9.0 * MOST_CHANNELS)) < 2**-8
    small = (x[..., :8].contiguous(), weight[:, :8], None, Geometry(), PLAIN)
    assert not any(g.any() for g in kernels.convolve_backward(grad.zero_(), *small)[:2])


@only_triton
def test_a_faint_image_beside_a_loud_one_keeps_its_digits(kernels):
    x, grad, weight, _ = operands(2, 4, 4, 8, 8, False)
    x[1] *= 1e-9
    grad[0] *= 1e-3
    args = (grad, x, weight, None, Geometry())
    assert_as_good_as_stock(kernels, "convolve_backward", *args)
    exact = TORCH.convolve(*map(widened, args[1:]))
    ours, stock = (p.convolve(*args[1:]) for p in (kernels, TORCH))
    assert error(1e9 * ours[1], 1e9 * exact[1]) <= 1.5 * error(1e9 * stock[1], 1e9 * exact[1])


@only_triton
def test_a_faint_filter_keeps_its_digits(kernels):
    x, _, weight, _ = operands(1, 8, 8, 8, 8, False)
    weight[0] *= 1e-7
    exact = TORCH.convolve(*map(widened, (x, weight)), None, Geometry())[..., 0]
    ours, stock = (p.convolve(x, weight, None, Geometry())[..., 0] for p in (kernels, TORCH))
    assert error(ours, exact) <= 1.5 * error(stock, exact)


@only_triton
def test_once_chosen_it_also_takes_an_image_too_small_to_be_tried(kernels, monkeypatch):
    monkeypatch.setattr(variant, "_LEAST_POSITIONS", 17)
    x, _, weight, _ = operands(1, 4, 4, 8, 8, False)
    assert not kernels.has_kernel(Call.of("convolve", x, weight, None, Geometry()))
    assert_as_good_as_stock(kernels, "convolve", x, weight, None, Geometry())


@only_triton
def test_float16_takes_it_only_for_inference_and_transforms_those_weights_once(
    kernels, monkeypatch
):
    x, _, weight, _ = operands(1, 5, 6, 16, 8, False)
    x, weight = x.to(F16), weight.to(F16)
    assert not kernels.has_kernel(Call.of("convolve", x, weight, None, Geometry()))
    exact, weight = TORCH.convolve(*map(widened, (x, weight)), None, Geometry()), constant(weight)
    first = kernels.convolve(x, weight, None, Geometry())
    assert error(first, exact) < 2**-9  # half of bfloat16's rounding
    monkeypatch.setattr(TritonTransforms, "weights", None)
    assert torch.equal(kernels.convolve(x, weight, None, Geometry()), first)


@only_triton
def test_a_gradient_in_two_parts_is_not_joined(kernels, monkeypatch):
    x, grad, weight, _ = operands(1, 5, 4, 8, 24, False)
    operand = (x, weight, None, Geometry())
    whole = kernels.convolve_backward(grad, *operand)
    first, more = (part.contiguous() for part in grad.split([8, 16], dim=-1))
    monkeypatch.setattr(torch, "cat", None)
    in_parts = kernels.convolve_backward(first, *operand, more=more)
    assert torch.equal(in_parts.x, whole.x) and torch.equal(in_parts.weight, whole.weight)


@only_triton
@pytest.mark.parametrize("louder", [1, 100])
def test_a_pair_is_added_among_the_points(kernels, monkeypatch, louder):
    x, _, weight, _ = operands(1, 7, 6, 8, 24, False)
    other, residual, other_weight, _ = operands(1, 7, 6, 16, 8, False)
    weight, other_weight = constant(weight), constant(other_weight / louder)
    monkeypatch.setattr(kernels, "convolve", None)
    epilogue = Epilogue(fenced(8, dtype=BF16), relu=True, residual=residual)
    pair = (x, weight, other * louder, other_weight, Geometry(), epilogue)
    assert_as_good_as_stock(kernels, "convolve_pair", *pair)


@pytest.mark.parametrize(
    ("shape", "outputs", "capability", "favoured"),
    [
        ((16, 32, 17, 384), 384, 86, True),
        ((1, 32, 17, 384), 384, 86, False),  # the weights' transform outweighs the saving
        ((16, 32, 32, 128), 512, 86, True),
        ((16, 32, 32, 128), 512, 90, False),  # an H100 multiplies too fast
    ],
)
def test_the_counts_choose(shape, outputs, capability, favoured):
    x, weight = (
        torch.empty(shape, device="meta"),
        torch.empty(outputs, shape[3], 3, 3, device="meta"),
    )
    assert counts.favour_winograd(x, weight, Geometry(), capability) == favoured

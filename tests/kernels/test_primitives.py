"""Each kernel against the `torch` primitive in float64, on the very same inputs.

No ReLU or clip can then fall differently in a gradient, and the error allowed is one rounding.
"""

import pytest
import torch

from support import DEVICE, GPU, error
from uffc_fast.kernels import batchnorm
from uffc_fast.kernels.problem import Problem
from uffc_fast.ops import backends
from uffc_fast.ops.backends import counts, variant
from uffc_fast.ops.backends import kernels as kernel_primitives
from uffc_fast.ops.backends.protocol import PLAIN, Epilogue, Geometry, NormParams
from uffc_fast.ops.backends.torch import TORCH, padding

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
TOLERANCE = {F32: 1e-5, BF16: 2**-8, F16: 2**-11}
DILATED = Geometry(dilation=2, rolled=True)
only_triton = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture(autouse=True)
def _direct_products(monkeypatch):
    """Winograd's way has tests of its own."""
    monkeypatch.setattr(counts, "favour_winograd", lambda *_: False)


def fenced(*shape, dtype=F32):
    """Random values with NaN on both sides, so that a stray read shows."""
    count = torch.Size(shape).numel()
    storage = torch.full((count + 2048,), torch.nan, dtype=dtype, device=DEVICE)
    return storage[1024:-1024].view(shape).copy_(torch.randn(shape))


def widened(arg):
    if isinstance(arg, NormParams | Epilogue):
        return type(arg)(*map(widened, arg))
    if isinstance(arg, list):
        return list(map(widened, arg))
    if isinstance(arg, torch.Tensor):
        return arg.cpu().double() if arg.is_floating_point() else arg.cpu()
    return torch.float64 if isinstance(arg, torch.dtype) else arg


def check(backend, name, tolerance, *args):
    ours = getattr(backends.primitives(args[0], backend), name)(*args)
    expected = getattr(TORCH, name)(*map(widened, args))
    results = (r if isinstance(r, tuple) else (r,) for r in (ours, expected))
    for i, (a, b) in enumerate(zip(*results, strict=True)):
        if b is None:
            assert a is None
        else:
            assert torch.equal(a.isnan().cpu(), b.isnan()), (name, i)
            assert error(a.nan_to_num(), b.nan_to_num()) <= tolerance, (name, i)
    return ours


IMAGES = [
    ((2, 3, 4, 1), F32),
    ((2, 9, 7, 3), F32),
    ((1, 10, 14, 70), F32),
    ((3, 8, 9, 6), BF16),
    ((1, 5, 16, 16), F16),
    ((1, 67, 2, 3), BF16),  # several steps along a column
    ((2, 2, 34, 3), BF16),  # and along a row
    ((1, 3, 4, 66), BF16),
    ((1, 129, 2, 2), BF16),  # too long for the tables
] + [((3, 33, 47, 192), BF16), ((2, 128, 128, 192), BF16), ((2, 256, 256, 4), F32)] * GPU


@only_triton
@pytest.mark.parametrize(("shape", "dtype"), IMAGES)
def test_transforms(backend, shape, dtype):
    b, h, w, c = shape
    x, y = fenced(*shape, dtype=dtype), fenced(b, h, w // 2 + 1, 2 * c, dtype=dtype)
    for scale, adjoint in [(1.0, False), (0.25, True)]:
        check(backend, "spectrum", TOLERANCE[dtype], x, dtype, scale, adjoint)
        check(
            backend, "image", TOLERANCE[dtype], y, w, dtype, scale, adjoint, x if adjoint else None
        )


@only_triton
@pytest.mark.parametrize("clip", [True, False])
@pytest.mark.parametrize(("shape", "dtype"), IMAGES)
def test_skip_and_clip(backend, shape, dtype, clip):
    b, h, w, c = shape
    x, grad = fenced(*shape, dtype=dtype).add_(1), fenced(*shape, dtype=dtype)
    y, logit = fenced(b, h, w // 2 + 1, 2 * c, dtype=dtype), fenced().fill_(0.3)
    tolerance = TOLERANCE[dtype]
    _, stats = check(backend, "spectrum_and_range", tolerance, x, dtype, 0.5)
    out, delta = check(
        backend, "skip_clip", tolerance, y, x, stats if clip else None, logit, 4.0, True, clip
    )
    assert bool(delta.isnan().any()) == clip and out.isfinite().all()
    _, sums = check(backend, "skip_clip_backward", tolerance, grad, delta, logit, clip)
    check(backend, "spectrum_and_skip_backward", tolerance, y, grad, delta, sums, logit, clip)


CONVOLUTIONS = [  # batch, height, width, inputs, outputs, kernel, geometry, position map, type
    (1, 3, 3, 2, 2, 3, DILATED, True, F32),
    (2, 9, 4, 6, 6, 3, DILATED, True, F32),
    (2, 4, 5, 24, 24, 3, DILATED, True, BF16),
    (1, 8, 7, 10, 10, 3, Geometry(), True, F16),
    (3, 5, 6, 6, 6, 1, Geometry(), True, F32),
    (1, 2, 5, 5, 3, 3, Geometry(), False, F32),
    (1, 5, 4, 136, 130, 1, Geometry(), False, BF16),
    (4, 15, 17, 8, 8, 3, DILATED, True, BF16),  # large tiles, and several runs of positions
    (2, 23, 23, 4, 72, 1, Geometry(), True, F32),
] + [(b, 32, 17, 384, 384, 3, DILATED, True, t) for b in (1, 16) for t in TOLERANCE] * GPU


def operands(b, h, w, inputs, outputs, kernel, mapped, dtype):
    x, grad = fenced(b, h, w, inputs, dtype=dtype), fenced(b, h, w, outputs, dtype=dtype)
    weight = fenced(outputs, kernel, kernel, inputs + mapped).permute(0, 3, 1, 2)
    position = fenced(h, w) if mapped else None
    for master in (weight, position) if mapped else (weight,):
        master.copy_(master.to(dtype))
    return x, grad, weight, position


@pytest.mark.parametrize(
    "case", CONVOLUTIONS, ids=lambda case: "-".join(map(str, case[:6] + case[8:]))
)
def test_convolution(backend, case):
    *sizes, geometry, mapped, dtype = case
    x, grad, weight, position = operands(*sizes, mapped, dtype)
    gated = geometry == DILATED
    relu, gate = Epilogue(relu=not gated), Epilogue(gate=x if gated else None)
    out = check(backend, "convolve", TOLERANCE[dtype], x, weight, position, geometry, relu)
    args = (grad, x, weight, position, geometry, gate, True)
    grads = check(backend, "convolve_backward", TOLERANCE[dtype], *args)
    if GPU:  # a result that moves is a race
        kernels = backends.primitives(x, backend)
        assert torch.equal(out, kernels.convolve(x, weight, position, geometry, relu))
        assert all(map(torch.equal, grads[:2], kernels.convolve_backward(*args)[:2]))


@pytest.mark.parametrize("widths", [[8, 24], [3, 4]])
def test_a_gradient_in_two_parts_is_not_joined(backend, monkeypatch, widths):
    x, grad, weight, _ = operands(2, 5, 4, 8, sum(widths), 3, False, F16)
    first, more = (fenced(*part.shape, dtype=F16).copy_(part) for part in grad.split(widths, -1))
    exact = TORCH.convolve_backward(*map(widened, (grad, x, weight)), None, Geometry())
    monkeypatch.setattr(torch, "cat", None)
    kernels = backends.primitives(x, backend)
    ours = kernels.convolve_backward(first, x, weight, None, Geometry(), more=more)
    assert max(error(ours.x, exact.x), error(ours.weight, exact.weight)) <= TOLERANCE[F16]


@only_triton
@pytest.mark.parametrize(
    ("size", "outputs", "dtype"),
    [((1, 4, 4), 8, F16), ((2, 9, 11), 72, BF16)] + [((3, 256, 264), 64, BF16)] * GPU,
)
def test_the_stem(backend, monkeypatch, size, outputs, dtype):
    if (kernels := backends.primitives(fenced(1), backend))._capability < 80:
        pytest.skip("there it is the library's")
    monkeypatch.setattr(kernel_primitives, "_CUDNN", None)
    x, grad, weight, _ = operands(*size, 4, outputs, 7, False, dtype)
    epilogue = Epilogue(fenced(outputs), relu=True)
    out = check(backend, "convolve", TOLERANCE[dtype], x, weight, None, Geometry(), epilogue)
    again, signs = kernels.convolve_with_signs(x, weight, Geometry(), epilogue)
    assert torch.equal(again, out) and torch.equal(TORCH.gate(grad, signs), grad * (out > 0))


@only_triton
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "dtype"),
    [(1, 5, 3, BF16), (70, 72, 136, F16), (1200, 16, 256, BF16), (9, 8, 8, F32)]
    + [(4112, 768, 3072, BF16), (257, 2048, 512, F16)] * GPU,
)
def test_linear_layers(backend, tokens, inputs, outputs, dtype):
    x, residual = fenced(tokens, inputs, dtype=dtype), fenced(tokens, outputs, dtype=dtype)
    weight = fenced(outputs, inputs, dtype=dtype).div_(inputs**0.5)
    bias, tolerance = fenced(outputs, dtype=dtype), TOLERANCE[dtype]
    check(backend, "linear", tolerance, x, weight, bias, residual)
    check(backend, "linear_gelu", tolerance, x, weight, bias, True)
    check(backend, "linear_gelu", tolerance, x, weight, None, False)
    check(backend, "linear_backward", tolerance, residual, weight, x)
    stacked, more = fenced(3 * inputs, outputs, dtype=dtype), [x.flip(0), x.flip(1)]
    check(backend, "linear_backward", tolerance, x, stacked, None, more)


def test_tf32_rounds_to_nearest(backend, monkeypatch):
    """Truncation would shrink a product of positive numbers by 7e-4."""
    monkeypatch.setattr(variant, "allows_tf32", lambda _: True)
    x, grad, weight, position = (t.abs_() for t in operands(2, 6, 5, 12, 12, 3, True, F32))
    out = check(backend, "convolve", 1.5e-4, x, weight, position, DILATED, PLAIN)
    check(backend, "convolve_backward", 1.5e-4, grad, x, weight, position, DILATED, PLAIN, True)
    exact = TORCH.convolve(*map(widened, (x, weight, position)), DILATED, PLAIN)
    assert error(out, exact) > 1e-6


@only_triton
def test_sums_in_float16_are_flushed_often_enough(backend):
    x, _, weight, _ = operands(1, 4, 4, 192, 16, 3, False, F16)
    half_sums = kernel_primitives.KernelPrimitives(None, 86, variant.HALF_SUMS)
    exact = TORCH.convolve(*map(widened, (x, weight)), None, Geometry())
    ours = half_sums.convolve(x, weight, None, Geometry())
    assert not torch.equal(
        ours, backends.primitives(x, backend).convolve(x, weight, None, Geometry())
    )
    assert error(ours, exact) <= TOLERANCE[F16]


@pytest.mark.parametrize(
    ("positions", "outputs", "processors", "large"),
    [
        (5440, 384, 128, False),
        (4096, 128, 28, False),
        (16384, 192, 28, False),
        (16384, 512, 28, True),
    ],
)
def test_tiles_that_would_leave_the_card_idle_are_passed_over(
    positions, outputs, processors, large
):
    problem = Problem(1, 1, positions, roll=0, pad=1, zero_padded=False, processors=processors)
    assert problem.takes_large_tiles(outputs, (128, 128), (128, 64)) == large


@pytest.mark.parametrize("processors", [24, 28, 40, 76, 128, 132])
def test_a_weight_gradient_fills_the_card(processors):
    problem = Problem(16, 32, 17, roll=0, pad=1, zero_padded=False, processors=processors)
    programs = 81 * problem.splits(81)
    assert programs / (problem.waves(programs) * processors) > 0.8


@pytest.mark.parametrize("outputs", [5, 6])
def test_an_epilogue_of_odd_channels_or_at_odd_addresses(backend, outputs):
    x, residual, weight, _ = operands(2, 3, 4, 8, outputs, 1, False, F16)
    addend = fenced(2, 3, 4, outputs + 3, dtype=F16)[..., 1:-2]
    epilogue = Epilogue(fenced(outputs + 1)[1:], addend, relu=True, residual=residual)
    check(backend, "convolve", TOLERANCE[F16], x, weight, None, Geometry(), epilogue)


def test_relu_keeps_nan(backend):
    x, _, weight, _ = operands(1, 4, 4, 4, 4, 1, False, F32)
    x[0, 0, 0, 0] = torch.nan
    assert (
        check(backend, "convolve", 1e-5, x, weight, None, Geometry(), Epilogue(relu=True))
        .isnan()
        .sum()
        == 4
    )


@only_triton
@pytest.mark.parametrize(
    ("shape", "dtype", "leak"),
    [
        ((2, 3, 3, 5), F32, 0.2),
        ((1, 91, 91, 64), F32, 0.0),
        ((2, 9, 8, 80), BF16, 0.0),
        ((3, 7, 7, 8), F16, 0.2),
    ],
)
def test_batch_norm(backend, shape, dtype, leak):
    x, grad, residual = (fenced(*shape, dtype=dtype) for _ in range(3))
    x.add_(20)  # where a variance from sums of squares would lose its digits
    weight, bias = fenced(shape[3]), fenced(shape[3])
    _, mean, var = check(
        backend, "batch_norm_relu", TOLERANCE[dtype], x, weight, bias, 1e-5, residual, leak
    )
    norm = NormParams(weight, bias, mean, var, 1e-5, leak)
    check(backend, "norm_relu", TOLERANCE[dtype], x, norm, None)
    grad *= ((x - mean) * (var + 1e-5).rsqrt() * weight + bias).abs() > 1e-4  # clear of the kink
    for batch in (True, False):
        check(backend, "norm_relu_backward", TOLERANCE[dtype], grad, x, norm, batch)


@pytest.mark.parametrize(
    ("sizes", "geometry", "dtype"),
    [
        ((2, 13, 11, 8, 136, 1), Geometry(), BF16),
        ((1, 10, 14, 8, 5, 3), Geometry(stride=2), F32),
        ((2, 7, 9, 8, 8, 3), Geometry(transposed=True), F32),
        ((1, 12, 13, 4, 72, 7), Geometry(), F16),  # the stem
        ((1, 4, 5, 8, 8, 7), Geometry(), F32),  # the library's product
    ]
    + [((4, 256, 256, 64, 128, 3), Geometry(stride=2), BF16)] * GPU,
)
def test_a_convolution_finds_its_norms_statistics(backend, monkeypatch, sizes, geometry, dtype):
    monkeypatch.setattr(batchnorm, "_MOST_RUNS", 256 if GPU else 4)  # so that they merge in stages
    x, _, weight, _ = operands(*sizes, False, dtype)
    weight /= 8
    shape = geometry.output_shape(x, weight)
    far_from_zero, residual = fenced(*shape, dtype=dtype).add_(20), fenced(*shape, dtype=dtype)
    norm = (fenced(shape[-1]), fenced(shape[-1]), 1e-5, residual)
    kernels, epilogue = backends.primitives(x, backend), Epilogue(addend=far_from_zero)
    raw, *results = kernels.convolve_with_norm(x, weight, geometry, epilogue, *norm)
    assert torch.equal(raw, kernels.convolve(x, weight, None, geometry, epilogue))
    exact = TORCH.batch_norm_relu(*map(widened, (raw, *norm)))
    for ours, true in zip(results, exact, strict=True):
        assert error(ours, true) <= TOLERANCE[ours.dtype]


@only_triton
@pytest.mark.parametrize(("shape", "dtype"), [((1, 1, 3), F32), ((2, 9, 33, 16), BF16)])
def test_difference(backend, shape, dtype):
    a, b = fenced(*shape, dtype=dtype), fenced(*shape, dtype=dtype)
    check(backend, "difference", TOLERANCE[dtype], a, b)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("inputs", "outputs"), [(72, 136), (8, 1), (1, 5)])
def test_transposed_weights_of_one_tap(backend, inputs, outputs, stride):
    x, weight = fenced(2, 5, 7, inputs, dtype=F16), fenced(inputs, outputs, 1, 1, dtype=F16)
    geometry = Geometry(stride=stride, zero_padded=True)
    check(backend, "convolve", TOLERANCE[F16], x, weight.transpose(0, 1), None, geometry)


ZERO_PADDED = Geometry(dilation=2, zero_padded=True)
FUSED = [  # batch, height, width, inputs, outputs, kernel, geometry, type
    (2, 13, 11, 8, 16, 1, Geometry(), F32),
    (1, 5, 7, 16, 136, 3, Geometry(), BF16),
    (4, 15, 17, 8, 8, 3, ZERO_PADDED, F16),  # large tiles
    (1, 1, 2, 8, 24, 3, ZERO_PADDED, F32),  # smaller than the kernel's reach
    (2, 6, 10, 8, 16, 3, Geometry(stride=2), F32),
    (2, 7, 5, 8, 8, 3, Geometry(stride=2, zero_padded=True), F32),
    (3, 5, 8, 8, 8, 1, Geometry(stride=2, zero_padded=True), F32),
    (2, 5, 7, 72, 72, 3, Geometry(transposed=True), F32),
    (1, 4, 5, 8, 8, 7, Geometry(zero_padded=True), F32),  # a pass after the library's product
] + [(16, 32, 32, 256, 512, k, ZERO_PADDED, BF16) for k in (1, 3)] * GPU


@pytest.mark.parametrize("case", FUSED, ids=lambda case: "-".join(map(str, case[:6])))
def test_epilogues(backend, case):
    *sizes, geometry, dtype = case
    x, _, weight, _ = operands(*sizes, False, dtype)
    *size, outputs = TORCH.convolve(x, weight, None, geometry).shape
    bias, residual = fenced(outputs, dtype=dtype), fenced(*size, outputs, dtype=dtype)
    addend = fenced(*size, outputs + 24, dtype=dtype)[..., 8:-16]
    tolerance, through_relu = TOLERANCE[dtype], Epilogue(bias, addend, relu=True)
    check(
        backend,
        "convolve",
        tolerance,
        x,
        weight,
        None,
        geometry,
        through_relu._replace(residual=residual),
    )

    kernels = backends.primitives(x, backend)
    out, signs = kernels.convolve_with_signs(x, weight, geometry, through_relu)
    assert torch.equal(out, kernels.convolve(x, weight, None, geometry, through_relu))
    assert torch.equal(check(backend, "gate", 0, residual, signs), residual * (out > 0))
    for other in (None, out):
        check(backend, "gate", tolerance, residual, signs, fenced(), other)
    check(
        backend,
        "convolve",
        tolerance,
        x,
        weight,
        None,
        geometry,
        Epilogue(addend=addend, gate=signs),
    )

    if not geometry.zero_padded:  # only frozen networks are, and their backward is the call above
        others = fenced(*x.shape, dtype=dtype).transpose(1, 2).contiguous().transpose(1, 2)
        backward = (residual, x, weight, None, geometry, Epilogue(addend=others, gate=x))
        check(backend, "convolve_backward", tolerance, *backward)


@only_triton
@pytest.mark.parametrize(
    ("shape", "pad", "roll"), [((2, 4, 5, 3), 3, 0), ((1, 3, 3, 70), 2, 1), ((2, 40, 31, 4), 1, 20)]
)
def test_reflection(backend, shape, pad, roll):
    from uffc_fast.kernels import reflection

    x = fenced(*shape)
    padded = reflection.reflect(x, pad, roll)
    assert torch.equal(padded, padding.reflect(x, pad, roll))
    grad = fenced(*padded.shape)
    expected = padding.reflect_backward(widened(grad), pad, roll)
    assert error(reflection.reflect_backward(grad, pad, roll, PLAIN), expected) < 1e-6

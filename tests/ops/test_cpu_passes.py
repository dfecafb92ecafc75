"""The C++ passes, for each width of vector, against the library's primitives in float64."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import uffc_fast as uf
from support import assert_all_close, differentiate, error
from tests.kernels.test_primitives import BF16, DILATED, F32, TOLERANCE, ZERO_PADDED, widened
from uffc_fast.models.discriminator import Discriminator
from uffc_fast.models.mae import Layer
from uffc_fast.models.units import FourierUnit
from uffc_fast.ops.backends.cpu import CPU, choice, direct, passes
from uffc_fast.ops.backends.cpu.transforms import CpuTransforms
from uffc_fast.ops.backends.protocol import Epilogue, Geometry, NormParams
from uffc_fast.ops.backends.torch import TORCH

_RUNNABLE = {"AVX512": ["AVX512", "AVX2"], "AVX2": ["AVX2"]}
_KINDS = [  # of convolution: the filter's side, and the geometry
    (1, Geometry()),
    (3, Geometry()),
    (3, Geometry(dilation=2)),
    (3, ZERO_PADDED),
    (3, Geometry(stride=2)),
    (3, Geometry(transposed=True)),
    (4, Geometry(stride=2, zero_padded=True)),
]


@pytest.fixture(autouse=True, params=_RUNNABLE.get(torch.backends.cpu.get_cpu_capability(), []))
def _each_build(request, monkeypatch):
    """On three threads, with Winograd's way at any size, a few tiles at a time."""
    built = passes._built(request.param)
    if built is None:
        pytest.skip("the CPU's passes are not built")
    monkeypatch.setattr(passes, "module", lambda: built)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(choice, "_winograd_pays", lambda *_: True)
    monkeypatch.setattr(CpuTransforms, "forward_run", 5)
    monkeypatch.setattr(CpuTransforms, "backward_run", 5)
    torch.use_deterministic_algorithms(True)  # so that an element that is never written is NaN
    yield
    torch.use_deterministic_algorithms(False)


def fenced(*shape, dtype=F32):
    """Random values with NaN on both sides, so that a stray read shows."""
    storage = torch.full((torch.Size(shape).numel() + 2048,), torch.nan, dtype=dtype)
    return storage[1024:-1024].view(shape).copy_(torch.randn(shape))


def check(name, dtype, *args):
    ours, exact = getattr(CPU, name)(*args), getattr(TORCH, name)(*map(widened, args))
    pairs = zip(*(r if isinstance(r, tuple) else (r,) for r in (ours, exact)), strict=True)
    for a, b in pairs:
        assert (a is None) == (b is None)
        assert b is None or error(a, b) <= TOLERANCE[dtype], name
    return ours


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (8, 8), (19, 6), (12, 37)])
def test_fourier_transforms(monkeypatch, size, dtype):
    monkeypatch.setattr(CPU, "_spectrum", None)  # so that the library cannot stand in
    monkeypatch.setattr(CPU, "_image", None)
    height, width = size
    x, y = fenced(2, *size, 32, dtype=dtype), fenced(2, height, width // 2 + 1, 64, dtype=dtype)
    for scale, adjoint in [(1.0, False), (0.25, True)]:
        check("spectrum", dtype, x, dtype, scale, adjoint)
        check("image", dtype, y, width, dtype, scale, adjoint, x if adjoint else None)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("shape", "mapped", "geometry"),
    [
        ((1, 3, 3, 16), True, DILATED),
        ((2, 19, 10, 48), True, DILATED),
        ((3, 2, 5, 16), False, Geometry()),
        ((2, 9, 17, 32), True, Geometry()),
    ],
)
def test_winograd_and_both_gradients(monkeypatch, shape, mapped, geometry, dtype):
    monkeypatch.setattr(CPU, "product", None)
    monkeypatch.setattr(CPU, "product_backward", None)
    *size, inputs = shape
    x, grad = fenced(*shape, dtype=dtype), fenced(*size, 32, dtype=dtype)
    weight = fenced(32, 3, 3, inputs + mapped).permute(0, 3, 1, 2)
    position = fenced(*size[1:]) if mapped else None
    addend = fenced(*size, 56, dtype=dtype)[..., 8:-16]
    forward = Epilogue(fenced(32), addend, relu=True, residual=grad)
    check("convolve", dtype, x, weight, position, geometry, forward)
    backward = Epilogue(addend=x.transpose(1, 2).contiguous().transpose(1, 2), gate=x)
    for wanted in [(True, True), (True, False), (False, True)]:
        check("convolve_backward", dtype, grad, x, weight, position, geometry, backward, *wanted)
    first, more = (part.contiguous() for part in grad.chunk(2, dim=-1))
    check(
        "convolve_backward", dtype, first, x, weight, position, geometry, backward, True, True, more
    )


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(("kernel", "geometry"), [(3, ZERO_PADDED), (1, Geometry())])
@pytest.mark.parametrize("size", [(1, 1), (7, 10)])
def test_sign_bits(size, kernel, geometry, dtype):
    x, grad = fenced(2, *size, 16, dtype=dtype), fenced(2, *size, 48, dtype=dtype)
    weight, through_relu = (
        fenced(48, 16, kernel, kernel, dtype=dtype),
        Epilogue(addend=grad, relu=True),
    )
    out, signs = CPU.convolve_with_signs(x, weight, geometry, through_relu)
    assert torch.equal(out, check("convolve", dtype, x, weight, None, geometry, through_relu))
    for gate in (CPU.gate, TORCH.gate):
        assert torch.equal(gate(grad, signs), grad * (out > 0))
    check("convolve", dtype, x, weight, None, geometry, Epilogue(gate=signs))


@pytest.mark.parametrize("leak", [0.0, 0.2])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 3, 3, 16), F32), ((1, 91, 91, 48), F32), ((2, 9, 8, 80), BF16)]
)
def test_batch_norm(shape, dtype, leak):
    x, grad, residual = (fenced(*shape, dtype=dtype) for _ in range(3))
    x.add_(20)  # where a variance from sums of squares would lose its digits
    weight, bias = fenced(shape[3]), fenced(shape[3])
    _, mean, var = check("batch_norm_relu", dtype, x, weight, bias, 1e-5, residual, leak)
    norm = NormParams(weight, bias, mean, var, 1e-5, leak)
    check("norm_relu", dtype, x, norm, None)
    grad *= ((x - mean) * (var + 1e-5).rsqrt() * weight + bias).abs() > 1e-4  # clear of the kink
    for batch in (True, False):
        check("norm_relu_backward", dtype, grad, x, norm, batch)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("size", [(4, 4), (9, 13)])
@pytest.mark.parametrize(("inputs", "outputs", "weight_grad"), [(80, 3, True), (4, 48, False)])
def test_the_gradients_at_the_ends(monkeypatch, inputs, outputs, weight_grad, size, dtype):
    if not passes.multiplies(dtype):
        pytest.skip("the library takes these products")
    monkeypatch.setattr(CPU, "product_backward", None)
    x, grad = fenced(2, *size, inputs, dtype=dtype), fenced(2, *size, outputs, dtype=dtype)
    operands = (grad, x, fenced(outputs, inputs, 7, 7), None, Geometry(), Epilogue(addend=x))
    check("convolve_backward", dtype, *operands, True, weight_grad)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_frozen_transformer_layer(monkeypatch, dtype):
    layer = Layer(48, heads=3, mlp_width=80, eps=1e-6).requires_grad_(False).to(dtype)
    x, grad = torch.randn(2, 3, 11, 48, dtype=dtype)

    def both_ways(layer, x, backend):
        with uf.use_backend(backend):
            out = layer(x := x.clone().requires_grad_())
            return out, *torch.autograd.grad(out, x, grad.to(x.dtype))

    assert layer(x[:0]).shape == (0, 11, 48)
    exact = both_ways(copy.deepcopy(layer).double(), x.double(), "reference")
    if passes.multiplies(dtype):
        monkeypatch.setattr(torch.nn.functional, "linear", None)
    for ours, expected in zip(both_ways(layer, x, "torch"), exact, strict=True):
        assert error(ours, expected) < {F32: 1e-5, BF16: 2**-7}[dtype]


def test_the_discriminator_computes_only_the_gradients_that_are_asked_for(monkeypatch):
    network, x = Discriminator(16), torch.randn(2, 3, 30, 37)
    asked, real = [], direct.weight_gradient
    monkeypatch.setattr(direct, "weight_gradient", lambda *a: asked.append(1) or real(*a))

    def gradients(network, x, backend):
        with uf.use_backend(backend):
            logits, _ = network(x := x.clone().requires_grad_())
            (grad_x,) = torch.autograd.grad(logits.square().sum(), x, retain_graph=True)
            assert not asked
            weights = [p for p in network.parameters() if p.dim() == 4]
            return grad_x, *torch.autograd.grad(logits.square().sum(), weights)

    exact = gradients(copy.deepcopy(network).double(), x.double(), "reference")
    assert max(map(error, gradients(network, x, "torch"), exact)) < 1e-4
    assert len(asked) == 4


def test_threads_keep_their_own_scratch():
    images, weight = [fenced(1, 16, 16, 32) for _ in range(32)], fenced(32, 32, 3, 3)

    def convolve(x):
        return CPU.convolve(x, weight, None, Geometry())

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, list(pool.map(convolve, images)), map(convolve, images)))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("shape", "outputs", "side", "geometry"),
    [
        ((1, 1, 1, 16), 16, 1, Geometry()),
        ((3, 37, 41, 32), 80, 1, Geometry()),  # more pixels than one round sums, and an odd count
        ((2, 3, 5, 1072), 208, 1, Geometry()),  # more channels than a panel has steps
        ((2, 7, 6, 32), 48, 1, Geometry(stride=2, zero_padded=True)),
        ((2, 2, 3, 16), 16, 3, Geometry()),
        ((1, 9, 8, 144), 112, 3, Geometry()),
        ((2, 8, 11, 48), 32, 3, Geometry(stride=2)),
        ((2, 9, 7, 16), 32, 3, Geometry(dilation=4, zero_padded=True)),
        ((2, 9, 10, 16), 16, 4, Geometry(stride=2, zero_padded=True)),
        ((2, 5, 4, 16), 16, 4, Geometry(zero_padded=True)),
        ((1, 4, 9, 16), 16, 7, Geometry()),
        ((2, 5, 7, 32), 16, 3, Geometry(transposed=True)),
        ((2, 1, 6, 16), 80, 4, Geometry(transposed=True)),
    ],
)
def test_direct_convolutions_and_both_gradients(monkeypatch, shape, outputs, side, geometry, dtype):
    if not passes.multiplies(dtype):
        pytest.skip("the library takes these products")
    monkeypatch.setattr(choice, "_winograd_pays", lambda *_: False)
    monkeypatch.setattr(CPU, "product", None)
    monkeypatch.setattr(CPU, "product_backward", None)
    x = fenced(*shape, dtype=dtype)
    first, second = (shape[3], outputs) if geometry.transposed else (outputs, shape[3])
    weight = fenced(first, side, side, second).permute(0, 3, 1, 2)
    turned = fenced(second, side, side, first, dtype=dtype).permute(3, 0, 1, 2)
    grad = fenced(*TORCH.convolve(x, weight, None, geometry).shape, dtype=dtype)
    forward = Epilogue(fenced(outputs), grad, relu=True, residual=grad)
    for kernel in (weight, turned):
        check("convolve", dtype, x, kernel, None, geometry, forward)
        check(
            "convolve_backward", dtype, grad, x, kernel, None, geometry, Epilogue(addend=x, gate=x)
        )


@pytest.mark.parametrize("seed", range(24))
def test_any_convolution_is_right_and_the_same_on_any_number_of_threads(monkeypatch, seed):
    draw = random.Random(seed)
    side, geometry = draw.choice(_KINDS)
    dtype = draw.choice([F32, BF16]) if passes.multiplies(BF16) else F32
    inputs, outputs = (16 * draw.randint(1, 9) for _ in range(2))
    height, width = (draw.randint(geometry.dilation + 1, 29) for _ in range(2))
    by_winograd = draw.random() < 0.5
    monkeypatch.setattr(choice, "_winograd_pays", lambda *_: by_winograd)
    monkeypatch.setattr(CpuTransforms, "backward_run", draw.choice([7, 320]))
    monkeypatch.setattr(CpuTransforms, "forward_run", draw.choice([7, 320]))
    x = fenced(draw.randint(1, 3), height, width, inputs, dtype=dtype)
    first, second = (inputs, outputs) if geometry.transposed else (outputs, inputs)
    weight = fenced(first, side, side, second).permute(0, 3, 1, 2)
    grad = fenced(*geometry.output_shape(x, weight), dtype=dtype)

    def on(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        out = check("convolve", dtype, x, weight, None, geometry)
        return out, *check("convolve_backward", dtype, grad, x, weight, None, geometry)[:2]

    assert all(map(torch.equal, on(1), on(draw.randint(2, 11))))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("geometry", [Geometry(), Geometry(stride=2, zero_padded=True)])
def test_the_stem(monkeypatch, geometry, dtype):
    if passes.multiplies(dtype):
        monkeypatch.setattr(CPU, "product", None)
    x, weight = fenced(2, 70, 51, 4, dtype=dtype), fenced(32, 4, 7, 7)
    check("convolve", dtype, x, weight, None, geometry, Epilogue(fenced(32), relu=True))


def test_bfloat16_is_rounded_as_pytorch_does_and_a_nan_survives_the_relu():
    ties = torch.arange(0x3F80_8000, 0x3F90_8000, 0x1_0000, dtype=torch.int32).view(F32)
    edges = torch.tensor([torch.nan, torch.inf, -torch.inf, 3.4e38, 1e-40, -0.0] + [0.0] * 10)
    x = torch.cat((ties, edges, torch.randn(4064))).view(1, 1, -1, 16)
    out = passes.finish(x, Epilogue(relu=True), out=torch.empty_like(x, dtype=BF16))
    torch.testing.assert_close(out, x.relu().to(BF16), rtol=0, atol=0, equal_nan=True)


def test_no_pass_is_given_what_it_cannot_read():
    x, weight = fenced(1, 4, 4, 16), fenced(16, 16, 3, 3)
    with pytest.raises(RuntimeError, match="on the CPU"):
        CPU.convolve(x, weight.to("meta"), None, Geometry())
    with pytest.raises(RuntimeError, match="must match"):
        CPU.convolve(x, weight, None, Geometry(), Epilogue(addend=x[:, :2]))
    with pytest.raises(RuntimeError, match="channels"):
        CPU.convolve(fenced(1, 4, 4, 32), weight, None, Geometry())


@pytest.mark.parametrize("kind", [uf.UnbiasedFourierUnit, FourierUnit])
def test_the_units(kind):
    unit, (x, grad) = kind(16), torch.randn(2, 3, 16, 9, 12)
    ours = differentiate(copy.deepcopy(unit), x, grad, "torch")
    assert_all_close(ours, differentiate(unit.double(), x.double(), grad, "reference"), 1e-4)


@pytest.mark.parametrize("channels", [16, 48])
def test_an_input_of_other_channels_is_refused(channels):
    with pytest.raises(RuntimeError, match="channels"):
        FourierUnit(32)(torch.randn(2, channels, 8, 8))


@torch.no_grad()
def test_tools_that_cannot_see_the_passes_get_stock_operations():
    unit, (x, other) = uf.UnbiasedFourierUnit(16, adaclip=False), torch.randn(2, 1, 16, 8, 8)
    assert error(make_fx(unit)(x)(other), unit(other)) < 1e-5
    with forward_ad.dual_level():
        _, tangent = forward_ad.unpack_dual(unit(forward_ad.make_dual(x, other)))
    _, expected = torch.func.jvp(unit, (x,), (other,))
    assert error(tangent, expected) < 1e-5

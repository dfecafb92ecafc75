"""The special cases of the `torch` back end, each against the stock operations."""

import pytest
import torch
from dispatching import Convolutions

import uffc_fast as uf
from support import assert_all_close, differentiate, error, vectors
from uffc_fast import ops
from uffc_fast.models.layers import ReflectConv2d
from uffc_fast.ops.backends.cpu import CPU, passes, tap_products
from uffc_fast.ops.backends.cpu import primitives as cpu
from uffc_fast.ops.backends.protocol import Geometry, NormParams
from uffc_fast.ops.backends.torch import TORCH, convolution
from uffc_fast.ops.backends.torch import primitives as library
from uffc_fast.ops.penalty import input_gradient
from uffc_fast.ops.tensors import accumulation_dtype
from uffc_fast.training.memory.tally import Tally


class OnTheFastPath(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x):
        return ops.convolve(x, self.conv)


def compare(conv, x, tolerance, autocast=None):
    conv = OnTheFastPath(conv)
    grad = torch.randn_like(conv(x))
    ours = differentiate(conv, x, grad, "torch", autocast)
    assert_all_close(ours, differentiate(conv.double(), x.double(), grad, "reference"), tolerance)


def spy(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(
        module, name, lambda *args, **named: calls.append(1) or real(*args, **named)
    )
    return calls


def backward_operands(shape, outputs, kernel, geometry, dtype):
    """The arguments of `convolve_backward`, for an input of `shape`."""
    x = torch.randn(shape, dtype=dtype)
    channels = (shape[3], outputs) if geometry.transposed else (outputs, shape[3])
    weight = torch.randn(*channels, kernel, kernel, dtype=dtype)
    grad = torch.randn_like(CPU.convolve(x, weight, None, geometry))
    return grad, x, weight, None, geometry


@pytest.mark.parametrize(("outputs", "kernel", "stride"), [(3, 7, 1), (8, 7, 1), (8, 3, 2)])
@pytest.mark.parametrize("size", [(8, 8), (16, 24), (10, 14)])
def test_mending_the_border(monkeypatch, size, outputs, kernel, stride):
    monkeypatch.setattr(convolution, "_LARGE", 0)
    calls = spy(monkeypatch, CPU, "_by_mending_border")
    backward = spy(monkeypatch, CPU, "_halving_backward" if stride == 2 else "_head_backward")
    compare(
        ReflectConv2d(5, outputs, kernel, stride).double(), torch.randn(2, 5, *size).double(), 1e-12
    )
    assert calls and len(backward) == (stride == 2 or outputs == 3)


@pytest.mark.parametrize("batch_statistics", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_huge_batch_norm_has_one_gradient_at_a_time(monkeypatch, dtype, batch_statistics):
    grad, x = (torch.randn(2, 3, 15, 23, 6) + 3).to(dtype)
    wide = accumulation_dtype(dtype)
    weight, bias = torch.randn(2, 6, dtype=wide)
    _, mean, var = TORCH.batch_norm_relu(x, weight, bias, 1e-5, None)
    norm = NormParams(weight, bias, mean, var, 1e-5)
    usual = TORCH.norm_relu_backward(grad, x, norm, batch_statistics)
    monkeypatch.setattr(library, "_HUGE", 0)
    with Tally() as tally:
        ours = TORCH.norm_relu_backward(grad, x, norm, batch_statistics)
    assert tally.peak < 1.3 * x.nbytes
    for a, b in zip(ours, usual, strict=True):
        assert error(a, b) < (2**-7 if a.dtype == torch.bfloat16 else 1e-5)


@pytest.mark.parametrize("used", [0, 1])
def test_a_pair_of_which_one_result_is_not_used(used):
    class Pair(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = ReflectConv2d(3, 7, 3), ReflectConv2d(3, 2, 3)
            self.norm = torch.nn.BatchNorm2d(2)

        def forward(self, x):
            total, rest = ops.pair_norm_relu(x, self.first, x, self.second, self.norm, None, [2, 5])
            return (total.value, rest)[used]

    pair, x = Pair().double(), torch.randn(2, 3, 5, 6).double().requires_grad_()

    def gradients(backend):
        with uf.use_backend(backend):
            return torch.autograd.grad(pair(x).sin().sum(), (x, pair.first.weight))

    assert max(map(error, gradients("torch"), gradients("reference"))) < 1e-12


@pytest.mark.parametrize("stride", [1, 2])
def test_tap_products(monkeypatch, stride):
    monkeypatch.setattr(passes, "module", lambda: None)
    calls = spy(monkeypatch, tap_products, "tap_products")
    compare(ReflectConv2d(128, 128, 3, stride), torch.randn(2, 128, 6, 7), 2**-7, torch.bfloat16)
    assert calls


@pytest.mark.parametrize("band", [1, 30, 300])  # one row, a few rows, a few images
@pytest.mark.parametrize(
    ("outputs", "kernel", "geometry"),
    [
        (6, 3, Geometry()),
        (6, 1, Geometry()),
        (6, 3, Geometry(stride=2)),
        (6, 3, Geometry(dilation=2, rolled=True)),
        (3, 7, Geometry()),
        (6, 3, Geometry(transposed=True)),
        (6, 4, Geometry(transposed=True)),
    ],
)
def test_tap_products_in_bands(monkeypatch, outputs, kernel, geometry, band):
    operands = backward_operands((5, 11, 12, 5), outputs, kernel, geometry, torch.float64)
    expected = CPU.convolve_backward(*operands)
    monkeypatch.setattr(tap_products, "suits_tap_products", lambda *_: True)
    monkeypatch.setattr(tap_products, "_BAND", band)
    calls = spy(monkeypatch, tap_products, "tap_products")
    ours = CPU.convolve_backward(*operands)
    assert calls and error(ours[0], expected[0]) == 0 and error(ours[1], expected[1]) < 1e-12


@pytest.mark.parametrize("geometry", [Geometry(), Geometry(stride=2), Geometry(transposed=True)])
@pytest.mark.parametrize(("capability", "by_the_library"), [("AVX2", 0), ("AVX512", 1)])
def test_avx2_gets_no_large_weight_gradient(monkeypatch, geometry, capability, by_the_library):
    """oneDNN's takes minutes at 2048 px."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    operands = backward_operands((1, 96, 96, 32), 32, 3, geometry, torch.float32)
    with Convolutions() as seen:
        CPU.convolve_backward(*operands)
    assert seen.weight_gradients == by_the_library


@pytest.mark.parametrize("padding", [0, 1])
def test_the_scratch_of_tap_products_does_not_grow_with_the_image(padding):
    """No memory plan sees it, since fake tensors take the library's path."""

    kernel = torch.empty(4, 4, 3, 3)
    aten = convolution.AtenGeometry(stride=(2, 2), padding=(padding, padding))

    def scratch(side):
        x = torch.empty(2, 2 * side + 2 - 2 * padding, 2 * side + 2 - 2 * padding, 4)
        grad = torch.empty(2, side, side, 4)
        with Tally() as tally:
            tap_products.tap_products(grad, x, kernel, aten)
        return tally.peak

    assert scratch(256) < 1.1 * scratch(64)


@pytest.mark.parametrize("geometry", [Geometry(), Geometry(stride=2), Geometry(transposed=True)])
def test_a_frozen_weight_gets_no_gradient(geometry):
    operands = backward_operands((2, 6, 8, 5), 6, 3, geometry, torch.float32)
    with Convolutions() as seen:
        grad_x, *others = CPU.convolve_backward(*operands, weight_grad=False)
    assert seen.weight_gradients == 0 and others == [None, None]
    assert torch.equal(grad_x, CPU.convolve_backward(*operands)[0])


@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(1, 1, 1), (1, 2, 1), (3, 2, 2)])
def test_input_gradient(kernel, stride, dilation):
    conv = torch.nn.Conv2d(4, 6, kernel, stride, kernel // 2 * dilation, dilation).double()
    x = torch.randn(2, 4, 7, 10).double().requires_grad_()
    grad = torch.randn_like(conv(x))
    ours = input_gradient(grad, conv.weight, conv, x.shape[2:])
    assert error(ours, torch.autograd.grad(conv(x), x, grad)[0]) < 1e-12


def test_tap_products_with_dilation_and_roll(monkeypatch):
    unit, (x, grad) = (
        uf.UnbiasedFourierUnit(2, (5, 8)).double(),
        torch.randn(2, 3, 2, 5, 8).double(),
    )
    monkeypatch.setattr(tap_products, "suits_tap_products", lambda *_: True)
    monkeypatch.setattr(cpu, "_CACHED_ELEMENTS", 170)  # and two images at a time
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

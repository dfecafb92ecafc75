"""Both units in LaMa's own code, and each claim that docs/your-code.md makes for a user's loop."""

import copy
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import uffc_fast as uf
from support import ROOT, assert_all_close, differentiate, error, lamas_code, vectors
from uffc_fast.models import units
from uffc_fast.models.drop_in import LamaCall
from uffc_fast.weights.tensors import under

LAYOUTS = (torch.contiguous_format, torch.channels_last)


@pytest.fixture(params=["FourierUnit", "UnbiasedFourierUnit"])
def kind(request):
    return getattr(uf, request.param)


def test_the_call_is_lamas():
    theirs = inspect.signature(lamas_code().FourierUnit).parameters.values()
    ours = inspect.signature(LamaCall).parameters.values()
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize("backend", ["torch", "reference"])
@pytest.mark.parametrize(
    ("call", "size"), [((4, 4), (8, 8)), ((3, 5, 1), (5, 7)), ((4, 6, 2), (6, 5)), ((2, 2), (1, 2))]
)
def test_it_trains_and_runs_as_lamas_unit_does(backend, call, size):
    theirs, ours = lamas_code().FourierUnit(*call), uf.FourierUnit(*call)
    nn.init.normal_(theirs.bn.bias)
    ours.load_state_dict(theirs.state_dict())
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    x, grad = torch.randn(3, call[0], *size), torch.randn(3, call[1], *size)
    for training in (True, False):
        results = [differentiate(unit.train(training), x, grad, backend) for unit in (ours, theirs)]
        assert_all_close(*results, 1e-4)
        assert_all_close(ours.state_dict(), theirs.state_dict(), 1e-5)
    theirs.load_state_dict(ours.state_dict())


def test_lamas_block_gives_the_same_with_its_local_unit_too():
    code = lamas_code()
    theirs = code.SpectralTransform(8, 16, enable_lfu=True)
    code.FourierUnit = uf.FourierUnit
    ours = code.SpectralTransform(8, 16, enable_lfu=True)
    assert type(ours.fu) is type(ours.lfu) is uf.FourierUnit
    ours.load_state_dict(theirs.state_dict())
    x, grad = torch.randn(2, 8, 8, 8), torch.randn(2, 16, 8, 8)
    assert_all_close(*(differentiate(m, x, grad, "torch") for m in (ours, theirs)), 1e-4)


def test_the_uffc_unit_takes_that_call_and_its_authors_keys():
    v = vectors("unit_k1_even")
    _, channels, *size = v["x"].shape
    state = under(v, "state.") | nn.BatchNorm2d(channels).state_dict(prefix="norm.")
    by_name = uf.UnbiasedFourierUnit(in_channels=channels, out_channels=channels, size=size)
    in_order = uf.UnbiasedFourierUnit(channels, channels, 1, None, "bilinear", size=size)
    for unit in (by_name, in_order):
        nn.ModuleDict({"fu": unit}).load_state_dict({f"fu.{k}": t for k, t in state.items()})
        assert error(unit(v["x"]), v["out"]) < 1e-5
    assert uf.UnbiasedFourierUnit(2, 2, range_kernel=3).range_weight.shape == (4, 5, 3, 3)


def test_the_uffc_unit_says_that_it_cannot_take_lamas_weights():
    weights = lamas_code().FourierUnit(2, 2).state_dict(prefix="fu.")
    network = nn.ModuleDict({"fu": uf.UnbiasedFourierUnit(2, 2)})
    with pytest.warns(UserWarning, match="uf.FourierUnit loads them"):
        network.load_state_dict(weights, strict=False)
    with pytest.warns(UserWarning, match="converts"), pytest.raises(RuntimeError, match="conv_"):
        network.load_state_dict(weights)


def test_what_cannot_be_honoured_is_named(kind):
    options = {"spatial_scale_factor": 0.5, "fft_norm": "backward"}
    options |= dict.fromkeys(("spectral_pos_encoding", "use_se", "ffc3d"), True)
    if kind is uf.UnbiasedFourierUnit:
        options |= {"groups": 2, "out_channels": 8}
    for name, value in options.items():
        with pytest.raises(uf.InputError, match=name):
            kind(**{"in_channels": 4, "out_channels": 4, name: value})
    with pytest.raises(uf.InputError, match=r"\[B, 4, H, W\]"):
        kind(4, 4)(torch.randn(1, 3, 8, 8))


@pytest.mark.parametrize("backend", ["torch", "reference"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_is_the_inputs(kind, backend, layout):
    unit, wide = kind(4, 4), torch.randn(2, 8, 6, 5).contiguous(memory_format=layout)
    for x in (wide[:, :4], wide[:, :4].contiguous(memory_format=layout)):
        for needs_grad in (False, True):
            with uf.use_backend(backend), torch.set_grad_enabled(needs_grad):
                out = unit(x)
            assert out.is_contiguous(memory_format=layout)
    out.relu_().sum().backward()  # and it may be changed in place


def test_our_generator_asks_for_no_copy(monkeypatch):
    monkeypatch.setattr(units, "in_layout_of", lambda *_: pytest.fail("it may copy"))
    model = uf.create_model("tiny", width=2, blocks=1)
    model(torch.rand(1, 3, 32, 32), torch.zeros(1, 1, 32, 32))
    assert isinstance(model.blocks[0].first.unit, uf.UnbiasedFourierUnit)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast(kind, half):
    unit, (x, grad) = kind(4, 4), torch.randn(2, 2, 4, 15, 13)
    exact = differentiate(copy.deepcopy(unit), x, grad, "torch")
    for given in (x, x.to(half)):
        ours = differentiate(unit, given, grad, "torch", half)
        assert ours["out"].dtype == given.dtype
        assert 1e-5 < error(ours["out"], exact["out"]) < 2 * torch.finfo(half).eps
        assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in unit.parameters())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_compile(kind, layout):
    torch.compiler.reset()
    unit = kind(2, 2)
    twin = copy.deepcopy(unit)
    twin.compile(fullgraph=True, backend="aot_eager")
    for size in [(8, 8), (6, 9)][: 2 if layout == torch.contiguous_format else 1]:
        x, grad = (torch.randn(2, 2, *size).contiguous(memory_format=layout) for _ in range(2))
        ours = differentiate(twin, x, grad, "torch")
        assert_all_close(ours, differentiate(unit, x, grad, "torch"), 1e-4)
        assert ours["out"].is_contiguous(memory_format=layout)
    assert_all_close(twin.state_dict(), unit.state_dict(), 1e-5)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("side", [6, 32])
def test_trace(kind, side):
    unit = kind(2, 2).eval()
    traced = torch.jit.trace(unit, torch.randn(1, 2, side, side))
    for size in [(6, 6), (8, 10), (7, 9)]:
        x = torch.randn(1, 2, *size)
        assert error(traced(x), unit(x)) < 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(kind, reentrant):
    unit, x = kind(3, 3), torch.randn(2, 3, 8, 8, requires_grad=True)
    expected = torch.autograd.grad(unit(x).square().sum(), (x, *unit.parameters()))
    checkpoint(unit, x, use_reentrant=reentrant).square().sum().backward()
    torch.testing.assert_close([t.grad for t in (x, *unit.parameters())], list(expected))


def test_a_second_derivative_needs_the_reference(kind):
    unit, x = kind(3, 3), torch.randn(2, 3, 8, 8, requires_grad=True)
    with pytest.raises(uf.BackendError, match="reference"):
        torch.autograd.grad(unit(x).square().sum(), x, create_graph=True)
    with uf.use_backend("reference"):
        out = unit(x)
    (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    slope.square().sum().backward()
    assert all(p.grad.any() for p in unit.parameters())


def test_ddp(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    script = Path(__file__).with_name("two_ranks.py")
    subprocess.run([sys.executable, script, tmp_path], env=environment, check=True, timeout=300)

"""Stock has every advantage that we take, and still computes the same."""

import functools

import pytest
import torch
from torch import nn

import uffc_fast as uf
from bench.speed import agreement, steps, stock
from bench.speed.case import DEVICE, Options, Shape
from bench.speed.modules import photos


@pytest.fixture
def traced(monkeypatch):
    """The code of every graph that the compiler is given. The graphs then run as they are."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(stock, "compiled", functools.partial(stock.compiled, backend=backend))
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=8, trace_autograd_ops=False):  # put back after
        yield graphs
    torch.compiler.reset()


def test_the_whole_step_is_compiled_once_and_its_parts_can_be_compiled_ahead(traced, monkeypatch):
    monkeypatch.setitem(steps._TOY, "model.blocks", 2)
    case = steps.step(Options("float32", ("default",), small=True), Shape(1, 32, 32), "uffc")
    results = case.paths["stock-default"]().results()
    whole = sorted(traced)
    # Encoder, block, decoder, equalization; three pixel terms; three perceptual; discriminator.
    assert len(whole) == len(set(whole)) == 11
    with agreement.true_float32():
        exact = case.exact()
    yardstick = agreement.Yardstick(exact, case.rounded(), "float32")
    assert yardstick.findings(results)[0].excess <= 1

    traced.clear()
    for part in steps.PARTS:
        torch.compiler.reset()
        case.compile_parts([part])
    assert sorted(traced) == whole


def test_stock_inference_is_folded_cast_and_made_of_stock_operations(traced):
    model = uf.create_model("big-lama", width=4, blocks=2).to(DEVICE).eval()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.running_mean.normal_(0, 0.1)
            norm.running_var.uniform_(0.5, 2)
    image, mask = photos(1, 32)
    with torch.no_grad(), uf.use_backend("reference"), agreement.true_float32():
        ours = stock.stock_generator(model, "float32", stock.compiled()).complete(image, mask)
        torch.testing.assert_close(ours, model.complete(image, mask))
    code = "".join(traced)
    assert "fft_rfft2" in code and "batch_norm" not in code and "ops.uffc" not in code
    half = stock.stock_generator(model, "float16", stock.eager)
    assert {p.dtype for p in half.parameters() if p.dim() == 4} == {torch.float16}

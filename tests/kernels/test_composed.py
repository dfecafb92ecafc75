"""The units and the trainer on the kernels, against the literal reference."""

import collections
import copy
import dataclasses

import pytest
import torch

import uffc_fast as uf
from support import DEVICE, GPU, assert_all_close, differentiate, error, small_model, vectors
from uffc_fast.data.batches import Batch
from uffc_fast.models.units import ORIGINAL_KEYS, FourierUnit
from uffc_fast.training.config import preset
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.training.tasks.networks import Networks
from uffc_fast.training.trainer import Trainer
from uffc_fast.weights.tensors import under

needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.mark.parametrize("case", ["k1_even", "k1_odd_clipped", "k3_clipped", "k3_smallest"])
def test_published_vectors(backend, case):
    v = vectors(f"unit_{case}")
    unit = uf.UnbiasedFourierUnit.from_original(under(v, "state.")).to(DEVICE)
    ours = differentiate(unit, v["x"].to(DEVICE), v["grad_out"], backend)
    expected = {name: v[f"grad.{key}"] for name, key in ORIGINAL_KEYS.items()}
    assert_all_close(ours, expected | {"out": v["out"], "x": v["grad.x"]}, 1e-5)


UNITS = {
    "resampled": lambda: uf.UnbiasedFourierUnit(3, (8, 8)),
    "no range transform": lambda: uf.UnbiasedFourierUnit(3, range_transform=False, adaclip=False),
    "no map or skip": lambda: uf.UnbiasedFourierUnit(3, position_map=False, dynamic_skip=False),
    "half of AdaClip": lambda: uf.UnbiasedFourierUnit(3, adaclip=0.5),
    "ffc": lambda: FourierUnit(3),
}


@pytest.mark.parametrize("kind", UNITS)
def test_variants(backend, kind):
    unit, (x, grad) = UNITS[kind](), torch.randn(2, 2, 3, 5, 7)
    expected = differentiate(copy.deepcopy(unit).double(), x.double(), grad, "reference")
    assert_all_close(differentiate(unit.to(DEVICE), x.to(DEVICE), grad, backend), expected, 1e-5)


class PlusInput(torch.nn.Module):
    def __init__(self, unit, fused):
        super().__init__()
        self.unit, self.fused = unit, fused

    def forward(self, x):
        return self.unit.plus_input(x) if self.fused else x + self.unit(x)


@pytest.mark.parametrize("kind", ["resampled", "half of AdaClip", "ffc"])
def test_the_sum_with_the_input(backend, kind):
    unit, (x, grad) = UNITS[kind](), torch.randn(2, 1, 3, 5, 7)
    literal = PlusInput(copy.deepcopy(unit).double(), fused=False)
    ours = differentiate(PlusInput(unit, fused=True).to(DEVICE), x.to(DEVICE), grad, backend)
    assert_all_close(ours, differentiate(literal, x.double(), grad, "reference"), 1e-5)


def _errors_beside_stock(backend, dtype):
    """Each error over stock autocast's, both against float64.

    A flipped ReLU is a rare and large error, so the draws are pooled, and the range transform is
    kept clear of its kink by a large position term of either sign.
    """
    squares = collections.defaultdict(lambda: torch.zeros(2))
    for _ in range(2):
        unit = uf.UnbiasedFourierUnit(8, (8, 8))
        unit.position.data += 4
        unit.range_weight.data[:, -1, 1, 1] = torch.tensor([1.0, -1.0]).repeat(8)
        x, grad = torch.randn(2, 2, 8, 8, 8).to(dtype)
        x[:, 0, 0, :2] = torch.tensor([20, -20])  # and the clip, by a wide range
        exact = differentiate(copy.deepcopy(unit).double(), x.double(), grad, "reference")
        for i, name in enumerate((backend, "reference")):
            results = differentiate(unit.to(DEVICE), x.to(DEVICE), grad, name, dtype)
            for key in exact.keys() - {"skip_logit"}:
                squares[key][i] += error(results[key], exact[key]) ** 2
            # One number that is a sum of cancelling terms: judged against the terms' size.
            size = (grad * (exact["out"] - x)).norm() / 2
            assert (
                abs(results["skip_logit"].cpu() - exact["skip_logit"])
                < 4 * torch.finfo(dtype).eps * size
            )
    return {key: float(pair[0] / pair[1]) ** 0.5 for key, pair in squares.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_good_as_stock_autocast(backend, dtype):
    assert max(_errors_beside_stock(backend, dtype).values()) <= 1.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_torch_back_end_is_too(dtype):
    assert max(_errors_beside_stock("torch", dtype).values()) <= 1.5


def test_training_steps_give_the_references_losses(backend):
    config = dataclasses.replace(preset("tiny"), precision="float32", warmup=0, lr=1e-3)
    batch = Batch(torch.rand(2, 3, 24, 32), torch.rand(2, 1, 24, 32) > 0.6).to(DEVICE)
    losses = collections.defaultdict(list)
    for name in ("reference", "torch", backend):
        # On a card, PyTorch's deterministic reflection has a wrong gradient for planes this small.
        device = torch.device("cpu") if name == "reference" else DEVICE
        trainer = Trainer(Inpainting(config, device, Networks(small_model(width=2))))
        # Or the first step would be the gradient's sign, which rounding decides near zero.
        trainer.optimiser.adams["model"].param_groups[0]["eps"] = 1e-3
        for step in range(2):
            with uf.use_backend(name):
                losses[name].append(float(trainer.step(batch, step)["l1"]))
    assert losses["reference"][1] < losses["reference"][0] * 0.999
    assert losses["torch"] == pytest.approx(losses["reference"], rel=1e-5)
    assert losses[backend] == pytest.approx(losses["reference"], rel=1e-5)


def test_compiles_as_one_graph(backend):
    unit = uf.UnbiasedFourierUnit(4, (4, 6)).to(DEVICE)
    x, grad = torch.randn(2, 1, 4, 4, 6, device=DEVICE)
    expected = differentiate(unit, x, grad, backend)
    torch.compiler.reset()
    unit.compile(fullgraph=True, backend="inductor" if GPU else "aot_eager")
    assert_all_close(differentiate(unit, x, grad, backend), expected, 1e-6)


@needs_gpu
def test_float16_survives_a_bright_2048_px_image(backend):
    unit = uf.UnbiasedFourierUnit(1).to(DEVICE)
    x = 40 + torch.rand(1, 1, 2048, 2048, device=DEVICE)
    results = differentiate(unit, x, torch.randn_like(x) / 16, backend, torch.float16)
    assert all(tensor.isfinite().all() for tensor in results.values())


@needs_gpu
def test_a_captured_graph_replays_on_new_input(backend):
    unit = uf.UnbiasedFourierUnit(32).to(DEVICE)
    x, grad = torch.randn(2, 2, 32, 32, 32, device=DEVICE)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        differentiate(unit, x, grad, backend, torch.bfloat16)
    with torch.cuda.graph(graph, stream=stream):
        captured = differentiate(unit, x, grad, backend, torch.bfloat16)
    x.normal_()
    graph.replay()
    assert_all_close(captured, differentiate(unit, x, grad, backend, torch.bfloat16), 0)

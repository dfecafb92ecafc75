"""The cost command: its rule, its counts against sums done by hand, and its committed rows."""

import collections
import json
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.profiler import record_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import uffc_fast as uf
from bench.cost import CARDS, Card, command, counting, estimates, inductor, parts, stored, tables
from bench.cost.cards import seconds
from bench.cost.cases import PATHS, PICTURE, STEP, Case
from bench.cost.comparison import beside_measurements
from bench.cost.device import DEVICE, standing_in
from bench.cost.launches import Launches, merged
from bench.cost.recorder import recording
from bench.speed import stock
from uffc_fast.hardware import autocast
from uffc_fast.losses import perceptual
from uffc_fast.models.discriminator import Discriminator
from uffc_fast.models.layers import ReflectConv2d
from uffc_fast.models.units import FourierUnit
from uffc_fast.training import memory
from uffc_fast.training.config import resolve
from uffc_fast.training.memory.allocator import GIB, RUNTIME

triton = pytest.importorskip("triton")

CARD = CARDS["3060"]


def half(*shape):
    x = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE)
    return x.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else x


def launched(call, backend="torch", card=CARD):
    with standing_in(card), recording(backend) as recorder:
        call()
    return [(row.flops, row.bytes) for row in recorder.rows]


def small(backend, **more):
    given = {"preset": "tiny", "model.blocks": 1, "precision": "bfloat16", "backend": backend}
    return resolve.from_scratch(given | more)


def flops(rows, part=None):
    return sum(row.flops for row in rows if part in (None, row.part))


def test_the_rule():
    card = Card("toy", flops=100, bandwidth=10, launch=0.5, float32_share=0.25)
    rows = [
        Launches(bytes=10, flops=300),  # 3 s of arithmetic
        Launches(bytes=20, flops=600),
        Launches(bytes=50, flops=300),  # 5 s of traffic
        Launches(bytes=10, flops=300, float32=True),  # 12 s
        Launches(bytes=10),
        Launches(bytes=30),
    ]
    assert seconds(rows, card) == 3 + 6 + 5 + 12 + 1 + 3 + 6 * 0.5
    assert len(merged(rows)) == 4 and seconds(merged(rows), card) == seconds(rows, card)


def test_passes_move_what_they_touch():
    x, other, row = half(4, 8), half(4, 8), half(8)
    assert launched(lambda: x.T[1:].unsqueeze(0).new_empty(5)) == []
    assert launched(lambda: x + row.expand(4, 8)) == [(0, 64 + 16 + 64)]
    assert launched(lambda: x.add_(other)) == [(0, 3 * 64)]
    assert launched(lambda: x[:1].copy_(other[:1])) == [(0, 2 * 16)]
    assert launched(lambda: torch.mul(x, x, out=other)) == [(0, 2 * 64)]
    assert launched(lambda: torch.zeros_like(x)) == [(0, 64)]
    assert launched(lambda: torch.ones(3) + 1) == []  # the host's


def test_library_calls_that_are_several_launches():
    x, weight, bias = half(2, 8, 6, 6), half(16, 8, 3, 3), half(16)
    out, work = half(2, 16, 4, 4), 2 * (2 * 16 * 4 * 4) * (8 * 3 * 3)
    product = (work, x.nbytes + weight.nbytes + out.nbytes)
    add_bias, sum_bias = (0, 2 * out.nbytes + bias.nbytes), (0, out.nbytes + bias.nbytes)
    planar = x.contiguous()
    assert launched(lambda: F.conv2d(planar, weight)) == [(0, 2 * x.nbytes), product]

    leaves = [t.requires_grad_() for t in (x, weight, bias)]
    both_ways = launched(lambda: torch.autograd.grad(F.conv2d(*leaves), leaves, out))
    assert both_ways == [product, add_bias, product, product, sum_bias]

    planes = torch.empty(2, 3, 8, 8, dtype=torch.complex64, device=DEVICE)
    one_pass, last = (0, 2 * planes.nbytes), planes.contiguous(memory_format=torch.channels_last)
    assert launched(lambda: torch.fft.fft2(planes)) == [one_pass]
    assert launched(lambda: torch.fft.fft2(last, norm="ortho")) == [one_pass] * 3


def test_attention_is_fused():
    q = half(2 * 4, 16, 8).view(2, 4, 16, 8)
    ((work, _),) = launched(lambda: F.scaled_dot_product_attention(q, q, q))
    assert work == 2 * 2 * (2 * 4 * 16 * 16 * 8)


def test_a_new_kernel_is_counted_unless_it_hides_arithmetic():
    @triton.jit
    def shuffle(x, out, count):
        pass

    @triton.jit
    def new_product(x):
        pass

    x = half(4, 8)
    assert launched(lambda: shuffle[(2,)](x, out=x[:2], count=4), "triton") == [(0, 64 + 32)]
    assert launched(lambda: shuffle[(0,)](x, x, 4), "triton") == []
    with pytest.raises(RuntimeError, match="new_product"):
        launched(lambda: new_product[(1,)](x), "triton")


@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_the_kernels_multiply_as_much_as_pytorch_says(backend):
    """On a 1x1 convolution, which has no faster algorithm."""
    x, conv, grad = (
        half(2, 16, 8, 8),
        ReflectConv2d(16, 32, 1).to(DEVICE, torch.bfloat16),
        half(2, 32, 8, 8),
    )
    weight = conv.weight
    leaves = [x.requires_grad_(), weight]
    with FlopCounterMode(display=False) as oracle:
        torch.autograd.grad(F.conv2d(x, weight), leaves, grad)
    rows = launched(lambda: torch.autograd.grad(uf.ops.convolve(x, conv), leaves, grad), backend)
    products = [(work, moved) for work, moved in rows if work]
    assert len(products) == 3 and sum(work for work, _ in products) == oracle.get_total_flops()
    assert products[0][1] == x.nbytes + weight.nbytes + grad.nbytes


def test_a_t4_leaves_tritons_products_to_cudnn():
    x, conv = half(2, 16, 8, 8).half(), ReflectConv2d(16, 32, 3).to(DEVICE, torch.float16)

    def on(backend, card):
        rows = launched(lambda: uf.ops.convolve(x, conv), backend, CARDS[card])
        return [(work, moved) for work, moved in rows if work]

    assert on("triton", "T4") == on("torch", "T4") != on("triton", "3060")
    assert on("cuda", "T4") != on("torch", "T4")


class Results(TorchDispatchMode):
    """The type and shape of everything computed, and the layout of each convolution's result."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        out = result[0] if isinstance(result, tuple) else result
        if isinstance(out, torch.Tensor) and out.dim() == 4 and not func.is_view:
            convolved = func is torch.ops.aten.convolution.default
            self.seen.append((out.dtype, out.shape, convolved and out.stride()))
        return result


@pytest.mark.skipif(not torch.version.cuda, reason="needs PyTorch's CUDA build, though no card")
@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_the_stand_in_computes_what_fake_cuda_tensors_do(backend):
    """They have CUDA's own autocast and choice of layouts, though only for a forward pass."""

    with DEVICE:
        model, critic = uf.create_model("tiny", blocks=1), Discriminator(8)

    def forward(device):
        for network in (model, critic):
            state = network.state_dict().items()
            like = {k: torch.empty_strided(t.shape, t.stride(), device=device) for k, t in state}
            network.load_state_dict(like, assign=True)
        image, mask = (torch.empty(2, n, 64, 64, device=device) for n in (3, 1))
        with torch.no_grad(), Results() as results:
            y = model.predict(image, mask)
            critic(y)
            perceptual.self_perceptual(y, image, model.encoder)
        return results.seen

    with standing_in(CARD), recording(backend), autocast(DEVICE, "float16"):
        ours = forward(DEVICE)
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` declines with no card
    try:
        with uf.use_backend(backend), FakeTensorMode(allow_non_fake_inputs=True):
            theirs = forward("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)
    # Autocast casts a call's operands in no fixed order.
    assert len(ours) > 50 and collections.Counter(ours) == collections.Counter(theirs)


def test_the_stand_in_leaves_no_trace():
    x = torch.empty(1, 2, 4, 4, device=DEVICE)
    with standing_in(CARD), recording("cuda"):
        assert x.is_cuda and not torch.ones(1).is_cuda
    assert not x.is_cuda and torch.ones(1).data_ptr()
    with torch.autocast("cpu"):
        assert F.conv2d(x, x).dtype == torch.float32


def test_r1_is_charged_its_share():
    gan = {"loss.adversarial": 1, "model.unit": "spatial"}
    every, lazy = (
        counting.step(small("torch", **gan, **{"loss.r1_every": n}), "torch", CARD)[0]
        for n in (1, 16)
    )
    assert flops(every, parts.R1) == 16 * flops(lazy, parts.R1) > 0
    assert flops(every, parts.DISCRIMINATOR) == flops(lazy, parts.DISCRIMINATOR) > 0


def test_stock_is_held_to_a_budget_as_we_are(monkeypatch):
    """Left uncompiled, it needs what the planner says of `reference`, and then recomputes."""
    monkeypatch.setattr(stock, "compiled", lambda backend: stock.eager)
    config = small("reference", size=512, batch=1, precision="float32", **{"model.unit": "spatial"})
    free, savings = counting.step(config, "stock", CARD)
    plan = memory.Planner(config, config.precision).predict(savings, config.size, config.batch)
    roomy, tight = (
        counting.step(
            replace(config, memory=(RUNTIME + n * (plan.total - RUNTIME)) / GIB), "stock", CARD
        )
        for n in (1.1, 0.9)
    )
    assert roomy == (free, savings)
    assert tight[1].recompute and flops(tight[0]) > flops(free)


def test_inductor_fuses_the_passes_round_a_convolution():
    x, weight, bias = half(2, 128, 8, 8), half(128, 128, 1, 1), half(128)

    def layer():
        return F.conv2d(x, weight, bias).relu() + x

    product, *passes = launched(layer)
    with standing_in(CARD), inductor.scheduling(), recording("reference") as recorder:
        stock.compiled(backend=inductor.scheduled)(layer)()
    assert len(passes) == 3
    assert [row[:2] for row in recorder.rows] == [product[::-1], (3 * x.nbytes + bias.nbytes, 0)]


def test_a_compiled_unit_multiplies_as_much_and_moves_less():
    def both_ways(compiler):
        with DEVICE:
            network = torch.nn.Sequential(ReflectConv2d(8, 8, 1), FourierUnit(8))
        x = half(2, 8, 16, 16).requires_grad_()
        with recording("reference") as recorder, record_function(parts.GENERATOR):
            with autocast(DEVICE, "bfloat16"):
                out = compiler(network.forward)(x)
            out.backward(x.detach())
        return recorder.rows

    with standing_in(CARD), inductor.scheduling():
        eager, compiled = map(both_ways, (stock.eager, stock.compiled(backend=inductor.scheduled)))
    assert flops(eager, parts.UNITS) == 3 * 2 * (2 * 16 * 9) * 16 * 16
    for part in (parts.UNITS, parts.ENDS):
        assert flops(compiled, part) == flops(eager, part) > 0
    assert 0.5 < sum(row.bytes for row in compiled) / sum(row.bytes for row in eager) < 1


@pytest.mark.parametrize("case", [STEP, PICTURE], ids=["step", "picture"])
def test_the_committed_counts_are_the_codes(case):
    (committed,) = (c for c in stored.counts_for(CARD) if c[:2] == (case, "triton"))
    fresh = counting.count(case, "triton", CARD)
    # Versions of PyTorch differ by a few small launches.
    assert tables.totals(fresh.rows, CARD, case.batch) == pytest.approx(
        tables.totals(committed.rows, CARD, case.batch), rel=0.005
    ), "run `python -m bench.cost --save --paths reference torch triton cuda`"


def test_the_manual_quotes_the_committed_counts():
    text = tables.PAGE.read_text(encoding="utf-8")
    assert tables.cards_table() in text and tables.page() == text
    for card in CARDS.values():
        assert f"| {card.name} | {card.flops / 1e12:.0f} | {card.bandwidth / 1e9:,.0f} |" in text


def test_estimates_follow_the_card():
    mine = Card("mine", flops=2 * CARD.flops, bandwidth=2 * CARD.bandwidth, launch=CARD.launch / 2)
    for title in ("step, uffc 256 px x 16", "big-lama 512 px, half precision"):
        times = estimates(CARD)[title]
        assert tuple(times) == PATHS
        assert estimates(mine)[title] == pytest.approx({p: t / 2 for p, t in times.items()})
        assert estimates(CARD._replace(capability=75))[title]["triton"] != times["triton"]


@pytest.mark.parametrize(
    ("device", "card"),
    [
        ("NVIDIA GeForce RTX 3060 (sm_86, 11.8 GiB)", CARD),
        ("NVIDIA GeForce RTX 3060 Ti (sm_86, 7.8 GiB)", Card("", flops=30e12, bandwidth=400e9)),
    ],
)
def test_the_check_prints_estimates_beside_measurements(device, card):
    timed = {
        "device": device,
        "flops_ceiling": 30e12,
        "bytes_ceiling": 400e9,
        "paths": {"stock-default": {"median": 0.75}, "auto": {"median": 0.5}, "cuda": {}},
    }
    names = ["step uffc 16x256x256 bfloat16", "step uffc 8x256x256 bfloat16"]
    table = beside_measurements([timed | {"case": name} for name in names], capability=86)
    (row,) = table.splitlines()[2:]
    estimate = estimates(card)[STEP.title]["stock"] * 1e3
    cells = [cell.strip() for cell in row.split("|")[1:-1]]
    assert cells == [f"{names[0]}: stock-default", "750.0", f"{estimate:.1f}"]


def test_saving_replaces_only_what_was_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "FILE", shutil.copy(stored.FILE, tmp_path / "cost.json"))
    first, *others = stored.load()
    changed = first._replace(rows=[Launches(bytes=8, flops=2, number=0.5, part=parts.R1)])
    stored.save([changed])
    assert stored.load() == [changed, *others]


def test_the_command(capsys):
    words = ["--inference", "--preset", "tiny", "--size", "64", "--paths", "torch", "--card", "T4"]
    assert command.main([*words, "--json"]) == 0
    (record,) = json.loads(capsys.readouterr().out)
    *each, total = (part["estimated_ms"] for part in record["parts"].values())
    assert record["case"] == Case(False, "tiny", 64, 1).title and sum(each) == pytest.approx(total)

    assert command.main(words) == 0
    assert "estimates for the T4" in capsys.readouterr().out
    for wrong, complaint in (("--precision=bfloat16", "no bfloat16"), ("--size=65", "multiple")):
        assert command.main([*words, wrong]) == 1
        assert complaint in capsys.readouterr().err

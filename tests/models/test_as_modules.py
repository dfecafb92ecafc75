"""What PyTorch's users do to modules works on ours: hooks, replaced layers, copies and threads."""

import collections
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import uffc_fast as uf
from support import assert_all_close, error, picture, small_model
from uffc_fast import ops
from uffc_fast.export.whole import Whole
from uffc_fast.models.blocks import FourierLayer
from uffc_fast.models.discriminator import Discriminator
from uffc_fast.models.mae import Layer
from uffc_fast.ops import backends, reference

LAYERS = nn.Conv2d | nn.ConvTranspose2d | nn.BatchNorm2d
HOLE = np.pad(np.ones((8, 8), bool), 12)


@pytest.fixture(params=["tiny", "tiny-lama", "priors"])
def model(request, priors):
    model = (
        small_model("tiny", **priors) if request.param == "priors" else small_model(request.param)
    )
    return model.train()


def one_pass(model, backend):
    torch.manual_seed(1)
    image, mask = torch.rand(2, 3, 32, 32), (torch.rand(2, 1, 32, 32) > 0.7).float()
    model.zero_grad()
    with uf.use_backend(backend):
        out = model(image, mask)
    out.square().sum().backward()
    grads = torch.cat([p.grad.flatten() for p in model.parameters()])
    return {"out": out, "grads": grads}


def layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, LAYERS)}


def test_every_layers_hooks_see_what_the_references_see(model):
    seen, backward = collections.defaultdict(dict), set()
    for name, layer in layers(model).items():

        def note(_, inputs, output, name=name):
            seen[backends.current()] |= {f"{name} in": inputs[0], f"{name} out": output}

        layer.register_forward_hook(note)
        if "blocks" in name and "priors" not in name:
            layer.register_full_backward_hook(lambda *_, name=name: backward.add(name))
    ours = one_pass(model, "torch")
    assert backward == {name for name in layers(model) if name.startswith("blocks")}
    assert_all_close(ours, one_pass(model, "reference"), 1e-3)
    assert len(seen["torch"]) == 2 * len(layers(model))
    assert_all_close(seen["torch"], seen["reference"], 1e-4)


class Checkpointed(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, local, global_):
        return checkpoint(self.block, local, global_, use_reentrant=True)


@pytest.mark.parametrize("recompute", [0, 1])
@pytest.mark.parametrize("change", ["wrapper", "hook", "layer", "encoder"])
def test_a_changed_part_is_called_as_usual_when_memory_is_short(change, recompute):
    model, seen = small_model(blocks=3).train(), []
    expected = one_pass(model, "torch")
    if change == "wrapper":
        model.blocks[1] = Checkpointed(model.blocks[1])
    elif change == "hook":
        model.blocks[0].register_forward_hook(lambda _, __, out: seen.append(out[0].mean()))
    elif change == "layer":
        layer = model.blocks[2].first
        layer.forward = lambda local, global_, real=layer.forward: real(local, global_)
    else:
        real = model.encoder.forward
        model.encoder.forward = lambda image, mask: real(image, mask)  # noqa: PLW0108
    model.recompute = recompute
    assert_all_close(one_pass(model, "torch"), expected, 1e-5)
    assert len(seen) == (change == "hook")


@pytest.mark.parametrize("recompute", [1, 5])
def test_a_recomputed_graph_can_be_retained(recompute):
    model = small_model(blocks=3).train()
    model.recompute = recompute
    loss = model(torch.rand(2, 3, 32, 32), torch.zeros(2, 1, 32, 32)).square().sum()
    before = copy.deepcopy(model.state_dict())
    first, second = (
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2)
    )
    torch.testing.assert_close((first, before), (second, model.state_dict()), rtol=0, atol=0)


def test_a_model_that_recomputes_can_be_compiled():
    eager, compiled = (small_model().train() for _ in range(2))
    compiled.recompute = 3
    torch.compiler.reset()
    compiled.compile(backend="aot_eager")
    assert_all_close(one_pass(compiled, "torch"), one_pass(eager, "torch"), 1e-3)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_trains_and_inpaints(wrap):
    model = small_model("tiny-lama")
    for layer in layers(model).values():
        if not isinstance(layer, nn.BatchNorm2d):
            wrap(layer)
    for _ in range(20):  # for its estimates of the norms, and BatchNorm's statistics, to settle
        one_pass(model.train(), "torch")
    model.eval()
    assert_all_close(one_pass(model, "torch"), one_pass(model, "reference"), 1e-4)
    assert all(p.grad.any() for p in model.parameters() if p.dim() == 4)
    image = picture(32, 32) / np.float32(255)
    with uf.use_backend("reference"):
        expected = uf.inpaint(model, image, HOLE)
    np.testing.assert_allclose(uf.inpaint(uf.Inpainter(model), image, HOLE), expected, atol=1e-5)


def _with_an_input(kind):
    if kind == "generator":
        layer = small_model("tiny-lama").blocks[0].first
        return layer, torch.randn(2, sum(layer.widths), 6, 6)
    if kind == "transformer":
        return Layer(32, 2, 64, 1e-6).requires_grad_(False), torch.randn(2, 5, 32)
    return Discriminator(16), torch.randn(2, 3, 20, 20)


def _outputs(network, x, backend):
    with uf.use_backend(backend):
        if isinstance(network, FourierLayer):
            return torch.cat(
                [part.value for part in network(*x.split(network.widths, dim=1))], dim=1
            )
        return network(x)[0]


@pytest.mark.parametrize("kind", ["generator", "transformer", "discriminator"])
@pytest.mark.parametrize("wrap", [nn.Sequential, nn.utils.parametrizations.spectral_norm])
def test_a_wrapped_layer_is_called_exactly_once(kind, wrap):
    network, x = _with_an_input(kind)
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Conv2d | nn.Linear):
                setattr(parent, name, wrap(child))
    twin = copy.deepcopy(network)
    assert error(_outputs(network, x, "torch"), _outputs(twin, x, "reference")) < 1e-5
    assert_all_close(network.state_dict(), twin.state_dict(), 1e-5)  # each reading moves the norms


def test_an_input_with_too_few_channels_is_refused_by_every_frozen_or_fused_layer():
    x = torch.randn(2, 16, 8, 8)
    stage = nn.Sequential(
        nn.Conv2d(32, 16, 4, 2, 2), nn.BatchNorm2d(16, track_running_stats=False), nn.LeakyReLU()
    )
    block = ops.FrozenBlock([nn.Conv2d(32, 16, 1).requires_grad_(False)], is_residual=False)
    for call in (
        lambda: ops.conv_norm_leaky_relu(x, stage),
        lambda: ops.frozen_blocks(x, [block]),
        lambda: ops.frozen_linear(x.view(2, -1, 16), nn.Linear(32, 16).requires_grad_(False)),
    ):
        with pytest.raises(RuntimeError, match=r"channels|cannot be multiplied"):
            call()


def test_sync_batchnorm_runs_every_layer_and_saves(model, monkeypatch, tmp_path):
    synchronised = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    called, forward = set(), nn.SyncBatchNorm.forward
    monkeypatch.setattr(nn.SyncBatchNorm, "forward", lambda m, x: called.add(m) or forward(m, x))
    expected = one_pass(model, "reference")
    assert_all_close(one_pass(synchronised, "torch"), expected, 1e-3)
    assert called == {m for m in synchronised.modules() if isinstance(m, nn.SyncBatchNorm)} != set()

    uf.save(synchronised, tmp_path / "model.safetensors")
    assert_all_close(uf.load(tmp_path / "model.safetensors").state_dict(), model.state_dict(), 1e-4)
    model.load_state_dict(synchronised.state_dict())
    assert_all_close(one_pass(synchronised, "reference"), expected, 1e-3)


def test_a_cumulative_average_counts_its_batches(tmp_path):
    uf.save(small_model("tiny"), tmp_path / "model.safetensors")
    stem = uf.load(tmp_path / "model.safetensors").encoder.stages[0]
    batches = [torch.rand(2, 4, 16, 16) + level for level in range(3)]
    torch.optim.swa_utils.update_bn(batches, stem)
    assert error(stem.norm.running_mean, stem.conv(torch.cat(batches)).mean((0, 2, 3))) < 1e-5


@pytest.mark.parametrize("preset", ["tiny", "tiny-lama"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_tracing_function_transforms_and_an_empty_batch(preset):
    model = small_model(preset)
    (image, other), mask = torch.rand(2, 2, 3, 32, 32), torch.rand(2, 1, 32, 32).round()
    traced = torch.jit.trace(model, (image, mask), check_trace=False)
    assert error(traced(other, mask), model(other, mask)) < 1e-5
    (expected,) = torch.autograd.grad(model(image.requires_grad_(), mask).sum(), image)
    assert error(torch.func.grad(lambda x: model(x, mask).sum())(image), expected) < 1e-3
    assert model.complete(image[:0], mask[:0]).shape == (0, 3, 32, 32)


def circular(model):
    for layer in layers(model).values():
        if isinstance(layer, nn.Conv2d):
            layer.padding_mode = "circular"


def group_norm(model):
    model.encoder.stages[1].norm = nn.GroupNorm(2, 8)


def zero_padded_head(model):
    model.decoder.head = nn.Conv2d(4, 3, 3, padding=1)


@pytest.mark.parametrize("change", [circular, group_norm, zero_padded_head])
def test_a_changed_layer_is_honoured(change):
    model = small_model()
    before = one_pass(model, "torch")
    change(model)
    ours = one_pass(model, "torch")
    assert error(ours["out"], before["out"]) > 1e-4
    assert_all_close(ours, one_pass(model, "reference"), 1e-4)
    image = picture(32, 32) / np.float32(255)
    packed = uf.inpaint(uf.Inpainter(model), image, HOLE)
    np.testing.assert_allclose(packed, uf.inpaint(model, image, HOLE), atol=1e-5)


def test_fitting_and_exporting_leave_the_callers_mae_alone(priors):
    model = small_model(**priors)
    before = copy.deepcopy(model.frozen.mae.state_dict())
    uf.inpaint(model, picture(32, 32), HOLE, fit=True, steps=1, precision="bfloat16")
    torch.testing.assert_close(model.frozen.mae.state_dict(), before, rtol=0, atol=0)
    model.frozen.mae.bfloat16()
    assert Whole(model, reference.Fourier()).mae.positions.dtype == torch.float32
    assert {t.dtype for t in model.frozen.mae.state_dict().values()} == {torch.bfloat16}


def test_threads_share_a_model_in_training_mode():
    model, image = small_model().train(), picture(32, 32)
    before, expected = copy.deepcopy(model.state_dict()), uf.inpaint(model, image, HOLE)
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))

    def overlap(*_):
        """The second call starts inside the first, and goes on after it."""
        if not first_is_in.is_set():
            first_is_in.set()
            second_is_in.wait(60)
        else:
            second_is_in.set()
            first_is_out.wait(60)

    model.encoder.register_forward_pre_hook(overlap)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(uf.inpaint, model, image, HOLE)
        first_is_in.wait(60)
        second = pool.submit(uf.inpaint, model, image, HOLE)
        first.add_done_callback(lambda _: first_is_out.set())
    assert np.array_equal(first.result(), expected) and np.array_equal(second.result(), expected)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_back_ends_may_be_left_in_any_order():
    first, second = uf.use_backend("reference"), uf.use_backend("torch")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert backends.current() == "torch"
    second.__exit__(None, None, None)
    assert backends.current() == "auto"


@pytest.mark.parametrize("relu", [True, False])
def test_a_frozen_convolution_keeps_its_residual(relu):
    conv = nn.Conv2d(8, 8, 3, padding=1).requires_grad_(False)
    x, residual = (torch.randn(1, 8, 5, 5, requires_grad=True) for _ in range(2))
    plain = conv(x) + residual
    results = [
        torch.cat((out, *torch.autograd.grad(out.square().sum(), (x, residual))))
        for out in (ops.frozen_convolve(x, conv, relu, residual), plain.relu() if relu else plain)
    ]
    assert error(*results) < 1e-6

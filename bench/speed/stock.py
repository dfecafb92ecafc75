"""What "stock" means: the best that plain PyTorch offers, given every advantage that we take.

Both baselines run on the `reference` back end, which the caller selects. `compiler` is `eager`,
or `compiled(mode)`. The generator is compiled as its encoder, one block and its decoder: the
blocks share one graph, and what passes between them has to be written out in any case.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uffc_fast.data.batches import Batch
from uffc_fast.inference.packing import packed
from uffc_fast.losses import adversarial
from uffc_fast.models.generator import Generator
from uffc_fast.ops.batchnorm import FoldedNorm
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.tasks.inpainting import ImageTerm, Inpainting, Phase, Scale
from uffc_fast.training.tasks.networks import Networks
from uffc_fast.training.tasks.protocol import Terms

# Takes a function and, as a keyword, `fullgraph`.
Compiler = Callable[..., Callable[..., Any]]

# Modules and closures of one kind share their code, and each shape of them counts as a recompile.
_RECOMPILES = 64


def eager(function: Callable[..., Any], fullgraph: bool = True) -> Callable[..., Any]:
    """The `Compiler` that leaves `function` as it is."""
    return function


def compiled(mode: str = "default", backend: Any = "inductor") -> Compiler:
    """`torch.compile` for fixed shapes. A graph break is an error, since it would slow stock."""
    torch._dynamo.config.recompile_limit = _RECOMPILES
    torch._dynamo.config.trace_autograd_ops = True
    # The whole step is captured as one CUDA graph, which cannot hold Inductor's own.
    options = torch._inductor.list_mode_options(mode) | {"triton.cudagraphs": False}
    return functools.partial(
        torch.compile,
        backend=backend,
        options=options if backend == "inductor" else None,
        dynamic=False,
        fullgraph=True,
    )


def _compile_method(owner: Any, name: str, compiler: Compiler) -> None:
    setattr(owner, name, compiler(getattr(owner, name)))


def compile_generator(model: Generator, compiler: Compiler) -> Generator:
    """In place. It then has to be called through `forward`, `predict` or `complete`."""
    if compiler is eager:
        return model
    _compile_method(model, "_encode", compiler)
    for part in (*model.blocks, model.decoder):
        _compile_method(part, "forward", compiler)
    if model.priors is not None:
        _compile_method(model.frozen, "extract_priors", compiler)
        _compile_method(model.priors, "attend", compiler)
    # Equalization and compositing, round a `forward` that is not traced a second time.
    model.forward = torch.compiler.disable(model.forward)  # type: ignore[method-assign]
    for name in ("predict", "complete"):
        setattr(model, name, compiler(getattr(model, name), fullgraph=False))
    return model


def _replace_children(
    network: nn.Module, kind: type, replacement: Callable[..., nn.Module]
) -> None:
    for module in list(network.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, kind):
                setattr(module, name, replacement(child))


class _LinearAsConvolution(nn.Module):
    """On a CPU a float32 `Linear` goes to MKL, which on AMD's has half the speed of oneDNN."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, tokens: Tensor) -> Tensor:
        row = tokens[:, None].permute(0, 3, 1, 2)
        return F.conv2d(row, self.weight[:, :, None, None], self.bias).permute(0, 2, 3, 1)[:, 0]


class StockStep(Inpainting):
    """Our order of updates, fused Adam, lazy R1, and every network and loss term compiled.

    R1's pass stays eager, since `torch.compile` has no double backward.
    """

    def __init__(
        self, config: TrainConfig, device: torch.device, networks: Networks, compiler: Compiler
    ) -> None:
        super().__init__(config, device, networks)
        for module in self.model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.num_batches_tracked = None  # the fast path does not count either
        if networks.mae is not None and device.type == "cpu" and self.precision == "float32":
            _replace_children(networks.mae, nn.Linear, _LinearAsConvolution)
        compile_generator(self.model, compiler)
        self._compiler = compiler
        self._terms: dict[str, ImageTerm] = {}
        self._players = compiler(self._both_players)

    def image_terms(self, phase: Phase) -> dict[str, ImageTerm]:
        terms = super().image_terms(phase)
        for name, term in terms.items():
            if name not in self._terms:
                self._terms[name] = self._compiler(term)
        return {name: self._terms[name] for name in terms}

    def _both_players(
        self, y: Tensor, batch: Batch, scale: Scale
    ) -> tuple[Terms, Tensor, tuple[Tensor, ...]]:
        """The GAN terms, the gradient of `y`, and the discriminator's.

        Both gradients are taken inside the graph. A compiled backward pass computes every gradient
        whichever is asked for, so taking them outside would do the weights' products twice.
        """
        assert self.discriminator is not None
        weights, parameters = self.config.loss, list(self.discriminator.parameters())
        with self.autocast():
            real_logits, real_features = self.discriminator(batch.image)
        real_loss = adversarial.real_loss(real_logits)
        of_real = torch.autograd.grad(real_loss * scale, parameters)
        with self.autocast():
            fake_logits, fake_features = self.discriminator(y)
        fooling = adversarial.generator_loss(fake_logits)
        matching = adversarial.feature_matching(
            fake_features, real_features, squared=weights.feature_distance == "squared"
        )
        fake_loss = adversarial.fake_loss(fake_logits, batch.mask)
        loss = weights.adversarial * fooling + weights.feature_matching * matching
        (grad_y,) = torch.autograd.grad(loss * scale, y, retain_graph=True)
        of_fake = torch.autograd.grad(fake_loss * scale, parameters)
        terms = {
            "adversarial": fooling.detach(),
            "feature_matching": matching.detach(),
            "discriminator": (real_loss + fake_loss).detach(),
        }
        return terms, grad_y, tuple(map(torch.add, of_real, of_fake))

    def gan_backward(self, y: Tensor, batch: Batch, grad_y: Tensor | None, scale: Scale) -> Terms:
        if self._compiler is eager or grad_y is None:
            return super().gan_backward(y, batch, grad_y, scale)
        assert self.discriminator is not None
        with torch.autograd.set_multithreading_enabled(False):  # tracing stays on this thread
            terms, gan_grad_y, grads = self._players(y.detach().requires_grad_(), batch, scale)
        grad_y += gan_grad_y
        for parameter, new in zip(self.discriminator.parameters(), grads, strict=True):
            if parameter.grad is not None:
                parameter.grad += new
            elif new.stride() == parameter.stride():
                parameter.grad = new
            else:  # fused Adam needs the parameter's layout
                parameter.grad = torch.empty_like(parameter).copy_(new)
        return terms


class _Bias(nn.BatchNorm2d):
    """What is left of a folded BatchNorm, in a form that `reference` runs with stock operations."""

    def __init__(self, shift: FoldedNorm) -> None:
        super().__init__(len(shift.bias), affine=False, track_running_stats=False)
        self.shift = nn.Buffer(shift.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.shift


def stock_generator(model: Generator, precision: str, compiler: Compiler) -> Generator:
    """A copy for inference: BatchNorm folded, weights channels-last and cast beforehand.

    Call its `complete` under `no_grad` and autocast.
    """
    twin = packed(model, getattr(torch, precision))
    _replace_children(twin, FoldedNorm, _Bias)
    head = twin.decoder.head  # no BatchNorm follows it, so packing left it alone
    head.weight = nn.Parameter(head.weight.to(getattr(torch, precision)), requires_grad=False)
    return compile_generator(twin, compiler)

"""The gradients of one step of inpainting.

The generator runs once. Each term's gradient is taken with respect to its output and that term's
graph freed, and only their sum goes back through the generator. The discriminator's two passes
serve both players, which therefore move at the same time.
"""

import collections
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from uffc_fast.data.batches import Batch
from uffc_fast.errors import InputError
from uffc_fast.losses import adversarial, perceptual, pixels
from uffc_fast.models.discriminator import Discriminator
from uffc_fast.models.generator import Generator
from uffc_fast.models.mae import Mae
from uffc_fast.models.resnet import FrozenResNet
from uffc_fast.training import gentle
from uffc_fast.training.config import TERMS, TrainConfig
from uffc_fast.training.learner import Learner
from uffc_fast.weights.models import save

Terms = dict[str, Tensor]


class Networks(NamedTuple):
    """The generator, and whichever other networks the losses need."""

    generator: Generator
    discriminator: Discriminator | None = None
    resnet: FrozenResNet | None = None
    mae: Mae | None = None


class Phase(NamedTuple):
    """The parts of the loss that a step computes."""

    generator: bool  # false while a new discriminator warms up
    r1: bool
    self_perceptual: bool


class Inpainting(Learner[Generator]):
    """Trains a generator and any discriminator. `Learner` describes the methods.

    Raises `InputError` if `config` gives no loss any weight.
    """

    def __init__(self, config: TrainConfig, device: torch.device, networks: Networks) -> None:
        if not any(getattr(config.loss, term) for term in TERMS if term != "self_perceptual"):
            raise InputError("every loss has weight 0, so there is nothing to train on")
        super().__init__(config, device, networks.generator, networks.discriminator)
        self.average.config = replace(self.model.config, size=config.size, precision=self.precision)
        self.average.frozen = self.model.frozen
        self.discriminator = networks.discriminator
        dtype = getattr(torch, self.precision)
        self.resnet = networks.resnet and networks.resnet.to(device, dtype)
        self.mae = networks.mae and networks.mae.to(device, dtype)
        if self.model.frozen.mae is not None:
            self.model.frozen.mae.to(device, dtype)
        if config.freeze_norm:
            for module in self.model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()

    def phase(self, step: int) -> Phase:
        loss, critic = self.config.loss, self.discriminator is not None
        return Phase(
            not critic or step >= self.config.discriminator_warmup,
            critic and loss.r1 > 0 and step % loss.r1_every == 0,
            loss.self_perceptual > 0 and step >= (loss.self_perceptual_start or 0),
        )

    def heaviest_phase(self) -> Phase:
        return Phase(True, self.phase(0).r1, self.config.loss.self_perceptual > 0)

    def frozen(self) -> set[nn.Module]:
        return {n for n in (self.resnet, self.mae, self.model.frozen.mae) if n is not None}

    def slices(self, count: int, length: int) -> Iterator[tuple[slice, float]]:
        """Runs of at most `length` images, each with its share of the whole."""
        for start in range(0, count, length):
            yield slice(start, start + length), min(length, count - start) / count

    def gradients(self, batch: Batch, phase: Phase) -> Terms:
        self.model.recompute = self.savings.recompute
        count = len(batch.image)
        totals: Terms = collections.defaultdict(lambda: torch.zeros((), device=self.device))
        for rows, share in self.slices(count, -(-count // self.savings.splits)):
            for name, term in self._pass(batch.part(rows), phase, self.scale * share).items():
                totals[name] += share * term.detach()
        return dict(totals)

    def _pass(self, batch: Batch, phase: Phase, scale: Tensor) -> Terms:
        with record_function("generator"), self.autocast(), torch.set_grad_enabled(phase.generator):
            output = self.model.predict(batch.image, batch.mask)
        if batch.valid is not None:
            output = torch.where(batch.valid, output, batch.image)
        y, terms = output.detach(), {}
        grad = torch.zeros_like(y)
        if phase.generator:
            for name, term, chunk in self.image_terms(phase):
                weight, terms[name] = scale * getattr(self.config.loss, name), y.new_zeros(())
                for rows, share in self.slices(len(y), chunk or len(y)):
                    leaf = y[rows].requires_grad_()
                    with record_function(name):
                        with self.autocast():
                            loss = term(leaf, batch.part(rows)) * share
                        grad[rows] += torch.autograd.grad(loss * weight, leaf)[0]
                    terms[name] += loss.detach()
        if self.discriminator is not None:
            with record_function("discriminator"):
                terms |= self._contest(y, batch, grad if phase.generator else None, scale)
        if phase.generator:
            with record_function("generator backward"):
                output.backward(grad)
        del output, y, grad
        if phase.r1:  # last, when the generator's activations are gone
            with record_function("r1"):
                terms["r1"] = self._penalty(batch.image, scale)
        return terms

    def image_terms(self, phase: Phase) -> list[tuple[str, Callable[[Tensor, Batch], Tensor], int]]:
        """The weighted terms that need no discriminator, and how many images each takes at once."""

        def on_images(term: Callable[..., Tensor], *args: Any) -> Callable[[Tensor, Batch], Tensor]:
            return lambda y, batch: term(y, batch.image, *args)

        chunk = self.savings.chunk
        terms = [
            ("l1", on_images(pixels.l1), 0),
            ("l1_known", lambda y, batch: pixels.l1_known(y, batch.image, batch.mask), 0),
            ("frequency", on_images(pixels.frequency), chunk),
            ("wavelet", on_images(pixels.wavelet), 0),
            ("grain", on_images(pixels.grain), chunk),
            ("resnet", on_images(perceptual.resnet, self.resnet), chunk),
            ("mae", on_images(perceptual.mae, self.mae), chunk),
        ]
        if phase.self_perceptual:
            terms += [
                (
                    "self_perceptual",
                    on_images(perceptual.self_perceptual, self.model.encoder),
                    chunk,
                )
            ]
        return [term for term in terms if getattr(self.config.loss, term[0])]

    def _contest(self, y: Tensor, batch: Batch, grad: Tensor | None, scale: Tensor) -> Terms:
        """Add the GAN terms' gradient to `grad`, and give the discriminator its own."""
        assert self.discriminator is not None
        weights, leaf = self.config.loss, y.detach().requires_grad_(grad is not None)
        with self.autocast():
            real_logits, real_features = self.discriminator(batch.image)
            fake_logits, fake_features = self.discriminator(leaf)
        terms = {}
        if grad is not None:
            squared = weights.feature_distance == "squared"
            fooling = adversarial.generator_loss(fake_logits)
            matching = adversarial.feature_matching(fake_features, real_features, squared)
            loss = weights.adversarial * fooling + weights.feature_matching * matching
            grad += torch.autograd.grad(loss * scale, leaf, retain_graph=True)[0]
            terms = {"adversarial": fooling.detach(), "feature_matching": matching.detach()}
            del fooling, matching, loss
        del real_features, fake_features
        loss = adversarial.discriminator_loss(real_logits, fake_logits, batch.mask)
        (loss * scale).backward(inputs=list(self.discriminator.parameters()))
        return terms | {"discriminator": loss.detach()}

    def _penalty(self, image: Tensor, scale: Tensor) -> Tensor:
        assert self.discriminator is not None
        real, weights = image.detach().requires_grad_(), self.config.loss
        with self.autocast():
            logits = self.discriminator.logits_for_r1(real)
        penalty = adversarial.r1(logits, real) * (256**2 / (image.shape[2] * image.shape[3]))
        loss = penalty * (weights.r1 * weights.r1_every) * scale
        loss.backward(inputs=list(self.discriminator.parameters()))
        return penalty.detach()

    @torch.no_grad()
    def descend(self, name: str) -> None:
        """Adam has one rate a tensor, so the outer taps are moved back most of the way."""
        rate = self.config.outer_tap_rate
        slowed = gentle.spectral_3x3(self.model) if name == "model" and rate != 1 else []
        before = [weight.clone() for weight in slowed]
        super().descend(name)
        undone = gentle.outer_taps(self.device) * (1 - rate)
        for weight, old in zip(slowed, before, strict=True):
            weight.lerp_(old, undone)

    def complete(self, batch: Batch) -> Tensor:
        with self.autocast():
            return self.average.complete(batch.image, batch.mask)

    def perceptual_distance(self, y: Tensor, t: Tensor) -> Tensor:
        if self.resnet is None:
            return pixels.grain(y, t) + pixels.l1(y, t) / 6
        return perceptual.resnet(y, t, self.resnet)

    def header(self) -> dict[str, Any]:
        return {"architecture": asdict(self.average.config)}

    def save(self, path: Path) -> None:
        save(self.average, path)

"""The gradients of one step of inpainting.

The generator runs once. Each term's gradient is taken with respect to its output and that term's
graph freed, and only their sum goes back through the generator. The discriminator's two passes
serve both players, which therefore move at the same time.
"""

import collections
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from uffc_fast.data.batches import Batch
from uffc_fast.errors import InputError
from uffc_fast.hardware import autocast, resolve_precision
from uffc_fast.losses import adversarial, perceptual, pixels
from uffc_fast.training.config import TERMS, TrainConfig
from uffc_fast.training.config.schedule import adaclip_share, scheduled
from uffc_fast.training.tasks.networks import Networks, set_adaclip_share
from uffc_fast.training.tasks.protocol import FASTEST, MemorySettings, Terms, new_ema
from uffc_fast.training.tasks.rates import damping
from uffc_fast.training.tasks.seeds import seeded
from uffc_fast.weights.models import save

# From the generator's output and its batch to a scalar.
ImageTerm = Callable[[Tensor, Batch], Tensor]
# What the loss is multiplied by before it is differentiated.
Scale = Tensor | float

_CHEAP_TERMS = ("l1", "l1_known", "wavelet")  # in memory, so that they are never run in chunks
_R1_PIXELS = 256**2  # the penalty's weight is for an image of this size


class Phase(NamedTuple):
    """The parts of the loss that a step computes."""

    generator: bool  # false while a new discriminator warms up
    r1: bool
    self_perceptual: bool


class Inpainting:
    """The `Task` of a generator and any discriminator. The protocol describes its methods.

    Args:
        config: the run's settings.
        device: where `networks` are moved to.
        networks: they are taken over, not copied.

    Raises:
        InputError: `config` gives no loss any weight.
    """

    def __init__(self, config: TrainConfig, device: torch.device, networks: Networks) -> None:
        if not any(getattr(config.loss, term) for term in TERMS if term != "self_perceptual"):
            raise InputError("every loss has weight 0, so there is nothing to train on")
        self.config = config
        self.device = device
        self.precision = resolve_precision(config.precision, device)
        self._schedule = scheduled(config)

        self.model = networks.generator.to(device).train().requires_grad_()
        self.ema = new_ema(self.model)
        self.ema.config = replace(self.model.config, size=config.size, precision=self.precision)
        self.ema.frozen = self.model.frozen
        if config.freeze_norm:
            for module in self.model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()

        self.networks: dict[str, nn.Module] = {"model": self.model}
        self.discriminator = networks.discriminator
        if self.discriminator is not None:
            self.networks["discriminator"] = self.discriminator.to(device)

        self.resnet = networks.resnet
        self.mae = networks.mae
        if self.mae is not None and self.mae is not self.model.frozen.mae:
            self.mae.keep_only_features(max(perceptual.mae_depths(self.mae)))
        for network in self.frozen():
            network.to(device, getattr(torch, self.precision))

        self.damping = damping(self.model, config.outer_tap_rate, device)
        self.loss_weights = {term: getattr(config.loss, term) for term in TERMS}

    def frozen(self) -> set[nn.Module]:
        """The networks that are used but not trained."""
        return {n for n in (self.resnet, self.mae, self.model.frozen.mae) if n is not None}

    def autocast(self) -> torch.autocast:
        """A context for the run's precision."""
        return autocast(self.device, self.precision)

    def ease(self, step: int) -> bool:
        share = adaclip_share(self._schedule, step)
        if share != self.model.config.adaclip_share:
            set_adaclip_share(self.model, share)
            set_adaclip_share(self.ema, share)
        return share < 1

    def phase(self, step: int) -> Phase:
        loss = self._schedule.loss
        is_gan = self.discriminator is not None
        return Phase(
            generator=not is_gan or step >= self._schedule.discriminator_warmup,
            r1=is_gan and loss.r1 > 0 and step % loss.r1_every == 0,
            self_perceptual=loss.self_perceptual > 0 and step >= (loss.self_perceptual_start or 0),
        )

    def heaviest_phase(self) -> Phase:
        """The phase that needs the most memory."""
        return Phase(
            generator=True,
            r1=self.phase(0).r1,
            self_perceptual=self.config.loss.self_perceptual > 0,
        )

    def image_terms(self, phase: Phase) -> dict[str, ImageTerm]:
        """The terms of `phase` that have a weight and need no discriminator, by name."""
        terms: dict[str, ImageTerm] = {
            "l1": lambda y, batch: pixels.l1(y, batch.image),
            "l1_known": lambda y, batch: pixels.l1_known(y, batch.image, batch.mask),
            "frequency": lambda y, batch: pixels.frequency(y, batch.image),
            "wavelet": lambda y, batch: pixels.wavelet(y, batch.image),
            "grain": lambda y, batch: pixels.grain(y, batch.image),
        }
        resnet, mae, encoder = self.resnet, self.mae, self.model.encoder
        if resnet is not None:
            terms["resnet"] = lambda y, batch: perceptual.resnet(y, batch.image, resnet)
        if mae is not None:
            terms["mae"] = lambda y, batch: perceptual.mae(y, batch.image, mae)
        if phase.self_perceptual:
            terms["self_perceptual"] = lambda y, batch: perceptual.self_perceptual(
                y, batch.image, encoder
            )
        return {name: term for name, term in terms.items() if getattr(self.config.loss, name)}

    def slices(self, count: int, length: int) -> Iterator[tuple[slice, float]]:
        """`count` images in runs of at most `length`, each with its share of the whole."""
        for start in range(0, count, length):
            yield slice(start, start + length), min(length, count - start) / count

    def backward(
        self, batch: Batch, phase: Phase, scale: Scale = 1.0, memory: MemorySettings = FASTEST
    ) -> Terms:
        self.model.recompute = memory.recompute
        count = len(batch.image)
        totals: Terms = collections.defaultdict(lambda: torch.zeros((), device=self.device))
        for rows, share in self.slices(count, math.ceil(count / memory.splits)):
            terms = self._micro_batch_backward(batch.part(rows), phase, scale * share, memory.chunk)
            for name, term in terms.items():
                totals[name] += share * term.detach()
        return dict(totals)

    def _micro_batch_backward(self, batch: Batch, phase: Phase, scale: Scale, chunk: int) -> Terms:
        with record_function("generator"), self.autocast(), torch.set_grad_enabled(phase.generator):
            output = self.model.predict(batch.image, batch.mask)
        if batch.valid is not None:
            output = torch.where(batch.valid, output, batch.image)

        y = output.detach()
        grad_y = torch.zeros_like(y)
        terms: Terms = {}
        if phase.generator:
            for name, term in self.image_terms(phase).items():
                weight = scale * getattr(self.config.loss, name)
                length = len(y) if name in _CHEAP_TERMS else chunk
                terms[name] = y.new_zeros(())
                for rows, share in self.slices(len(y), length):
                    leaf = y[rows].requires_grad_()
                    with record_function(name):
                        with self.autocast():
                            loss = term(leaf, batch.part(rows)) * share
                        grad_y[rows].add_(torch.autograd.grad(loss * weight, leaf)[0])
                    terms[name] += loss.detach()
                    del leaf, loss  # which would keep `y` alive
        if self.discriminator is not None:
            with record_function("discriminator"):
                terms |= self.gan_backward(y, batch, grad_y if phase.generator else None, scale)
        total = seeded([output], [grad_y])
        del output, y, grad_y
        if phase.generator:
            with record_function("generator backward"):
                total.backward()

        if phase.r1:  # last, when the generator's activations are gone
            with record_function("r1"):
                terms["r1"] = self.r1_backward(batch.image, scale)
        return terms

    def gan_backward(self, y: Tensor, batch: Batch, grad_y: Tensor | None, scale: Scale) -> Terms:
        """Give the discriminator its gradient, and return both players' terms.

        Args:
            y: the generator's output for `batch`.
            batch: the real images, and their holes.
            grad_y: the gradient of the generator's terms is added to it. With None they are left
                out.
            scale: of both losses.
        """
        assert self.discriminator is not None
        parameters = list(self.discriminator.parameters())
        with self.autocast():
            real_logits, real_features = self.discriminator(batch.image)
        real_loss = adversarial.real_loss(real_logits)
        (real_loss * scale).backward(inputs=parameters)  # now, so that one graph lives at a time

        leaf = y.detach().requires_grad_(grad_y is not None)
        with self.autocast():
            fake_logits, fake_features = self.discriminator(leaf)
        terms: Terms = {}
        if grad_y is not None:
            terms, loss = self._generator_loss([fake_logits, *fake_features], real_features, scale)
            grad_y += torch.autograd.grad(loss, leaf, retain_graph=True)[0]
        del real_features, fake_features

        fake_loss = adversarial.fake_loss(fake_logits, batch.mask)
        (fake_loss * scale).backward(inputs=parameters)
        return terms | {"discriminator": (real_loss + fake_loss).detach()}

    def _generator_loss(
        self, fake_outputs: list[Tensor], real_features: list[Tensor], scale: Scale
    ) -> tuple[Terms, Tensor]:
        """The generator's GAN terms, and their scaled loss, from the fakes' logits and features.

        Their graph is apart from the discriminator's, which must be kept, and so is freed at once.
        `real_features` is emptied.
        """
        weights = self.config.loss
        logits, *features = leaves = [output.detach().requires_grad_() for output in fake_outputs]
        fooling = adversarial.generator_loss(logits)
        squared = weights.feature_distance == "squared"
        one_by_one = (real_features.pop(0) for _ in features)
        matching = adversarial.feature_matching(features, one_by_one, squared)
        loss = weights.adversarial * fooling + weights.feature_matching * matching
        terms = {"adversarial": fooling.detach(), "feature_matching": matching.detach()}
        return terms, seeded(fake_outputs, torch.autograd.grad(loss * scale, leaves))

    def r1_backward(self, image: Tensor, scale: Scale) -> Tensor:
        """Add lazy R1's gradient on `image`, times `scale`, to the discriminator's. Returns R1."""
        assert self.discriminator is not None
        weights = self.config.loss
        _, _, height, width = image.shape
        real = image.detach().requires_grad_()
        with self.autocast():
            logits = self.discriminator.logits_for_r1(real)
        penalty = adversarial.r1(logits, real) * (_R1_PIXELS / (height * width))
        loss = penalty * (weights.r1 * weights.r1_every) * scale
        loss.backward(inputs=list(self.discriminator.parameters()))
        return penalty.detach()

    def complete(self, batch: Batch) -> Tensor:
        with self.autocast():
            return self.ema.complete(batch.image, batch.mask)

    def distance(self, result: Tensor, target: Tensor) -> Tensor:
        if self.resnet is None:
            return pixels.grain(result, target) + pixels.l1(result, target) / 6
        return perceptual.resnet(result, target, self.resnet)

    def header(self) -> dict[str, object]:
        return {"architecture": asdict(self.ema.config)}

    def save(self, path: Path) -> None:
        save(self.ema, path)

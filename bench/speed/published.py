"""A training step in the form that LaMa published, on our `reference` back end.

It is not the authors' code: it is their order of updates, their R1 on every step, and their
networks with nothing folded or compiled. In float32 it is also what the other steps are checked
against, with which it shares neither the ResNet, the optimisers nor the taking of gradients.
"""

import copy
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.speed.case import DEVICE, Tensors
from uffc_fast.data.batches import Batch
from uffc_fast.hardware import autocast
from uffc_fast.losses import adversarial, perceptual, pixels
from uffc_fast.models.mae import Mae, normalise
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.tasks.networks import Networks


class _LiteralMae(Mae):
    """The MAE as FAR's code runs it, with the hidden patches going through the encoder too."""

    def _decoder_input(self, image: Tensor, hidden: Tensor, visible: int | None) -> Tensor:
        return super()._decoder_input(image, hidden, None)


def _distance(features: Callable[[Tensor], Sequence[Tensor]], y: Tensor, t: Tensor) -> Tensor:
    pairs = zip(features(y), features(t), strict=True)
    return torch.stack([F.mse_loss(ours, target) for ours, target in pairs]).sum()


class PublishedStep:
    """The generator's update, and then the discriminator's on a new output."""

    def __init__(
        self, config: TrainConfig, networks: Networks, resnet: nn.Module, precision: str
    ) -> None:
        """It takes over `networks`, and uses a copy of `resnet` in place of the folded one."""
        assert networks.discriminator is not None
        self._config, self._precision = config, precision
        self._generator, self._discriminator = networks.generator, networks.discriminator
        self._resnet, self._mae = copy.deepcopy(resnet), networks.mae
        layout = torch.contiguous_format if precision == "float32" else torch.channels_last
        for network in filter(
            None, (self._generator, self._discriminator, self._resnet, self._mae)
        ):
            network.to(DEVICE, memory_format=layout)  # type: ignore[call-overload]
        if self._mae is not None:
            self._mae.__class__ = _LiteralMae
        self.networks: dict[str, nn.Module] = {
            "model": self._generator,
            "discriminator": self._discriminator,
        }
        self.adams = {
            "model": torch.optim.Adam(self._generator.parameters(), config.lr),
            "discriminator": torch.optim.Adam(
                self._discriminator.parameters(), config.discriminator_lr
            ),
        }

    def __call__(self, batch: Batch) -> Tensors:
        """The same terms as `Trainer.step` returns."""
        weights = self._config.loss
        self._discriminator.requires_grad_(False)
        with autocast(DEVICE, self._precision):
            terms = self._generator_terms(batch.image, batch.mask)
        loss = torch.stack([getattr(weights, name) * term for name, term in terms.items()]).sum()
        terms["model_gradient"] = self._descend("model", loss)

        self._discriminator.requires_grad_(True)
        real = batch.image.detach().requires_grad_()
        with autocast(DEVICE, self._precision):
            with torch.no_grad():
                fake = self._generator.predict(batch.image, batch.mask)
            real_logits, fake_logits = self._discriminator(real)[0], self._discriminator(fake)[0]
        terms["discriminator"] = adversarial.discriminator_loss(
            real_logits, fake_logits, batch.mask
        )
        # Our weighting by area, which is the published one at 256 px.
        terms["r1"] = adversarial.r1(real_logits, real) * (256**2 / real[0, 0].numel())
        loss = terms["discriminator"] + weights.r1 * terms["r1"]
        terms["discriminator_gradient"] = self._descend("discriminator", loss)
        return {name: term.detach() for name, term in terms.items()}

    def _generator_terms(self, t: Tensor, mask: Tensor) -> Tensors:
        weights, y = self._config.loss, self._generator.predict(t, mask)
        (_, real), (logits, fake) = self._discriminator(t), self._discriminator(y)
        squared = weights.feature_distance == "squared"
        makers: dict[str, Callable[[], Tensor]] = {
            "adversarial": lambda: adversarial.generator_loss(logits),
            "feature_matching": lambda: adversarial.feature_matching(fake, real, squared),
            "l1": lambda: pixels.l1(y, t),
            "l1_known": lambda: pixels.l1_known(y, t, mask),
            "frequency": lambda: pixels.frequency(y, t),
            "wavelet": lambda: pixels.wavelet(y, t),
            "resnet": lambda: _distance(lambda x: self._resnet(normalise(x)), y, t),
            "mae": lambda: _distance(self._mae_features, y, t),
            "self_perceptual": lambda: perceptual.self_perceptual(y, t, self._generator.encoder),
        }
        return {name: make() for name, make in makers.items() if getattr(weights, name)}

    def _mae_features(self, image: Tensor) -> list[Tensor]:
        assert self._mae is not None
        return self._mae.features(image, depths=(3, 6, 9))

    def _descend(self, name: str, loss: Tensor) -> Tensor:
        """Returns the gradient's norm."""
        self.adams[name].zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.networks[name].parameters(), self._config.clip)
        self.adams[name].step()
        return norm

"""Cases for a whole training step and for inference.

The frozen networks have random weights: their time does not depend on the values.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import uffc_fast as uf
from bench.case import DEVICE, GPU, HALF, OURS, Case, Options, graphed, on
from bench.modules import photos
from uffc_fast.data.batches import Batch
from uffc_fast.hardware import autocast
from uffc_fast.inference.runner import Runner
from uffc_fast.losses import adversarial, perceptual, pixels
from uffc_fast.models.mae import Mae, normalise
from uffc_fast.models.resnet import FrozenResNet
from uffc_fast.training import planning, resolve
from uffc_fast.training.config import TrainConfig
from uffc_fast.training.inpainting import Inpainting, Networks
from uffc_fast.training.stepper import Stepper
from uffc_fast.weights.lama import to_lama

_COMPARED = ("feature_matching", "resnet")


class _Literal(Mae):
    """The MAE as FAR's code runs it, with the hidden patches going through the encoder too."""

    def _decoder_input(self, image: Tensor, hidden: Tensor, visible: int | None) -> Tensor:
        return super()._decoder_input(image, hidden, None)


def _copied(networks: Networks) -> Networks:
    twin = copy.deepcopy(networks)
    twin.generator.frozen = copy.copy(networks.generator.frozen)
    twin.generator.frozen.mae = twin.mae if networks.generator.frozen.mae else None
    return twin


def _lama_step(
    config: TrainConfig, networks: Networks, resnet: nn.Module, batch: Batch, precision: str
) -> Callable[[], Tensor]:
    """LaMa's order: the generator's update, then the discriminator's on a new output, with R1."""
    layout = torch.contiguous_format if precision == "float32" else torch.channels_last
    generator, critic, _, mae = _copied(networks)
    assert critic is not None
    resnet, (t, mask, _), weights = copy.deepcopy(resnet), batch, config.loss
    for network in filter(None, (generator, critic, resnet, mae)):
        network.to(DEVICE, memory_format=layout)  # type: ignore[call-overload]
    if mae is not None:
        mae.__class__ = _Literal
    optimisers = [
        torch.optim.Adam(generator.parameters(), config.lr),
        torch.optim.Adam(critic.parameters(), config.discriminator_lr),
    ]

    def descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], config.clip)
        optimiser.step()

    def distance(features: Callable[[Tensor], Any], y: Tensor) -> Tensor:
        return torch.stack(
            [F.mse_loss(a, b) for a, b in zip(features(y), features(t), strict=True)]
        ).sum()

    def path() -> Tensor:
        critic.requires_grad_(False)
        with autocast(DEVICE, precision):
            y = generator.predict(t, mask)
            (_, real), (logits, fake) = critic(t), critic(y)
            makers: dict[str, Callable[[], Tensor]] = {
                "adversarial": lambda: adversarial.generator_loss(logits),
                "feature_matching": lambda: adversarial.feature_matching(
                    fake, real, weights.feature_distance == "squared"
                ),
                "l1": lambda: pixels.l1(y, t),
                "l1_known": lambda: pixels.l1_known(y, t, mask),
                "frequency": lambda: pixels.frequency(y, t),
                "wavelet": lambda: pixels.wavelet(y, t),
                "resnet": lambda: distance(lambda x: resnet(normalise(x)), y),
                "mae": lambda: distance(lambda x: mae.features(x, (3, 6, 9)), y),  # type: ignore[union-attr]
                "self_perceptual": lambda: perceptual.self_perceptual(y, t, generator.encoder),
            }
            terms = {name: make() for name, make in makers.items() if getattr(weights, name)}
        descend(
            optimisers[0], torch.stack([getattr(weights, n) * v for n, v in terms.items()]).sum()
        )
        critic.requires_grad_(True)
        with autocast(DEVICE, precision):
            with torch.no_grad():
                second = generator.predict(t, mask)
            leaf = t.detach().requires_grad_()
            real_logits, fake_logits = critic(leaf)[0], critic(second)[0]
        loss = adversarial.discriminator_loss(real_logits, fake_logits, mask)
        descend(optimisers[1], loss + weights.r1 * adversarial.r1(real_logits, leaf))
        return torch.stack([terms[name].detach() for name in _COMPARED])

    return on("reference", path)


def our_step(
    config: TrainConfig,
    networks: Networks,
    batch: Batch,
    mode: str | None = None,
    graphs: bool = GPU,
) -> Callable[[], Tensor]:
    """A step with no R1, as 15 of 16 are."""
    learner = Inpainting(config, DEVICE, _copied(networks))
    if mode:
        for network in filter(None, (learner.model, learner.resnet)):
            network.compile(mode=mode, dynamic=False)
        if learner.mae is not None:
            learner.mae.features = torch.compile(learner.mae.features, mode=mode, dynamic=False)  # type: ignore[method-assign]
    stepper = Stepper(learner, graphs=graphs)

    def path() -> Tensor:
        terms = stepper(batch, 1)
        return torch.stack([terms[name] for name in _COMPARED])

    return path


def step(options: Options, preset: str, batch: int, size: int) -> Case:
    import timm

    given = {"preset": preset, "size": size, "batch": batch, "loss.self_perceptual_start": 0}
    small = {"model.width": 4, "model.blocks": 1, "discriminator_width": 4} if options.small else {}
    config, data = resolve.from_scratch(given | small), Batch(*photos(batch, size))
    name = "resnet18" if options.small else "resnet50"
    resnet = timm.create_model(
        name, features_only=True, out_indices=(1, 2, 3, 4), output_stride=8, zero_init_last=False
    )
    for key, parameter in resnet.named_parameters():
        if key.endswith("bn3.weight"):
            parameter.data *= 0.2  # or random weights would blow the features up
    networks = planning.stand_ins(config)._replace(resnet=FrozenResNet(resnet.state_dict()))
    resnet.eval().requires_grad_(False)
    paths = {"published": _lama_step(config, networks, resnet, data, "float32")}
    if HALF != "float32":
        paths[f"published in {HALF}"] = _lama_step(config, networks, resnet, data, HALF)
    paths["stock eager"] = on("reference", our_step(config, networks, data))
    paths |= {
        f"stock {m}": on("reference", our_step(config, networks, data, m)) for m in options.modes
    }
    paths |= {
        backend: on(backend, our_step(config, networks, data))
        for backend in dict.fromkeys((OURS[0], OURS[-1]))
    }
    counted = on("torch", our_step(config, networks, data, graphs=False)) if GPU else paths["torch"]
    return Case(paths, 0.05, counted=counted)


def _peer(model: Any) -> tuple[str, nn.Module]:
    try:
        from spandrel.architectures.LaMa import LaMa
    except ImportError:  # the same stock operations
        return "reference", copy.deepcopy(model).to(memory_format=torch.contiguous_format)
    peer = LaMa(in_nc=4)
    peer.load_state_dict({k.replace("generator.", "model."): t for k, t in to_lama(model).items()})
    return "spandrel", peer


def inference(options: Options, precision: str, size: int) -> Case:
    """big-lama on a whole frame, from a picture on the host to a picture on the host."""
    model, (image, mask) = uf.create_model("big-lama"), photos(1, size)
    with torch.no_grad():  # settle BatchNorm, so that the output depends on the input
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
        model.to(DEVICE)(image, mask)
    name, peer = _peer(model.eval())
    peer, image, mask = peer.to(DEVICE).eval(), image.cpu(), mask.cpu()

    def theirs(
        network: Callable[..., Tensor], precision: str, replay: bool
    ) -> Callable[[], Tensor]:
        inputs = image.to(DEVICE), mask.to(DEVICE)

        def forward() -> Tensor:
            with torch.no_grad(), uf.use_backend("reference"), autocast(DEVICE, precision):
                return torch.where(inputs[1] > 0, network(*inputs), inputs[0])[0]

        run = graphed(forward) if replay else forward

        def path() -> Tensor:
            inputs[0].copy_(image), inputs[1].copy_(mask)
            return run().float().cpu()

        return path

    paths = {name: theirs(peer, "float32", False)}
    # spandrel's FFTs refuse half precision, so the stock paths are ours on `reference`.
    for mode in options.modes:
        stock = peer if precision == "float32" else model
        paths[f"stock {mode}"] = theirs(
            torch.compile(stock, mode=mode, dynamic=False), precision, True
        )
    runner = Runner(model, precision, pack=True)
    paths["ours"] = lambda: runner(image[0], mask[0, 0] > 0)
    return Case(
        paths,
        1e-2 if precision == "float32" else 0.3,
        warmup=40 if GPU else 1,
        precision=precision,
        counted=theirs(peer, "float32", False),
    )

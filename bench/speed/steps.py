"""The case for a whole training step.

The frozen networks have random weights, and the learning rates are zero. Neither changes the
work, and so every step computes the same gradients, which are read back from Adam: the step that
is checked is the one that is timed, CUDA graph and all.
"""

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Adam

from bench.speed import agreement, stock
from bench.speed.case import (
    DEVICE,
    GPU,
    OURS,
    PUBLISHED,
    STOCK,
    Case,
    Options,
    Path,
    Shape,
    Tensors,
    on,
)
from bench.speed.modules import photos, tamed
from bench.speed.published import PublishedStep
from uffc_fast.data.batches import Batch
from uffc_fast.models.discriminator import Discriminator
from uffc_fast.models.generator import Generator
from uffc_fast.models.mae import Mae, MaeConfig
from uffc_fast.models.resnet import FrozenResNet
from uffc_fast.training import memory
from uffc_fast.training.config import TrainConfig, resolve
from uffc_fast.training.tasks.inpainting import Inpainting
from uffc_fast.training.tasks.networks import Networks
from uffc_fast.training.trainer import Trainer

# What can be compiled apart. `losses` are the terms that are not named for a network.
PARTS = ("generator", "resnet", "mae", "discriminator", "losses")

_TOY = {"model.width": 4, "model.blocks": 1, "model.mae_width": 8, "discriminator_width": 4}
_TOY_MAE = MaeConfig(
    hidden_size=8,
    num_attention_heads=1,
    intermediate_size=8,
    decoder_hidden_size=8,
    decoder_num_attention_heads=1,
    decoder_intermediate_size=8,
)
_SCALE_HALVINGS = 24  # more than float16's loss scale can need to settle


def _timm_resnet(small: bool) -> nn.Module:
    import timm

    toy: dict[str, Any] = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)} if small else {}
    resnet = timm.create_model(
        "resnet50",
        features_only=True,
        out_indices=(1, 2, 3, 4),
        output_stride=8,
        zero_init_last=False,
        **toy,
    )
    for key, parameter in resnet.named_parameters():
        if key.endswith("bn3.weight"):
            parameter.data *= 0.2  # or random weights would blow the features up
    return resnet.eval().requires_grad_(False)


def _networks(config: TrainConfig, resnet: nn.Module, small: bool) -> Networks:
    if small:
        generator, mae = Generator(config.model), Mae(_TOY_MAE).requires_grad_(False)
        generator.frozen.mae = mae if config.model.has_priors else None
        networks = Networks(generator, Discriminator(config.discriminator_width), mae=mae)
    else:
        networks = memory.stand_in_networks(config)
    tamed(networks.generator)
    return networks._replace(resnet=FrozenResNet(resnet.state_dict()))


def _copied(networks: Networks) -> Networks:
    twin = copy.deepcopy(networks)
    twin.generator.frozen.mae = twin.mae if networks.generator.frozen.mae else None
    return twin


class _Reader:
    """Runs a step from the initial state, and reads its losses and the gradients that Adam saw."""

    def __init__(
        self, networks: Mapping[str, nn.Module], adams: Mapping[str, Adam], config: TrainConfig
    ) -> None:
        self._networks = networks
        self._adams = adams
        self._config = config
        self._initial = [(b, b.clone()) for b in networks["model"].buffers()]

    def __call__(self, step: Callable[[], Tensors]) -> Tensors:
        for _ in range(_SCALE_HALVINGS if self._config.precision == "float16" else 1):
            self._reset()
            results = dict(step())
            norms = {name: results.pop(f"{name}_gradient") for name in self._networks}
            if all(norm.isfinite() for norm in norms.values()):
                break
        for name, network in self._networks.items():
            adam = self._adams[name]
            unclip = (norms[name] / self._config.clip).clamp_min(1)
            scale = unclip / (1 - adam.param_groups[0]["betas"][0])
            for key, parameter in network.named_parameters():
                if parameter in adam.state:
                    results[f"gradient of {name}.{key}"] = adam.state[parameter]["exp_avg"] * scale
        return results

    def _reset(self) -> None:
        for buffer, initial in self._initial:
            buffer.copy_(initial)
        for adam in self._adams.values():
            for state in adam.state.values():
                state["exp_avg"].zero_()


def _lazy_r1_path(task: Inpainting, backend: str, batch: Batch, graphs: bool) -> Path:
    """Its results are means over a cycle of steps, which is what R1 on every step gives."""
    every = task.config.loss.r1_every
    trainer = Trainer(task, graphs=graphs)
    plain = on(backend, functools.partial(trainer.step, batch, 1))
    with_r1 = on(backend, functools.partial(trainer.step, batch, every))
    read = _Reader(task.networks, trainer.optimiser.adams, task.config)

    def results() -> Tensors:
        usual, rare = read(plain), read(with_r1)
        return rare | {name: value.lerp(rare[name], 1 / every) for name, value in usual.items()}

    return Path(plain, results, r1_call=with_r1, r1_every=every, graphs=graphs)


def _compile_parts(task: stock.StockStep, batch: Batch, parts: Collection[str]) -> None:
    """Take one step's gradients with everything but `parts` left out. It spoils `task`."""
    phase = task.phase(1)
    scale = torch.ones((), device=DEVICE)  # a tensor, as in the steps that reuse the graphs
    terms = {
        name: term
        for name, term in task.image_terms(phase).items()
        if (name if name in PARTS else "losses") in parts
    }
    task.image_terms = lambda phase: terms  # type: ignore[method-assign]
    if "generator" not in parts:
        task.model.predict = lambda image, mask: image.flip(3).requires_grad_()  # type: ignore[method-assign]
    if "discriminator" not in parts:
        task.discriminator = None
    on("reference", functools.partial(task.backward, batch.to(DEVICE), phase, scale))()


def step(options: Options, shape: Shape, preset: str) -> Case:
    """A training step of `preset`, on images of `shape`."""
    given = {
        "preset": preset,
        "size": max(shape.height, shape.width),
        "batch": shape.batch,
        "precision": options.precision,
        "lr": 0.0,
        "discriminator_lr": 0.0,
        "loss.self_perceptual_start": 0,
    }
    config = resolve.from_scratch(given | (_TOY if options.small else {}))
    resnet, batch = _timm_resnet(options.small), Batch(*photos(*shape))
    networks = _networks(config, resnet, options.small)

    def published(precision: str = "float32") -> Path:
        trainer = PublishedStep(config, _copied(networks), resnet, precision)
        call = on("reference", functools.partial(trainer, batch))
        read = _Reader(trainer.networks, trainer.adams, config)
        return Path(call, functools.partial(read, call), graphs=False)

    def stock_task(compiler: stock.Compiler) -> stock.StockStep:
        return stock.StockStep(config, DEVICE, _copied(networks), compiler)

    def stock_path(compiler: stock.Compiler) -> Path:
        return _lazy_r1_path(stock_task(compiler), "reference", batch, GPU)

    def our_path(backend: str, graphs: bool = GPU) -> Path:
        return _lazy_r1_path(Inpainting(config, DEVICE, _copied(networks)), backend, batch, graphs)

    def rounded() -> Iterator[Tensors]:
        task = stock_task(stock.eager)
        weights = [p for network in task.networks.values() for p in network.parameters()]
        path = _lazy_r1_path(task, "reference", batch, graphs=False)
        return agreement.draws(path.results, weights, options.precision)

    def compile_parts(parts: Collection[str]) -> None:
        for compiler in options.compilers().values():
            _compile_parts(stock_task(compiler), batch, parts)

    paths: dict[str, Callable[[], Path]] = {PUBLISHED: published}
    if options.precision == "bfloat16":  # in float16 it would need a loss scale
        paths[f"{PUBLISHED}-bfloat16"] = functools.partial(published, "bfloat16")
    paths[f"{STOCK}eager"] = functools.partial(stock_path, stock.eager)
    paths |= {backend: functools.partial(our_path, backend) for backend in OURS}
    for name, compiler in options.compilers().items():
        paths[name] = functools.partial(stock_path, compiler)
    return Case(
        paths=paths,
        exact=lambda: published().results(),
        rounded=rounded,
        counted=functools.partial(our_path, "torch", graphs=False),
        compile_parts=compile_parts,
    )

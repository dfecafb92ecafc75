"""Cases for the primitives, the unit, a block, the generator, the aggregation and the loader."""

import copy
import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import skimage.data
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import uffc_fast as uf
from bench.case import DEVICE, HALF, KERNELS, OURS, Case, Options, graphed, on
from uffc_fast import ops
from uffc_fast.data.batches import PhotoBatches
from uffc_fast.data.crops import Augmentation
from uffc_fast.data.folder import Files, find_images
from uffc_fast.hardware import autocast
from uffc_fast.ops import backends
from uffc_fast.ops.primitives import Norm, Window

DTYPE = getattr(torch, HALF)
PRIMITIVES = (
    *("spectrum_and_range", "skip_clip", "skip_clip_backward", "input_gradient"),
    *(
        "convolve",
        "convolve_backward",
        "batch_norm_relu",
        "norm_relu_backward",
        "relu_signs",
        "gate",
    ),
)
_HALF_TOLERANCE = 0.03


def _random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def primitive(options: Options, name: str) -> Case:
    batch, channels = (1, 8) if options.small else (16, 192)
    x, grad = _random(2, batch, 32, 32, channels, dtype=DTYPE)
    y, logit, plain = (
        _random(batch, 32, 17, 2 * channels, dtype=DTYPE),
        _random(),
        backends.primitives("torch", x, True),
    )
    weight = _random(2 * channels, 3, 3, 2 * channels + 1).permute(0, 3, 1, 2) / 50
    convolution = (weight, _random(32, 17), Window(dilation=2, rolled=True))
    norm = Norm._make((*_random(4, channels).abs(), 1e-5))
    arguments: dict[str, tuple[Any, ...]] = {
        "spectrum_and_range": (x, DTYPE, 1.0),
        "skip_clip": (y, x, plain.spectrum_and_range(x, DTYPE, 1)[1], logit, 1.0, True),
        "skip_clip_backward": (grad, x, logit, True),
        "input_gradient": (y, grad, x, _random(batch, 2), logit),
        "convolve": (y, *convolution, False),
        "convolve_backward": (y.flip(1), y, *convolution, True, True),
        "batch_norm_relu": (x, norm.weight, norm.bias, 1e-5, grad),
        "norm_relu_backward": (grad, x, norm, True),
        "relu_signs": (x, grad),
        "gate": (grad, plain.relu_signs(x, None)[1]),
    }
    args = arguments[name]

    def path(backend: str) -> Tensor:
        return tree_leaves(getattr(backends.primitives(backend, x, True), name)(*args))[0]

    touched = [t for t in tree_leaves((args, getattr(plain, name)(*args))) if isinstance(t, Tensor)]
    products = {"convolve": 1, "convolve_backward": 2}.get(name, 0)
    return Case(
        {b: graphed(functools.partial(path, b)) for b in ("torch", *KERNELS)},
        _HALF_TOLERANCE,
        flops=products * 2 * y.numel() * 18 * channels,
        bytes=sum(t.nbytes for t in touched),
    )


def _both_ways(module: nn.Module, inputs: list[Tensor], precision: str) -> Callable[[], Tensor]:
    leaves = [t for t in (*inputs, *module.parameters()) if t.requires_grad]
    seeds: list[Tensor] = []

    def path() -> Tensor:
        with autocast(DEVICE, precision):
            outputs = tree_leaves(module(*inputs))
        if not seeds:
            seeds.extend(torch.randn_like(out) for out in outputs)
        torch.autograd.grad(outputs, leaves, seeds)
        return outputs[-1].detach()

    return path


def _module_case(
    options: Options, module: nn.Module, inputs: list[Tensor], hidden: bool, tolerance: float
) -> Case:
    """Forward and backward. `hidden` inputs are activations: they have a gradient and are half."""

    def prepared(
        precision: str, layout: torch.memory_format
    ) -> tuple[nn.Module, list[Tensor], str]:
        dtype = getattr(torch, precision) if hidden else torch.float32
        own = [t.to(dtype, memory_format=layout).detach().requires_grad_(hidden) for t in inputs]
        return copy.deepcopy(module).to(DEVICE, memory_format=layout), own, precision  # type: ignore[call-overload]

    published = on("reference", _both_ways(*prepared("float32", torch.contiguous_format)))
    paths = {"published": published}
    for mode in ("eager", *options.modes):
        stock, *rest = prepared(HALF, torch.channels_last)
        if mode != "eager":
            stock.compile(mode=mode, dynamic=False)
        paths[f"stock {mode}"] = graphed(on("reference", _both_ways(stock, *rest)))  # type: ignore[arg-type]
    for backend in OURS:
        paths[backend] = graphed(on(backend, _both_ways(*prepared(HALF, torch.channels_last))))
    return Case(
        paths, tolerance, counted=on("torch", _both_ways(*prepared(HALF, torch.channels_last)))
    )


def unit(options: Options, batch: int, height: int, width: int, kernel: int = 3) -> Case:
    channels = 8 if options.small else 192
    module, x = (
        uf.UnbiasedFourierUnit(channels, (height, width), kernel),
        _random(batch, channels, height, width),
    )
    case = _module_case(options, module, [x.relu()], True, _HALF_TOLERANCE)
    case.bytes = 4 * x.numel() * DTYPE.itemsize + 3 * sum(p.nbytes for p in module.parameters())
    return case


def block(options: Options, batch: int) -> Case:
    width = 4 if options.small else 64
    inputs = [_random(batch, n * width, 32, 32).relu() for n in (2, 6)]
    return _module_case(
        options, uf.create_model(width=width, blocks=1).blocks[0], inputs, True, _HALF_TOLERANCE
    )


def photos(batch: int, size: int) -> tuple[Tensor, Tensor]:
    """Real pixels, each image rolled its own way, and a box hole."""
    picture = torch.tensor(skimage.data.astronaut(), device=DEVICE).permute(2, 0, 1) / 255
    tiled = picture.repeat(1, size // 512 + 1, size // 512 + 1)
    image = torch.stack(
        [tiled.roll((37 * i, 91 * i), (1, 2))[:, :size, :size] for i in range(batch)]
    )
    mask = torch.zeros_like(image[:, :1])
    mask[:, :, size // 4 : size * 2 // 3, size // 3 : size * 3 // 4] = 1
    return image, mask


def generator(options: Options, batch: int, size: int) -> Case:
    model = uf.create_model(
        "uffc", size=size, **({"width": 4, "blocks": 1} if options.small else {})
    )
    return _module_case(options, model, list(photos(batch, size)), False, 0.1)


def aggregation(options: Options, batch: int, size: int) -> Case:
    """FAR's prior attention, forward and backward, both in the same precision."""
    x = _random(batch, 8 if options.small else 512, size // 8, size // 8, dtype=DTYPE)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    attention, seed = _random(batch, 256, 256).mul(3).softmax(2), torch.randn_like(x)

    def path() -> Tensor:
        out = ops.aggregate(x, attention)
        torch.autograd.grad(out, x, seed)
        return out.detach()

    paths = {"literal": graphed(on("reference", path)), "torch": graphed(on("torch", path))}
    return Case(paths, _HALF_TOLERANCE, bytes=4 * x.nbytes, counted=on("torch", path))


def loader(options: Options, folder: Path | None, masks: str) -> Case:
    """A hundred 256 px crops with masks, on one core."""
    scratch = tempfile.TemporaryDirectory()
    if folder is None:
        folder = Path(scratch.name)
        Image.fromarray(skimage.data.astronaut()[:321, :481]).save(folder / "a.jpg", quality=95)
    count, steps = 2 if options.small else 100, itertools.count()
    batches = PhotoBatches(
        Files(folder, find_images(folder)), masks, Augmentation(), lambda _: 256, count, 0
    )

    def path() -> Tensor:
        assert scratch  # kept alive by this closure
        return batches[next(steps)][0].image[0]  # type: ignore[union-attr]

    return Case({"loader": path}, 0)

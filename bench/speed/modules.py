"""Cases for the primitives, the unit, a block, the generator, the aggregation and the loader."""

import copy
import functools
import itertools
import pathlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import skimage.data
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import uffc_fast as uf
from bench.speed import agreement, stock
from bench.speed.case import (
    DEVICE,
    GPU,
    KERNELS,
    OURS,
    PUBLISHED,
    STOCK,
    Case,
    Options,
    Path,
    Shape,
    Tensors,
    on,
    stateless,
)
from uffc_fast import ops
from uffc_fast.data.batches import PhotoBatches
from uffc_fast.data.crops import Augmentation
from uffc_fast.data.folder import Files, find_images
from uffc_fast.hardware import autocast
from uffc_fast.models.blocks import FourierBlock
from uffc_fast.models.generator import Generator
from uffc_fast.models.priors import Priors
from uffc_fast.ops import backends
from uffc_fast.ops.backends.protocol import Epilogue, Geometry, NormParams
from uffc_fast.ops.backends.torch.epilogue import pack_signs
from uffc_fast.ops.constants import constant

PRIMITIVES = (
    "spectrum_and_range",
    "skip_clip",
    "skip_clip_backward",
    "spectrum_and_skip_backward",
    "convolve",
    "convolve_pair",
    "convolve_backward",
    "linear",
    "linear_gelu",
    "linear_backward",
    "batch_norm_relu",
    "norm_relu_backward",
    "convolve_with_signs",
    "convolve_with_norm",
    "difference",
    "gate",
)
_BRANCH_GAIN = 0.1
# Gradients are scaled as for this many pixels, so that their sums stay within float16.
_SEED_PIXELS = 2**14


def _random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def _arguments(name: str, shape: Shape, channels: int, dtype: torch.dtype) -> tuple[Any, ...]:
    batch, height, width = shape
    x, grad = _random(2, batch, height, width, channels, dtype=dtype)
    # Small enough that nothing is clipped, where rounding would decide which results are NaN.
    y, grad_y = _random(2, batch, height, width // 2 + 1, 2 * channels, dtype=dtype) / 4
    logit, plain = _random(), backends.primitives(x, "torch")
    weight = _random(2 * channels, 3, 3, 2 * channels + 1).permute(0, 3, 1, 2) / 50
    convolution = (weight, _random(height, width // 2 + 1), Geometry(dilation=2, rolled=True))
    gain, bias, mean, var = _random(4, channels)
    pointwise = _random(channels, channels, 1, 1).to(dtype) / channels
    tokens, other_tokens, dense = x.flatten(0, 2), grad.flatten(0, 2), pointwise[:, :, 0, 0]
    to_both, to_first = (
        constant(_random(outputs, 3, 3, channels, dtype=dtype).permute(0, 3, 1, 2) / 50)
        for outputs in (2 * channels, channels)
    )
    clear_of_the_kink = Epilogue(addend=8 * grad.sign() + grad, relu=True)
    norm = NormParams(weight=gain, bias=bias, mean=mean, var=var.abs() + 0.5, eps=1e-5)
    arguments: dict[str, tuple[Any, ...]] = {
        "spectrum_and_range": (x, dtype, 1.0),
        "skip_clip": (y, x, plain.spectrum_and_range(x, dtype, 1)[1], logit, 1.0, True),
        "skip_clip_backward": (grad, grad + x, logit, True),
        "spectrum_and_skip_backward": (y, grad, x, _random(batch, 2), logit),
        "convolve": (y, *convolution),
        "convolve_pair": (x, to_both, grad, to_first, Geometry(), Epilogue(bias, relu=True)),
        "convolve_backward": (grad_y, y, *convolution, Epilogue(gate=y)),
        "linear": (tokens, dense, bias.to(dtype), other_tokens),
        "linear_gelu": (tokens, dense, bias.to(dtype), True),
        "linear_backward": (tokens, dense, other_tokens),
        "batch_norm_relu": (x, norm.weight, norm.bias, norm.eps, grad),
        "norm_relu_backward": (grad, x, norm, True),
        "convolve_with_signs": (x, pointwise, Geometry(), clear_of_the_kink),
        "convolve_with_norm": (x, pointwise, Geometry(), Epilogue(), gain, bias, norm.eps, grad),
        "difference": (x, grad),
        "gate": (grad, pack_signs(x.relu())),
    }
    return arguments[name]


def primitive(options: Options, shape: Shape, name: str) -> Case:
    """One primitive, whose yardstick is the `torch` back end."""
    channels = 8 if options.small else options.channels
    given = _arguments(name, shape, channels, options.dtype)

    def compute(backend: str, arguments: tuple[Any, ...] = given) -> Tensors:
        results = getattr(backends.primitives(arguments[0], backend), name)(*arguments)
        return {f"result {i}": t for i, t in enumerate(tree_leaves(results)) if t is not None}

    def exact() -> Tensors:
        wide = tree_map_only(Tensor, lambda t: t.float() if t.is_floating_point() else t, given)
        return compute("torch", tree_map_only(torch.dtype, lambda _: torch.float32, wide))

    def path(backend: str) -> Path:
        return stateless(functools.partial(compute, backend))

    products = {"convolve": 1, "convolve_backward": 2}.get(name, 0)
    return Case(
        paths={backend: functools.partial(path, backend) for backend in ("torch", *KERNELS)},
        exact=exact,
        rounded=lambda: [compute("torch")],
        flops=products * 2 * given[0].numel() * 18 * channels,
        bytes=sum(
            t.nbytes for t in tree_leaves((given, compute("torch"))) if isinstance(t, Tensor)
        ),
    )


@torch.no_grad()
def tamed(network: nn.Module) -> None:
    """Give random weights the manners of trained ones. Time does not depend on the values.

    At full gain a stack of random blocks amplifies rounding until no result can be judged; and
    FAR's scales start at zero, where its priors would go unchecked.
    """
    for module in network.modules():
        if isinstance(module, FourierBlock):
            module.second.local_norm.weight.fill_(_BRANCH_GAIN)
            module.second.global_norm.weight.fill_(_BRANCH_GAIN)
        elif isinstance(module, Priors):
            for scales in module.parameters(recurse=False):
                scales.fill_(_BRANCH_GAIN)


class _BothWays:
    """Forward and backward through a copy of a module: every output and every gradient."""

    def __init__(
        self,
        module: nn.Module,
        inputs: Sequence[Tensor],
        seeds: Sequence[Tensor],
        precision: str,
        layout: torch.memory_format,
        compiler: stock.Compiler,
    ) -> None:
        self.module = copy.deepcopy(module).to(DEVICE, memory_format=layout)  # type: ignore[call-overload]
        self._precision, self._seeds = precision, list(seeds)
        if isinstance(self.module, Generator):  # it takes pixels, which have no gradient
            self._forward = stock.compile_generator(self.module, compiler).__call__
            self._inputs = list(inputs)
        else:
            self._forward, dtype = compiler(self.module.forward), getattr(torch, precision)
            self._inputs = [
                x.to(dtype, memory_format=layout, copy=True).requires_grad_() for x in inputs
            ]
        leaves = {f"input {i}": x for i, x in enumerate(self._inputs) if x.requires_grad}
        leaves |= dict(self.module.named_parameters())
        self._leaves = {f"gradient of {name}": leaf for name, leaf in leaves.items()}

    def __call__(self) -> Tensors:
        with autocast(DEVICE, self._precision):
            outputs = tree_leaves(self._forward(*self._inputs))
        for i, out in enumerate(outputs):  # on the first call only
            if (self._seeds[i].dtype, self._seeds[i].stride()) != (out.dtype, out.stride()):
                self._seeds[i] = out.new_empty_strided(out.shape, out.stride()).copy_(
                    self._seeds[i]
                )
        grads = torch.autograd.grad(outputs, list(self._leaves.values()), self._seeds)
        results = {f"output {i}": out.detach() for i, out in enumerate(outputs)}
        return results | dict(zip(self._leaves, grads, strict=True))


def _seed(like: Tensor, dtype: torch.dtype) -> Tensor:
    """An output's gradient. Part follows the input, as a loss's does: noise alone would cancel."""
    seed = (like - like.mean()) / like.std() + torch.randn_like(like)
    return (seed * min(1, _SEED_PIXELS / like[:, 0].numel())).to(dtype)


def _module_case(
    options: Options, module: nn.Module, inputs: Sequence[Tensor], ours: Sequence[str] = OURS
) -> Case:
    tamed(module)
    shaped_like_outputs = inputs[:1] if isinstance(module, Generator) else inputs
    seeds = [_seed(x.float(), options.dtype) for x in shaped_like_outputs]

    def tuned(compiler: stock.Compiler = stock.eager) -> _BothWays:
        return _BothWays(module, inputs, seeds, options.precision, torch.channels_last, compiler)

    def published() -> Path:
        plain = _BothWays(module, inputs, seeds, "float32", torch.contiguous_format, stock.eager)
        return stateless(on("reference", plain), graphs=False)

    def path(backend: str, compiler: stock.Compiler = stock.eager, graphs: bool = GPU) -> Path:
        return stateless(on(backend, tuned(compiler)), graphs)

    def rounded() -> Iterator[Tensors]:
        run = tuned()
        return agreement.draws(on("reference", run), run.module.parameters(), options.precision)

    paths: dict[str, Callable[[], Path]] = {PUBLISHED: published}
    paths[f"{STOCK}eager"] = functools.partial(path, "reference")
    paths |= {backend: functools.partial(path, backend) for backend in ours}
    for name, compiler in options.compilers().items():
        paths[name] = functools.partial(path, "reference", compiler)
    return Case(
        paths=paths,
        exact=lambda: published().results(),
        rounded=rounded,
        counted=functools.partial(path, "torch", graphs=False),
    )


def _activation(options: Options, shape: Shape, channels: int) -> Tensor:
    return _random(shape.batch, channels, shape.height, shape.width, dtype=options.dtype).relu()


def unit(options: Options, shape: Shape, kernel: int = 3) -> Case:
    """The unbiased unit, forward and backward, on planes of `shape`."""
    channels = 8 if options.small else options.channels
    module = uf.UnbiasedFourierUnit(
        channels, (shape.height, shape.width), kernel, keep_layout=False
    )
    x = _activation(options, shape, channels)
    case = _module_case(options, module, [x])
    case.bytes = 4 * x.nbytes + 3 * sum(p.nbytes for p in module.parameters())
    return case


def block(options: Options, shape: Shape) -> Case:
    """One residual block, forward and backward, on planes of `shape`."""
    width = 4 if options.small else 64
    model = uf.create_model(width=width, blocks=1, position_size=(shape.height, shape.width))
    inputs = [_activation(options, shape, streams * width) for streams in (2, 6)]
    return _module_case(options, model.blocks[0], inputs)


def photos(batch: int, size: int, width: int | None = None) -> tuple[Tensor, Tensor]:
    """Real pixels, each image rolled its own way, and a box hole. Square, unless given `width`."""
    height, width = size, width or size
    picture = torch.tensor(skimage.data.astronaut(), device=DEVICE).permute(2, 0, 1) / 255
    tiled = picture.repeat(1, height // 512 + 1, width // 512 + 1)
    image = torch.stack(
        [tiled.roll((37 * i, 91 * i), (1, 2))[:, :height, :width] for i in range(batch)]
    )
    mask = torch.zeros_like(image[:, :1])
    mask[:, :, height // 4 : height * 2 // 3, width // 3 : width * 3 // 4] = 1
    return image, mask


def generator(options: Options, shape: Shape) -> Case:
    """The whole generator, forward and backward, on images of `shape`."""
    toy = {"width": 4, "blocks": 1} if options.small else {}
    model = uf.create_model("uffc", size=max(shape.height, shape.width), **toy)
    return _module_case(options, model, photos(*shape))


class _Aggregation(nn.Module):
    def __init__(self, batch: int) -> None:
        super().__init__()
        self.attention = nn.Buffer(torch.randn(batch, 256, 256).mul(3).softmax(2))

    def forward(self, x: Tensor) -> Tensor:
        return ops.aggregate(x, self.attention)


def aggregation(options: Options, shape: Shape) -> Case:
    """FAR's prior attention on the bottleneck, whose sides are multiples of 32."""
    x = _activation(options, shape, 8 if options.small else 512)
    case = _module_case(options, _Aggregation(shape.batch), [x], ours=["torch"])
    case.bytes = 4 * x.nbytes
    return case


def loader(options: Options, shape: Shape, masks: str, folder: pathlib.Path | None) -> Case:
    """A batch of square crops with masks, on one core. There is nothing to compare it with."""
    scratch = tempfile.TemporaryDirectory()
    if folder is None:
        folder = pathlib.Path(scratch.name)
        Image.fromarray(skimage.data.astronaut()[:321, :481]).save(folder / "a.jpg", quality=95)
    files, steps = Files(folder, find_images(folder)), itertools.count()
    batches = PhotoBatches(files, masks, Augmentation(), lambda _: shape.height, shape.batch, 0)

    def call() -> object:
        assert scratch  # kept alive by this closure
        return batches[next(steps)]

    path = Path(call, results=dict, graphs=False)
    return Case(paths={"loader": lambda: path}, exact=dict, rounded=list)

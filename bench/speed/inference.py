"""The case for big-lama on a whole frame, from a picture on the host to a picture on the host."""

import copy
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

import uffc_fast as uf
from bench.speed import agreement, runtimes, stock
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
from uffc_fast.errors import InputError
from uffc_fast.graphs import Graphed
from uffc_fast.hardware import autocast
from uffc_fast.inference.guard import Complete
from uffc_fast.inference.runner import Runner
from uffc_fast.models.generator import Generator
from uffc_fast.weights.lama import to_lama


@torch.no_grad()
def _big_lama(image: Tensor, mask: Tensor, small: bool) -> Generator:
    """Random weights, with BatchNorm settled so that the output depends on the input."""
    model = uf.create_model("big-lama", **({"width": 4, "blocks": 2} if small else {}))
    tamed(model)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with uf.use_backend("reference"):
        model.to(DEVICE).train()(image, mask)
    return model.eval()


def _spandrel(model: Generator) -> Complete:
    from spandrel.architectures.LaMa import LaMa

    peer = LaMa(in_nc=4)
    peer.load_state_dict({k.replace("generator.", "model."): t for k, t in to_lama(model).items()})
    peer.to(DEVICE).eval()
    return lambda image, mask: torch.where(mask > 0, peer(image, mask), image)


def _has_spandrel() -> bool:
    try:
        import spandrel  # noqa: F401
    except ImportError:
        return False
    return True


def inference(options: Options, shape: Shape) -> Case:
    """big-lama on one picture. Raises `InputError` if `shape`'s batch is not 1."""
    if shape.batch != 1:
        raise InputError(f"inference takes one picture at a time, not {shape.batch}")
    images, masks = photos(*shape)
    model = _big_lama(images, masks, options.small)
    image, hole = images[0].cpu(), masks[0, 0].cpu() > 0

    def path(backend: str, fill: Callable[[], Tensor], graphs: bool) -> Path:
        call = on(backend, fill)

        def results() -> Tensors:
            picture = call()
            inside = picture[:, hole]
            colour = inside.mean(dim=1, keepdim=True)
            # Apart, so that a flat hole of the right colour is wholly wrong in its detail.
            return {
                "the hole's colour": colour,
                "the hole's detail": inside - colour,
                "changed known pixels": (picture != image)[:, ~hole].sum(),
            }

        return Path(call, results, graphs=graphs)

    def theirs(complete: Complete, precision: str, graphs: bool) -> Path:
        def forward(image: Tensor, hole: Tensor, _: None = None) -> Tensor:
            with torch.no_grad(), autocast(DEVICE, precision):
                return complete(image[None], hole[None, None].float())[0]

        run = Graphed(forward) if graphs else forward
        return path("reference", lambda: run(image.to(DEVICE), hole.to(DEVICE)).cpu(), graphs)

    def published() -> Path:
        plain = copy.deepcopy(model).to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return theirs(plain.complete, "float32", graphs=False)

    def stock_path(compiler: stock.Compiler, graphs: bool = GPU) -> Path:
        twin = stock.stock_generator(model, options.precision, compiler)
        return theirs(twin.complete, options.precision, graphs)

    def runtime_path(make: Callable[[], Complete]) -> Path:
        return theirs(make(), "float32", graphs=False)

    def our_path(backend: str) -> Path:
        runner = Runner(model, options.precision, pack=True)
        return path(backend, functools.partial(runner, image, hole), GPU)

    paths: dict[str, Callable[[], Path]] = {PUBLISHED: published}
    if not options.small and _has_spandrel():
        paths["spandrel"] = lambda: theirs(_spandrel(model), "float32", graphs=False)
    if not (options.small or GPU):
        for name, make in runtimes.peers(model, *shape[1:], options.precision).items():
            paths[name] = functools.partial(runtime_path, make)
    paths[f"{STOCK}eager"] = functools.partial(stock_path, stock.eager)
    paths |= {backend: functools.partial(our_path, backend) for backend in OURS}
    for name, compiler in options.compilers().items():
        paths[name] = functools.partial(stock_path, compiler)
    return Case(
        paths=paths,
        exact=lambda: published().results(),
        rounded=lambda: agreement.draws(
            lambda: stock_path(stock.eager, graphs=False).results(),
            model.parameters(),
            options.precision,
        ),
        counted=functools.partial(stock_path, stock.eager, graphs=False),
    )

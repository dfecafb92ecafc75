"""The unit's launches and traffic, and the bytes saved for the backward pass. It needs no GPU.

    python -m bench.counts

They are counted as `bench.cost` counts, on its stand-in for an RTX 3060.
"""

import argparse
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import uffc_fast as uf
from bench.cost.cards import CARDS
from bench.cost.device import DEVICE, standing_in
from bench.cost.recorder import recording
from bench.cost.tables import markdown
from uffc_fast.hardware import autocast
from uffc_fast.losses import perceptual
from uffc_fast.models.resnet import FrozenResNet, resnet50_shapes

MIB = 2**20
COLUMNS = (
    ("reference", "float32"),
    ("torch", "bfloat16"),
    ("triton", "bfloat16"),
    ("cuda", "bfloat16"),
)
_CARD = CARDS["3060"]


def _features(batch: int, channels: int, precision: str) -> Tensor:
    """The unit's input for 256 px images."""
    x = torch.empty(batch, 32, 32, channels, dtype=getattr(torch, precision), device=DEVICE)
    return x.permute(0, 3, 1, 2).requires_grad_()


def unit_launches(
    backend: str, precision: str, batch: int, channels: int = 192
) -> dict[str, float]:
    """The unit's launches each way, and its traffic, for a `batch` of 256 px images."""
    with DEVICE:
        unit = uf.UnbiasedFourierUnit(channels, keep_layout=False)  # as in the generator
        x = _features(batch, channels, precision)
    with standing_in(_CARD), recording(backend) as recorder:
        with autocast(DEVICE, precision):
            out = unit(x)
        forward = len(recorder.rows)
        torch.autograd.grad(out, (x, *unit.parameters()), x.detach())
    return {
        "forward": forward,
        "backward": len(recorder.rows) - forward,
        "MiB moved an image": sum(row.bytes for row in recorder.rows) / batch / MIB,
    }


def saved(call: Callable[[], object], module: nn.Module, backend: str, precision: str) -> float:
    """MiB of distinct storages that the backward pass keeps, the module's own aside."""
    storages = {}

    def pack(tensor: Tensor) -> Tensor:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with (
        standing_in(_CARD),
        recording(backend),
        autocast(DEVICE, precision),
        torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t),
    ):
        call()
    own = {id(t.untyped_storage()) for t in module.state_dict().values()}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in own) / MIB


def saved_by(part: str, backend: str, precision: str) -> float:
    """For one image of 256 px."""
    image = torch.empty(1, 3, 256, 256, device=DEVICE)
    if part == "unit":
        with DEVICE:
            unit = uf.UnbiasedFourierUnit(192)
        return saved(lambda: unit(_features(1, 192, precision)), unit, backend, precision)
    if part == "generator":
        with DEVICE:
            model, mask = uf.create_model("uffc"), torch.empty_like(image[:, :1])
        return saved(lambda: model.predict(image, mask), model, backend, precision)
    with DEVICE:
        network = FrozenResNet(resnet50_shapes()).to(getattr(torch, precision))
    y = torch.empty_like(image).requires_grad_()
    return saved(lambda: perceptual.resnet(y, image, network), network, backend, precision)


def column(backend: str, precision: str) -> dict[str, str]:
    """One back end's figures, written as the manual states them."""
    unit = unit_launches(backend, precision, batch=16)
    return {
        "the unit's launches, forward + backward": f"{unit['forward']} + {unit['backward']}",
        "MiB that the unit moves, at batch 16": f"{unit['MiB moved an image']:.1f}",
        "MiB saved for backward by the unit": f"{saved_by('unit', backend, precision):.1f}",
        "by the generator": f"{saved_by('generator', backend, precision):.0f}",
        "by the frozen ResNet": f"{saved_by('resnet', backend, precision):.0f}",
    }


def table() -> str:
    """The manual's table, in Markdown."""
    columns = [column(backend, precision) for backend, precision in COLUMNS]
    header = [f"`{backend}`, {precision}" for backend, precision in COLUMNS]
    rows = [[name, *(figures[name] for figures in columns)] for name in columns[0]]
    return markdown(["For one 256 px image", *header], rows)


def main(argv: Sequence[str] | None = None) -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(
        prog="python -m bench.counts",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.parse_args(argv)
    print(table())


if __name__ == "__main__":
    main()

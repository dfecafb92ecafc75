"""What needs no GPU: launches, bytes moved, and bytes saved for the backward pass.

    python -m bench.counts

A launch is a Triton kernel or an ATen operation that touches memory; an FFT is one. Bytes moved
are the sizes of each launch's tensors, read or written once.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import uffc_fast as uf
from uffc_fast.hardware import autocast
from uffc_fast.losses import perceptual
from uffc_fast.models.resnet import FrozenResNet, resnet50_shapes
from uffc_fast.ops import backends

MIB = 2**20
CPU = torch.device("cpu")


class Launches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = self.bytes = 0

    def add(self, *operands: Any) -> None:
        self.count += 1
        self.bytes += sum(t.nbytes for t in tree_leaves(operands) if isinstance(t, Tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or "empty" in func.__name__ or "_unsafe_view" in func.__name__):
            self.add(args, result)
        return result


@contextlib.contextmanager
def _counting(backend: str) -> Iterator[Launches]:
    """Triton's kernels are counted, not run."""
    import triton
    from triton.runtime.interpreter import InterpretedFunction

    launches = Launches()

    def launch(_: Any, *args: Any, grid: tuple[int, ...], **__: Any) -> None:
        if all(grid):
            launches.add(args)

    with (
        mock.patch.object(triton.JITFunction, "run", launch),
        mock.patch.object(InterpretedFunction, "run", launch),
        mock.patch.object(backends, "obstacle", return_value=None),
        uf.use_backend(backend),
        launches,
    ):
        yield launches
    backends._load.cache_clear()


def unit_launches(
    backend: str, precision: str, batch: int, channels: int = 192
) -> dict[str, float]:
    unit = uf.UnbiasedFourierUnit(channels)
    x = torch.randn(batch, 32, 32, channels).to(getattr(torch, precision)).permute(0, 3, 1, 2)
    x.requires_grad_()
    with _counting(backend) as launches:
        with autocast(CPU, precision):
            out = unit(x)
        forward = launches.count
        torch.autograd.grad(out, (x, *unit.parameters()), x.detach())
    return {
        "forward": forward,
        "backward": launches.count - forward,
        "MiB moved an image": launches.bytes / batch / MIB,
    }


class _WithoutArithmetic(TorchDispatchMode):
    """Convolutions give zeros: sizes are all that is wanted, and most CPUs are slow in bfloat16."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.convolution.default:
            return func(*args, **(kwargs or {}))
        like = func(*(a.to("meta") if isinstance(a, Tensor) else a for a in args))
        return torch.zeros_like(like, device=CPU, memory_format=torch.channels_last)


def saved(call: Callable[[], Any], module: nn.Module, backend: str, precision: str) -> float:
    """MiB of distinct storages that the backward pass keeps, the module's own aside."""
    storages = {}

    def pack(tensor: Tensor) -> Tensor:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with (
        uf.use_backend(backend),
        autocast(CPU, precision),
        torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t),
        _WithoutArithmetic(),
    ):
        call()
    own = {id(t.untyped_storage()) for t in module.state_dict().values()}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in own) / MIB


def saved_by(part: str, backend: str, precision: str) -> float:
    """For one image of 256 px."""
    image, dtype = torch.rand(1, 3, 256, 256), getattr(torch, precision)
    if part == "unit":
        unit, x = (
            uf.UnbiasedFourierUnit(192),
            torch.randn(1, 192, 32, 32, dtype=dtype, requires_grad=True),
        )
        return saved(lambda: unit(x), unit, backend, precision)
    if part == "generator":
        model = uf.create_model("uffc")
        return saved(lambda: model.predict(image, image[:, :1].round()), model, backend, precision)
    network = FrozenResNet(resnet50_shapes()).to(dtype)
    y = torch.rand_like(image).requires_grad_()
    return saved(lambda: perceptual.resnet(y, image, network), network, backend, precision)


def main() -> None:
    os.environ["TRITON_INTERPRET"] = "0"
    for backend, precision in (
        ("reference", "float32"),
        ("torch", "bfloat16"),
        ("triton", "bfloat16"),
    ):
        record: dict[str, Any] = {"back end": backend, "precision": precision}
        record |= {f"unit, batch {b}": unit_launches(backend, precision, b) for b in (1, 16)}
        if backend != "triton":  # which keeps the same tensors as `torch`
            record["MiB saved"] = {
                p: saved_by(p, backend, precision) for p in ("unit", "generator", "resnet")
            }
        print(json.dumps(record))


if __name__ == "__main__":
    main()

"""Noting every launch: ATen's operations, Triton's kernels and the extension's.

It knows nothing of the primitives, so a new kernel is counted with no change here. A kernel's
traffic is every tensor that it is passed, so a Triton kernel that both reads and writes one should
take it as two arguments. Only a kernel that multiplies needs a line, in `_PRODUCTS` or `_flops`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import uffc_fast as uf
from bench.cost.aten import launches_of
from bench.cost.device import laid_out
from bench.cost.launches import Launches, tensors, traffic
from bench.cost.parts import Parts
from uffc_fast.ops import backends
from uffc_fast.ops.backends import availability

# FLOPs from a product's first two tensors and its result.
_PRODUCTS: dict[str, Callable[[Tensor, Tensor, Tensor], int]] = {
    "gather_product": lambda x, packed, out: (
        2 * min(x[..., 0].numel(), out[..., 0].numel()) * packed.numel()
    ),
    "weight_product": lambda grad, x, partials: 2 * grad[..., 0].numel() * partials[0].numel(),
}


def _flops(name: str, keywords: dict[str, Any]) -> int:
    """Of the Triton kernels whose keywords say how much they multiply; otherwise 0."""
    if name == "_linear_product":
        return 2 * keywords["tokens"] * keywords["weight"].numel()
    if (table := keywords.get("table")) is None:
        return 0
    products, _, side = table.shape  # a Fourier pass has one for real values, or three for complex
    return keywords["planes"].numel() * side * (2 if products == 1 else products)


class Recorder(TorchDispatchMode):
    """While it is in force, `rows` gathers every launch with the part that it belongs to."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[Launches] = []
        self._parts = Parts()
        self._kernels: list[tuple[str, int]] = []  # names and rows of those with no FLOPs yet

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def add(self, rows: Iterable[Launches]) -> None:
        self.rows += [row._replace(part=self._parts.now(row.part or None)) for row in rows]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            if "enter" in func.__name__:
                self._parts.ranges.append(args[0])
            else:
                self._parts.ranges.pop()
            return func(*args, **kwargs)
        # One that returns nothing only changes values, and meta tensors have none.
        result = laid_out(func, args, func(*args, **kwargs)) if func._schema.returns else None
        found = launches_of(func, args, kwargs, result)
        if not found:
            self._parts.now()  # a view has an autograd node too
        self.add(found)
        return result

    def kernel(self, name: str, *arguments: object, flops: int = 0) -> None:
        if not flops:
            self._kernels.append((name, len(self.rows)))
        self.add([Launches(traffic(arguments), flops=flops)])

    def multiplying(self, name: str, product: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`product`, whose multiplying kernel is given the arithmetic."""

        @functools.wraps(product)
        def call(*args: object, **kwargs: object) -> Tensor:
            result = product(*args, **kwargs)
            first, second = tensors(args, kwargs)[:2]
            kernel, index = next(k for k in reversed(self._kernels) if "product" in k[0])
            self._kernels.remove((kernel, index))
            self.rows[index] = self.rows[index]._replace(
                flops=_PRODUCTS[name](first, second, result), float32=first.element_size() > 2
            )
            return result

        return call

    def check(self) -> None:
        if missed := {name for name, _ in self._kernels if "product" in name}:
            raise RuntimeError(f"no arithmetic is counted for {missed}: add it to _PRODUCTS")


class _Extension:
    """Stands in for the built extension. A launch has the tensors whose addresses were taken."""

    Problem = SimpleNamespace

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.addressed: dict[int, Tensor] = {}

    def __getattr__(self, name: str) -> Callable[..., None]:
        def launch(*_: object) -> None:
            self._recorder.kernel(name, list(self.addressed.values()))
            self.addressed.clear()

        return launch


def _address(tensor: Tensor, extension: _Extension) -> int:
    extension.addressed[id(tensor)] = tensor
    return 0


def _unrecorded(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(*args: object) -> Tensor:
        with _disable_current_modes():
            return function(*args)

    return call


@contextlib.contextmanager
def _kernels_noted(recorder: Recorder) -> Iterator[None]:
    import triton
    from triton.runtime.interpreter import InterpretedFunction

    from uffc_fast.kernels import stem, tables
    from uffc_fast.kernels.extension import ExtensionProducts
    from uffc_fast.kernels.products import TritonProducts

    def run(kernel: Any, *args: object, grid: Any, **kwargs: Any) -> None:
        if callable(grid) or all(grid):  # an empty grid only compiles
            name = kernel.fn.__name__
            recorder.kernel(name, args, kwargs, flops=_flops(name, kwargs))

    extension = _Extension(recorder)
    patches: list[contextlib.AbstractContextManager[Any]] = [
        mock.patch.object(triton.JITFunction, "run", run),
        mock.patch.object(InterpretedFunction, "run", run),
        mock.patch.object(torch.Tensor, "data_ptr", functools.partialmethod(_address, extension)),
        mock.patch.object(availability, "extension", lambda: extension),
        mock.patch.object(availability, "why_unavailable", lambda *_: None),
    ]
    for owner in (TritonProducts, ExtensionProducts):
        for name in _PRODUCTS:
            counted = recorder.multiplying(name, getattr(owner, name))
            patches.append(mock.patch.object(owner, name, counted))
    counted = recorder.multiplying("gather_product", stem.stem_product)
    patches.append(mock.patch.object(stem, "stem_product", counted))
    for name in ("for_rows", "for_columns"):  # made once for a size, so in no step but the first
        unseen = _unrecorded(getattr(tables, name))
        patches.append(mock.patch.object(tables, name, unseen))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        availability.load.cache_clear()
        stack.callback(availability.load.cache_clear)
        yield


@contextlib.contextmanager
def recording(backend: str) -> Iterator[Recorder]:
    """Count what the enclosed code launches on `backend`. Use it inside `standing_in`."""
    recorder = Recorder()
    with contextlib.ExitStack() as stack:
        if backend in backends.KERNEL_BACKENDS:
            stack.enter_context(_kernels_noted(recorder))
        stack.enter_context(uf.use_backend(backend))
        yield stack.enter_context(recorder)
    recorder.check()

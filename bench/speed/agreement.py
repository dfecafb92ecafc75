"""Whether a path's results are right: its error against float32, beside stock PyTorch's own.

No constant can serve as a tolerance. Rounding flips ReLUs, deep networks amplify that, some true
gradients are zero and others are sums of terms that cancel. So stock runs several times in the
precision under test, its weights nudged by one rounding so that each run rounds differently, and
each tensor is allowed a multiple of the worst error that stock made on it.

In bfloat16 that error reaches a quarter of a deep network's gradient. It points nowhere in
particular, though, so the part that lies along the true result is judged apart, and more strictly:
that is where a gradient that is dropped, doubled or reversed shows.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from bench.speed.case import DEVICE, Tensors
from uffc_fast.ops.tensors import allows_tf32

_DRAWS = 8
_FACTOR = 3
# The error of a few numbers is a matter of luck, where that of many is nearly constant.
_FEW, _FACTOR_FOR_FEW = 16, 6


def rounding(precision: str) -> float:
    """The relative size of one rounding."""
    if precision != "float32":
        return torch.finfo(getattr(torch, precision)).eps / 2
    if allows_tf32(torch.empty(0, device=DEVICE)):
        return rounding("float16")  # the same ten bits
    # Well above float32's own, so that any ReLU which that can flip is flipped in some draw.
    return 2.0**-16


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Inside, float32 convolutions do not use tf32."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


def draws(
    results: Callable[[], Tensors], weights: Iterable[Tensor], precision: str
) -> Iterator[Tensors]:
    """`results` as they are, and then with the float32 `weights` nudged. Those are put back."""
    pairs = [(weight.detach(), weight.detach().clone()) for weight in weights]
    size, generator = rounding(precision), torch.Generator(DEVICE).manual_seed(0)
    yield results()
    try:
        for _ in range(_DRAWS - 1 if pairs else 0):
            for weight, original in pairs:
                nudge = torch.empty_like(weight).uniform_(1 - size, 1 + size, generator=generator)
                torch.mul(original, nudge, out=weight)
            yield results()
    finally:
        for weight, original in pairs:
            weight.copy_(original)


class Finding(NamedTuple):
    """Errors are RMS, as a share of the float32 result's RMS, or absolute where that is zero."""

    tensor: str
    error: float
    stock_error: float
    limit: float

    @property
    def excess(self) -> float:
        """Above 1, the tensor is wrong."""
        if not (math.isfinite(self.error) and math.isfinite(self.limit)):
            return math.inf
        return self.error / self.limit if self.limit else math.inf if self.error else 0.0


class _Error(NamedTuple):
    whole: float = 0.0
    along: float = 0.0  # the part of it that lies along the exact result


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x))


class Yardstick:
    """The error that each of a case's tensors is allowed, from float32's and stock's results."""

    def __init__(self, exact: Tensors, rounded: Iterable[Tensors], precision: str) -> None:
        self._exact = {name: tensor.float() for name, tensor in exact.items()}
        self._sizes = {name: _norm(tensor) for name, tensor in self._exact.items()}
        self._stock = dict.fromkeys(exact, _Error())
        for results in rounded:
            for name, worst in self._stock.items():
                self._stock[name] = _Error._make(map(max, worst, self._error(name, results)))
        self._limits = dict.fromkeys(exact, _Error())  # integers must be equal
        for name, tensor in exact.items():
            if tensor.is_floating_point():
                self._limits[name] = self._limit(name, rounding(precision))

    def __len__(self) -> int:
        return len(self._exact)

    def _limit(self, name: str, one_rounding: float) -> _Error:
        noise = max(self._stock[name].whole, one_rounding * self._sizes[name])
        if self._exact[name].numel() < _FEW:
            return _Error(whole=_FACTOR_FOR_FEW * noise, along=_FACTOR_FOR_FEW * noise)
        along = max(self._stock[name].along, one_rounding * self._sizes[name])
        return _Error(whole=_FACTOR * noise, along=max(_FACTOR_FOR_FEW * along, noise))

    def _error(self, name: str, results: Tensors) -> _Error:
        """Infinite for a result that is missing, misshapen or not finite."""
        exact, size = self._exact[name], self._sizes[name]
        if name in results and results[name].shape == exact.shape:
            difference = results[name].float() - exact
            if math.isfinite(whole := _norm(difference)):
                along = float(difference.mul_(exact).sum()) / size if size else 0.0
                return _Error(whole, abs(along))
        return _Error(math.inf, math.inf)

    def _finding(self, name: str, results: Tensors) -> Finding:
        size = self._sizes[name] or math.sqrt(self._exact[name].numel())
        both = zip(
            (name, f"scale of {name}"),
            self._error(name, results),
            self._stock[name],
            self._limits[name],
            strict=True,
        )
        whole, along = (
            Finding(label, error / size, stock / size, limit / size)
            for label, error, stock, limit in both
        )
        return along if whole.excess <= 1 and along.excess > whole.excess else whole

    def findings(self, results: Tensors) -> list[Finding]:
        """One for each tensor, the worst first."""
        found = [self._finding(name, results) for name in self._exact]
        return sorted(found, key=lambda finding: finding.excess, reverse=True)

    def blind_spots(self) -> list[str]:
        """The tensors on which stock is so far out that zeros would pass.

        A gradient that is truly zero, as that of a bias before BatchNorm, is one of them.
        """
        return [name for name, size in self._sizes.items() if 0 < size <= min(self._limits[name])]

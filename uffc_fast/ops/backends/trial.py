"""Trying the implementations of one call side by side: which agree with `torch`, and how fast.

A trial takes no more of the device's memory than the call itself. The expected results wait on the
host, and are compared a piece at a time.
"""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from uffc_fast.hardware import is_out_of_memory
from uffc_fast.ops.backends.call import Call
from uffc_fast.ops.backends.torch import TORCH
from uffc_fast.ops.backends.torch.epilogue import pack_signs
from uffc_fast.ops.tensors import allows_tf32

DISAGREED = "disagreed"

# A kernel must be this much faster, so that timing noise does not pick the slower one.
_MARGIN = 0.97
# Relative RMS distance allowed between two correct results: a few roundings of each type.
_TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}
_PIECE = 1 << 21  # elements compared at once
_REPEATS, _ROUNDS = 3, 3
_HEAD_START = 1 << 20  # clock cycles, about half a millisecond
_LONGEST_HEAD_START = 1 << 26


@dataclass
class Outcome:
    """Each implementation's seconds or, if it cannot be used, its fault."""

    seconds: dict[str, float] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)

    @property
    def winner(self) -> str:
        """The fastest, if it is clearly faster than `torch`."""
        fastest = min(self.seconds, key=self.seconds.__getitem__)
        return fastest if self.seconds[fastest] < _MARGIN * self.seconds["torch"] else "torch"

    def describe(self) -> str:
        """Every time and fault, in one line."""
        times = [f"{name} {seconds * 1e6:.0f} us" for name, seconds in self.seconds.items()]
        return "; ".join(times + [f"{name} {fault}" for name, fault in self.faults.items()])


def device_seconds(call: Callable[[], object], device: torch.device) -> float:
    """The time that a card spends on `call`, without the time that Python takes to launch it.

    The card is made to spin until all the launches are queued, and so runs them back to back, as a
    CUDA graph would. On a CPU this is the wall clock.
    """
    if device.type != "cuda":
        begin = time.perf_counter()
        call()
        return time.perf_counter() - begin
    head_start, samples = _HEAD_START, list[float]()
    with torch.cuda.device(device):
        while len(samples) < _ROUNDS:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(head_start)
            start.record()
            for _ in range(_REPEATS):
                call()
            end.record()
            card_waited = start.query()
            end.synchronize()
            if card_waited and head_start < _LONGEST_HEAD_START:
                head_start *= 4
            else:
                samples.append(start.elapsed_time(end) / 1000 / _REPEATS)
    return min(samples)


def _tensors(result: Tensor | tuple[Tensor | None, ...]) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [tensor for tensor in result if tensor is not None]


def _pieces(ours: Tensor, expected: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for a, b in zip(ours.flatten().split(_PIECE), expected.flatten().split(_PIECE), strict=True):
        yield a, b.to(a.device)


def _agrees(ours: Tensor, expected: Tensor, tolerance: float) -> bool:
    if (ours.shape, ours.dtype) != (expected.shape, expected.dtype):
        return False
    strays, clipped, error, size = torch.zeros(4, dtype=torch.float64, device=ours.device)
    for a, b in _pieces(ours, expected):
        strays += (a.isnan() != b.isnan()).sum()
        clipped += b.isnan().sum()
        error += (a.double() - b).square_().nansum()
        size += b.double().square().nansum()
    # NaN marks a clipped element, and rounding may move a few across the bound.
    few_strays = strays <= torch.minimum(clipped, 2 + clipped // 20)
    return bool(few_strays and error <= tolerance**2 * size)


def _are_signs_of(signs: Tensor, image: Tensor) -> bool:
    """They cannot be compared with `torch`'s, since rounding moves some values across zero."""
    if signs.numel() * 8 != image.numel():
        return False
    pieces = zip(signs.split(_PIECE), image.flatten().split(8 * _PIECE), strict=True)
    return all(torch.equal(bits, pack_signs(values)) for bits, values in pieces)


def _proves_something(results: list[Tensor]) -> bool:
    """Zeros agree with too much, and an overflow with too little."""
    first, *others = results
    ordinary = all(piece.isfinite().all() for piece in first.flatten().split(_PIECE))
    return ordinary and bool(first.any()) and not any(t.isinf().any() for t in others)


def _tolerance(call: Call, expected: list[Tensor]) -> float:
    types = [t.dtype for t in (*call.arguments.values(), *expected) if isinstance(t, Tensor)]
    if allows_tf32(call.first):
        types.append(torch.float16)  # the same ten bits
    return max(_TOLERANCE.get(dtype, 0) for dtype in types)


def trial(call: Call, kernels: Mapping[str, object]) -> Outcome | None:
    """Make `call` on `torch` and on each of `kernels`, which are back ends by name.

    Returns:
        Their times and faults; None if the call's values would prove nothing.

    Raises:
        RuntimeError: the device ran out of memory, which is no kernel's fault.
    """
    results = _tensors(call.on(TORCH))
    if not _proves_something(results):
        return None
    results = [tensor.cpu() for tensor in results]
    tolerance = _tolerance(call, results)

    def agrees(backend: object) -> bool:
        found = _tensors(call.on(backend))
        return all(
            _agrees(ours, expected, tolerance)
            if expected.is_floating_point()
            else _are_signs_of(ours, image=found[0])
            for ours, expected in zip(found, results, strict=True)
        )

    def seconds(backend: object) -> float:
        return device_seconds(functools.partial(call.on, backend), call.first.device)

    outcome = Outcome({"torch": seconds(TORCH)})
    for name, backend in kernels.items():
        try:
            if agrees(backend):
                outcome.seconds[name] = seconds(backend)
            else:
                outcome.faults[name] = DISAGREED
        except Exception as error:  # whatever stops a kernel, `torch` serves
            if is_out_of_memory(error):
                raise
            outcome.faults[name] = f"failed: {str(error).strip()[-200:]}"
    return outcome

"""The `auto` back end: each primitive goes to whichever implementation won on this card.

A trial runs the call's own arguments through `torch` and through every kernel back end. A kernel
wins if it agrees and is faster. Verdicts are kept on disk for each kind of call.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from uffc_fast.files import atomic_write
from uffc_fast.ops.primitives import Primitives, Window, allows_tf32
from uffc_fast.ops.torch_primitives import TORCH

# Calls that inference makes on `torch` before it pays for importing Triton and for trials: five
# pictures with big-lama, thirty with `tiny`.
PATIENCE = 2000
# A kernel must be this much faster, so that timing noise does not pick the slower one.
_MARGIN = 0.97
# Relative RMS distance allowed between two correct results: a few roundings of each type.
_TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}


class Verdicts:
    """A JSON file that maps each kind of call to its winner and the reason."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.known = self._read()

    @classmethod
    def of(cls, device: torch.device) -> "Verdicts":
        """The verdicts for this card, these library versions and this very kernel code."""
        package = Path(__file__).parents[1]
        versions = [d.version for d in importlib.metadata.distributions(name="triton")]
        digest = hashlib.sha256(
            repr((torch.cuda.get_device_name(device), torch.__version__, versions)).encode()
        )
        for pattern in ("kernels/*.py", "ops/*.py", "_cuda*"):
            for source in sorted(package.glob(pattern)):
                digest.update(source.read_bytes())
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return cls(cache / "uffc-fast" / f"verdicts-{digest.hexdigest()[:16]}.json")

    def _read(self) -> dict[str, list[str]]:
        try:
            return dict(json.loads(self.path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def record(self, kind: str, winner: str, reason: str) -> None:
        self.known = {**self._read(), **self.known, kind: [winner, reason]}
        with contextlib.suppress(OSError), atomic_write(self.path) as temporary:
            temporary.write_text(json.dumps(self.known, indent=1))


def _kind(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """What selects a kernel's code, and the size to within a factor of four."""
    kind: list[Any] = [name, args[0].numel().bit_length() // 2, allows_tf32(args[0])]
    kind.append(args[0].shape[-1])
    for arg in args:
        if isinstance(arg, Tensor):
            kind.append(arg.dtype)
        elif isinstance(arg, Window):
            kind.append((*arg, *args[1 if name == "convolve" else 2].shape))
        elif arg is None or isinstance(arg, bool | torch.dtype):
            kind.append(arg)
    return tuple(kind)


def _tensors(result: Any) -> list[Tensor]:
    return [t for t in (result if isinstance(result, tuple) else (result,)) if t is not None]


def _agrees(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    if not ours.is_floating_point():
        return torch.equal(ours, theirs)
    # NaN marks a clipped element, and rounding may move a few across the bound.
    strays = int(torch.count_nonzero(ours.isnan() != theirs.isnan()))
    if strays > int(torch.count_nonzero(theirs.isnan())) // 20:
        return False
    error = torch.linalg.vector_norm((ours - theirs).nan_to_num_(0), dtype=torch.float32)
    size = torch.linalg.vector_norm(theirs.nan_to_num(0), dtype=torch.float32)
    return bool(error <= tolerance * size)


def _telling(result: Tensor) -> bool:
    """Whether agreement with this result would prove anything."""
    return bool(result.isfinite().all() and result.any())


def _seconds(call: Callable[[], Any], device: torch.device) -> float:
    def once() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(4):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / 4

    return min(once() for _ in range(3))


class Auto:
    """Stands in for `Primitives`."""

    def __init__(
        self, candidates: Callable[[], dict[str, Primitives]], verdicts: Verdicts, training: bool
    ) -> None:
        self._candidates = functools.cache(candidates)
        self._verdicts = verdicts
        self._patience = 0 if training else PATIENCE
        self._chosen: dict[tuple[Any, ...], Primitives] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, name)

    def _call(self, name: str, *args: Any) -> Any:
        kind = _kind(name, args)
        chosen = self._chosen.get(kind) or self._choose(kind, name, args)
        return getattr(chosen, name)(*args)

    def _choose(self, kind: tuple[Any, ...], name: str, args: tuple[Any, ...]) -> Primitives:
        self._patience -= 1
        capturing = args[0].is_cuda and torch.cuda.is_current_stream_capturing()
        if capturing or self._patience >= 0:
            return TORCH
        label = " ".join(map(str, kind)).replace("torch.", "")
        if self._candidates() and label not in self._verdicts.known:
            try:
                verdict = self._trial(name, args)
            except torch.OutOfMemoryError:
                return self._chosen.setdefault(kind, TORCH)
            if verdict is None:
                return TORCH
            self._verdicts.record(label, *verdict)
        winner = self._verdicts.known.get(label, ["torch"])[0]
        return self._chosen.setdefault(kind, self._candidates().get(winner, TORCH))

    def _trial(self, name: str, args: tuple[Any, ...]) -> tuple[str, str] | None:
        baseline = functools.partial(getattr(TORCH, name), *args)
        expected, device = _tensors(baseline()), args[0].device
        if not _telling(expected[0]):
            return None
        types = [t.dtype for t in (*args, *expected) if isinstance(t, Tensor)]
        types += [torch.float16] if allows_tf32(args[0]) else []  # the same ten bits
        tolerance = max(_TOLERANCE.get(dtype, 0) for dtype in types)
        seconds = {"torch": _seconds(baseline, device)}
        winner, notes = "torch", []
        for backend, candidate in self._candidates().items():
            call = functools.partial(getattr(candidate, name), *args)
            try:
                pairs = zip(_tensors(call()), expected, strict=True)
                if not all(_agrees(ours, theirs, tolerance) for ours, theirs in pairs):
                    notes.append(f"{backend} disagreed")
                    continue
                seconds[backend] = _seconds(call, device)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # whatever stops a kernel, `torch` serves
                notes.append(f"{backend} failed: {str(error).strip()[-200:]}")
                continue
            if seconds[backend] < _MARGIN * seconds[winner]:
                winner = backend
        return winner, "; ".join([f"{k} {v * 1e6:.0f} us" for k, v in seconds.items()] + notes)

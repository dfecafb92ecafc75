"""Running a model in float16, for as long as that gives the pictures that float32 would."""

import logging
import math
from collections.abc import Callable, Hashable
from contextlib import nullcontext

from torch import Tensor

from uffc_fast.ops import backends

_log = logging.getLogger("uffc_fast")

Complete = Callable[[Tensor, Tensor], Tensor]  # from images and their masks to the filled images

LEAST_DECIBELS = 50.0


def _decibels(rough: Tensor, exact: Tensor, mask: Tensor) -> float:
    """The PSNR inside the holes of the worst image of a batch; -inf if one is not finite."""
    squares = (rough - exact).square().mean(1, keepdim=True) * mask
    error = float((squares.sum((1, 2, 3)) / mask.sum((1, 2, 3)).clamp_min(1)).max())
    return -10 * math.log10(max(error, 1e-30)) if math.isfinite(error) else -math.inf


class Guarded:
    """`half` once it has come within `LEAST_DECIBELS` of `full`, and `full` until then.

    The first picture takes `full` alone, so that a job of one pays nothing. Each new scale of
    picture is compared, as is each new choice of kernels. One poor comparison ends `half` for good.
    """

    def __init__(self, full: Complete, half: Complete) -> None:
        self._full = full
        self._half: Complete | None = half
        self._has_run = False
        self._passed: set[Hashable] = set()

    def _seldom(self, image: Tensor, mask: Tensor) -> Tensor:
        """`full`, for which it is not worth compiling and trying kernels."""
        with backends.use_backend("torch") if backends.current() == "auto" else nullcontext():
            return self._full(image, mask)

    def __call__(self, image: Tensor, mask: Tensor) -> Tensor:
        """The filled images. Those that overflow in `half` are done again in `full`."""
        half, has_run, self._has_run = self._half, self._has_run, True
        if half is None or not has_run:
            return self._full(image, mask)
        rough = half(image, mask)
        conditions = (backends.kernel_key(), mask.numel().bit_length() // 2)
        if conditions in self._passed:
            return rough if rough.isfinite().all() else self._seldom(image, mask)
        exact = self._seldom(image, mask)
        if (decibels := _decibels(rough, exact, mask)) < LEAST_DECIBELS:
            _log.info("Staying in float32: float16 came within only %.0f dB of it.", decibels)
            self._half = None
        elif mask.any():
            self._passed.add(conditions)
        return exact

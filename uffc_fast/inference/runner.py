"""Running a generator on pictures of any size."""

import threading
from typing import get_args

import torch
from torch import Tensor

from uffc_fast.errors import InputError
from uffc_fast.graphs import Graphed
from uffc_fast.hardware import Precision, autocast, fastest_precision
from uffc_fast.inference.guard import Complete, Guarded
from uffc_fast.inference.packing import can_pack, packed
from uffc_fast.models.generator import Generator
from uffc_fast.models.layers import evaluating
from uffc_fast.models.padding import mirrored

# Pictures of one size before its graph is captured, which costs about as much as three more.
_GRAPH_PATIENCE = 4


def choose_precision(model: Generator, device: torch.device, asked: str | None) -> str:
    """The precision to run `model` in on `device`: the one `asked` for, if any.

    By default it is the one that it was trained in, or float32 where that one would be slow. Raises
    `InputError` if `asked` names no precision.
    """
    if asked is None:
        trained = model.config.precision
        native = trained == fastest_precision(device) or (
            trained == "float16" and device.type == "cuda"
        )
        return trained if native else "float32"
    if asked not in get_args(Precision):
        raise InputError(
            f"precision must be one of {', '.join(get_args(Precision))}, not {asked!r}"
        )
    return asked


def _gains_by_float16(like: Tensor) -> bool:
    """Whether weights such as `like` are float32, on a card with tensor cores."""
    return (
        like.is_cuda and like.dtype == torch.float32 and fastest_precision(like.device) != "float32"
    )


class _InPrecision:
    """`Generator.complete` in one precision, and on a card as a graph."""

    def __init__(self, model: Generator, precision: str, pack: bool) -> None:
        self._precision = precision
        self.model = packed(model, getattr(torch, precision)) if pack else evaluating(model)
        self._graph_lock = threading.Lock()  # a graph has one set of inputs and outputs
        self._graphed = None
        if next(model.parameters()).is_cuda and can_pack(model):  # a replay would call no hook
            self._graphed = Graphed(self._complete, _GRAPH_PATIENCE)

    def _complete(self, image: Tensor, mask: Tensor, _: None = None) -> Tensor:
        with autocast(image.device, self._precision):
            return self.model.complete(image, mask)

    def __call__(self, image: Tensor, mask: Tensor) -> Tensor:
        if self._graphed is None:
            return self._complete(image, mask)
        with self._graph_lock:
            return self._graphed(image, mask)


class Runner:
    """A `by_model.Network`."""

    def __init__(self, model: Generator, precision: str | None = None, pack: bool = False) -> None:
        """With `pack` it runs a faster copy, which no longer follows `model`'s weights.

        On a card that copy takes float16, under guard, unless it has been given a `precision` or
        was trained in the card's bfloat16.
        """
        self._like = like = next(model.parameters()).new_empty(0)
        self.precision = choose_precision(model, like.device, precision)
        pack = pack and can_pack(model)
        guarded = (
            pack and precision is None and self.precision != "bfloat16" and _gains_by_float16(like)
        )
        if guarded:
            self.precision = "float32"
        plain = _InPrecision(model, self.precision, pack)
        self.model = plain.model
        self._complete: Complete = plain
        if guarded:
            self._complete = Guarded(plain, _InPrecision(model, "float16", pack))

    def __call__(self, image: Tensor, hole: Tensor) -> Tensor:
        """Fill boolean `hole` [H, W] in `image` [3, H, W], or a batch of each.

        The result is float32, on the CPU. Raises `InputError` if the model's output is not finite.
        """
        # The host only copies: its threads can take longer to wake than a card takes in all.
        device, dtype = self._like.device, self._like.dtype
        height, width = hole.shape[-2:]
        padded = mirrored(image.to(device).to(dtype).reshape(-1, 3, height, width))
        mask = mirrored(hole.to(device).to(dtype).reshape(-1, 1, height, width))
        with torch.no_grad(), torch.cuda.device(padded.device if padded.is_cuda else -1):
            result = self._complete(padded, mask)[:, :, :height, :width].float()
        if not result.isfinite().all():
            raise InputError(f"the model's output is not finite in {self.precision}")
        return result.cpu().view(image.shape)

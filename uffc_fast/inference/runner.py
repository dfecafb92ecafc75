"""Running a generator on one picture of any size."""

import threading
from typing import get_args

import torch
from torch import Tensor

from uffc_fast.errors import InputError
from uffc_fast.graphs import Graphed
from uffc_fast.hardware import Precision, autocast, fastest_precision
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


class Runner:
    """A `windows.Fill`."""

    def __init__(self, model: Generator, precision: str | None = None, pack: bool = False) -> None:
        """With `pack` it runs a faster copy, which no longer follows `model`'s weights."""
        self._like = next(model.parameters()).new_empty(0)
        self.precision = choose_precision(model, self._like.device, precision)
        self.model = evaluating(model)
        if pack and can_pack(model):
            self.model = packed(model, getattr(torch, self.precision))
        self._graph_lock = threading.Lock()  # a graph has one set of inputs and outputs
        self._graphed = None
        if self._like.is_cuda and can_pack(model):  # a replay would call no hook
            self._graphed = Graphed(self._complete, _GRAPH_PATIENCE)

    def _complete(self, image: Tensor, mask: Tensor, _: None = None) -> Tensor:
        with autocast(image.device, self.precision):
            return self.model.complete(image, mask)

    def __call__(self, image: Tensor, hole: Tensor) -> Tensor:
        """Fill boolean `hole` [H, W] in `image` [3, H, W]; the result is float32, on the CPU.

        Raises `InputError` if the model's output is not finite.
        """
        # The host only copies: its threads can take longer to wake than a card takes in all.
        device, dtype = self._like.device, self._like.dtype
        padded = mirrored(image[None].to(device).to(dtype))
        mask = mirrored(hole[None, None].to(device).to(dtype))
        with torch.no_grad(), torch.cuda.device(padded.device if padded.is_cuda else -1):
            if self._graphed is None:
                result = self._complete(padded, mask)
            else:
                with self._graph_lock:
                    result = self._graphed(padded, mask)
        result = result[0, :, : hole.shape[0], : hole.shape[1]].float()
        if not result.isfinite().all():
            raise InputError(f"the model's output is not finite in {self.precision}")
        return result.cpu()

"""A whole inpainter as TorchScript, for any size and device, that needs only PyTorch."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from uffc_fast.console import working
from uffc_fast.export import archives
from uffc_fast.export.whole import Whole
from uffc_fast.models.generator import Generator
from uffc_fast.ops import reference, use_backend
from uffc_fast.weights.pickles import RECORD
from uffc_fast.weights.state_dicts import architecture


class _TraceableFourier(reference.Fourier):
    """With no branch on the width or the device, which a trace would fix."""

    def image(self, spectrum: Tensor, height: int, width: int) -> Tensor:
        bins = torch.complex(spectrum[:, 0::2], spectrum[:, 1::2])
        rows = torch.fft.ifft(bins, dim=2, norm="ortho")
        # The CPU takes the first and the Nyquist column as real, and cuFFT needs them to be.
        column = torch.arange(spectrum.shape[3], device=spectrum.device)
        is_paired = (column > 0) & (2 * column < width)
        return torch.fft.irfft(torch.complex(rows.real, rows.imag * is_paired), width, norm="ortho")


def _follow_the_image(graph: Any) -> None:
    """A trace names the CPU wherever a tensor is made. Name the device of its image instead."""
    torch._C._jit_pass_inline(graph)
    _module, image, _mask = graph.inputs()
    device = graph.prependNode(graph.create("prim::device", [image])).output()
    device.setType(torch._C.DeviceObjType.get())
    for node in graph.findAllNodes("prim::Constant"):
        if node.output().type() == device.type():
            node.output().replaceAllUsesWith(device)


def write(model: Generator, path: Path) -> None:
    """Write a module that is called with an image and a mask. `model` is not changed."""
    whole = Whole(model, _TraceableFourier())
    with (
        working("Exporting"),
        use_backend("torch"),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),  # of the checks on sizes, which a trace drops
    ):
        traced = torch.jit.trace(whole, whole.example(), check_trace=False)
        _follow_the_image(traced.graph)
        with path.open("wb") as file:  # PyTorch takes only names that are UTF-8
            torch.jit.save(traced, file, {RECORD: json.dumps(architecture(model.config))})
    archives.mark(path)

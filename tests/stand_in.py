"""Stand-ins for a card, so that the branches which need one run anywhere."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from uffc_fast import graphs
from uffc_fast.training.memory import allocator

GIB = 2**30
CARD = torch.device("cuda", 0)


class Card:
    """The allocator's account of a card. All sizes are in GiB."""

    def __init__(self, monkeypatch, total, free, cached=0.0, tensors=0.0, fraction=1.0):
        self.total, self.fraction, self.maps_memory = total, fraction, True
        self.settings = {"expandable_segments": False, "PYTORCH_CUDA_ALLOC_CONF": ""}
        answers = {
            "empty_cache": lambda: None,
            "mem_get_info": lambda _: (free * GIB, total * GIB),
            "memory_allocated": lambda _: tensors * GIB,
            "memory_reserved": lambda _: (tensors + cached) * GIB,
            "get_per_process_memory_fraction": lambda _: self.fraction,
            "set_per_process_memory_fraction": lambda share, _: setattr(self, "fraction", share),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        for name in allocator._SETTINGS:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(allocator, "_allocator_settings", lambda: dict(self.settings))
        monkeypatch.setattr(allocator, "_configure", self.configure)
        monkeypatch.setattr(allocator, "_expands", lambda _: self.maps_memory)

    def configure(self, text):
        self.settings["PYTORCH_CUDA_ALLOC_CONF"] = text
        if "expandable_segments" in text:
            self.settings["expandable_segments"] = "expandable_segments:True" in text

    @property
    def cap(self):
        return self.fraction * self.total


class Recorder:
    """Like a graph, it sees only the tensors that it was captured with, and overwrites its result.

    Capturing must change nothing, so the tensors in `state` are put back afterwards.
    """

    def __init__(self, monkeypatch, state=()):
        self.state, self.captures, self.replays, self.failure = state, 0, 0, None
        monkeypatch.setattr(graphs, "Recorder", lambda _: self)

    def record(self, work):
        if self.failure:
            raise self.failure
        self.captures += 1
        before = [tensor.clone() for tensor in self.state]
        result = work()
        for tensor, old in zip(self.state, before, strict=True):
            tensor.copy_(old)

        def replay():
            self.replays += 1
            for static, new in zip(tree_leaves(result), tree_leaves(work()), strict=True):
                if isinstance(static, torch.Tensor):
                    static.copy_(new)

        return replay, result


FULL_CARD = [
    pytest.param(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), id="allocator"),
    pytest.param(RuntimeError("FIND was unable to find an engine to execute this"), id="cuDNN"),
    pytest.param(RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR"), id="cuFFT"),
    pytest.param(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), id="cuBLAS"),
]

"""Several processes under `torchrun`, with one flat all-reduce for each set of tensors.

`DistributedDataParallel` is not used: it gives a wrong gradient when R1 has a backward pass of
its own.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from uffc_fast.hardware import pick_device


def _active() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's number; the leader's is 0."""
    return dist.get_rank() if _active() else 0


def ranks() -> int:
    """How many processes train together."""
    return dist.get_world_size() if _active() else 1


@contextlib.contextmanager
def process_group(device_name: str) -> Iterator[torch.device]:
    """Yield this process's device, inside the process group if `torchrun` started one.

    Raises:
        InputError: the device called `device_name` cannot be used.
    """
    device = pick_device(device_name)
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not _active()
    if device.type == "cuda":
        if several:
            device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    if several:
        nccl = device.type == "cuda" and dist.is_nccl_available()  # which Windows lacks
        dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")
    try:
        yield device
    finally:
        if several:
            dist.destroy_process_group()


@torch.no_grad()
def all_reduce_mean(tensors: Sequence[Tensor]) -> None:
    """Replace each of `tensors`, in place, with its mean over all processes."""
    if ranks() == 1 or not tensors:
        return
    flat = torch.cat([t.reshape(-1) for t in tensors])
    dist.all_reduce(flat.div_(ranks()))
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


class Bucket:
    """One buffer for the gradients of some parameters, at an address that a CUDA graph can keep."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = list(parameters)
        lengths = [-(-p.numel() // 4) * 4 for p in self._parameters]  # fused Adam reads 16 bytes
        self.flat = self._parameters[0].new_zeros(sum(lengths))
        parts = zip(self.flat.split(lengths), self._parameters, strict=True)
        self._views = [part.as_strided(p.shape, p.stride()) for part, p in parts]

    @torch.no_grad()
    def collect(self) -> list[bool]:
        """Move the gradients in, and return which parameters had one."""
        has_grad = [p.grad is not None for p in self._parameters]
        if grads := [p.grad for p in self._parameters if p.grad is not None]:
            torch._foreach_copy_(list(itertools.compress(self._views, has_grad)), grads)
        for parameter in self._parameters:
            parameter.grad = None
        return has_grad

    @torch.no_grad()
    def all_reduce_mean(self, has_grad: list[bool]) -> None:
        """Give the parameters that `collect` named their gradients' mean over all processes."""
        if any(has_grad):
            dist.all_reduce(self.flat.div_(ranks()))
        for parameter, view, has_one in zip(self._parameters, self._views, has_grad, strict=True):
            parameter.grad = view if has_one else None


def all_reduce_max(number: float) -> float:
    """The largest `number` of any process, agreed on the host so that no GPU is waited for."""
    if ranks() == 1:
        return number
    agreed = torch.tensor(number, dtype=torch.float64)
    dist.all_reduce(agreed, dist.ReduceOp.MAX)
    return agreed.item()


def barrier() -> None:
    """Wait for all processes, on the host."""
    all_reduce_max(0)

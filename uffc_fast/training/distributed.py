"""Several processes under `torchrun`, with one flat all-reduce for each set of tensors.

`DistributedDataParallel` is not used: it gives a wrong gradient when R1 has a backward pass of
its own.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from uffc_fast.hardware import pick_device


def _active() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _active() else 0


def ranks() -> int:
    return dist.get_world_size() if _active() else 1


@contextlib.contextmanager
def joined(device_name: str) -> Iterator[torch.device]:
    """This process's device, inside the process group if `torchrun` started one."""
    device = pick_device(device_name)
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not _active()
    if device.type == "cuda":
        if several:
            device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    if several:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        if several:
            dist.destroy_process_group()


@torch.no_grad()
def average(tensors: Sequence[Tensor]) -> None:
    if ranks() == 1 or not tensors:
        return
    flat = torch.cat([t.reshape(-1) for t in tensors])
    dist.all_reduce(flat.div_(ranks()))
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def largest(number: float) -> float:
    """The maximum over all processes, agreed on the host so that no GPU is waited for."""
    if ranks() == 1:
        return number
    agreed = torch.tensor(number, dtype=torch.float64)
    dist.all_reduce(agreed, dist.ReduceOp.MAX)
    return agreed.item()

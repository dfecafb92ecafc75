"""Each unit under DistributedDataParallel, in two processes that meet in the folder given."""

import copy
import sys
import warnings

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import uffc_fast as uf

UNITS = (uf.FourierUnit, uf.UnbiasedFourierUnit)


def run(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
    warnings.filterwarnings("error", "Grad strides")
    for kind in UNITS:
        torch.manual_seed(0)
        alone, batches = kind(3, 3), torch.randn(2, 2, 3, 8, 8)
        shared = DistributedDataParallel(copy.deepcopy(alone))
        for _ in range(2):  # an unused parameter shows only in the second
            shared(batches[rank]).square().sum().backward()
        for batch in batches:  # twice their mean
            alone(batch).square().sum().backward()
        for ours, expected in zip(shared.parameters(), alone.parameters(), strict=True):
            assert (ours.grad - expected.grad).norm() < 1e-5 * expected.grad.norm()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.compiler.reset()  # DDP imports the compiler; this does it once for both ranks
    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")

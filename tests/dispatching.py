"""Watching which library convolutions run."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Convolutions(TorchDispatchMode):
    """Records the side of every filter, and counts the gradients of weights."""

    def __init__(self):
        super().__init__()
        self.sides, self.weight_gradients = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution.default:
            self.sides.update(args[1].shape[2:])
        elif func is torch.ops.aten.convolution_backward.default:
            self.sides.update(args[2].shape[2:])
            self.weight_gradients += args[-1][1]
        return func(*args, **(kwargs or {}))

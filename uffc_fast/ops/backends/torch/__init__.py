"""The primitives from PyTorch's own operations."""

from uffc_fast.ops.backends.torch.primitives import TorchPrimitives

TORCH = TorchPrimitives()  # for any device

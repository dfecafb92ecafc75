"""Matrix products by oneDNN. `torch.mm` calls MKL, which runs at half speed on AMD's CPUs."""

import torch
from torch import Tensor

from uffc_fast.ops.backends.torch.convolution import AtenGeometry


def is_pointwise(x: Tensor, kernel: Tensor, aten: AtenGeometry) -> bool:
    """Whether a convolution is one `product`. On one thread, or if small, PyTorch gives it MKL."""
    plain = kernel.shape[2:] == (1, 1) and aten.stride == (1, 1)
    return plain and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def product(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
    """a @ b, and any `plus`. A transposed `b` costs nothing, and a transposed `a` a copy."""
    linear = torch.ops.mkldnn._linear_pointwise
    if plus is None:
        return linear.default(a, b.T, None, "none", [], "")
    return linear.binary(a, plus, b.T, None, "add")

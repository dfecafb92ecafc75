"""`products`' two functions, served by the CUDA extension in csrc/."""

from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.kernels.products import Shape, splits


def _aligned(x: Tensor) -> Tensor:
    """`cp.async` moves 16 bytes, so every row must start on a multiple of that."""
    spare = -x.shape[-1] % (16 // x.element_size())
    if spare:
        return F.pad(x, (0, spare))
    return x.clone() if x.data_ptr() % 16 else x


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


class ExtensionProducts:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def _launch(self, entry: str, x: Tensor, shape: Shape, **fields: int) -> None:
        kind = "tf32" if shape.tf32 and x.dtype == torch.float32 else str(x.dtype)[6:]
        problem = self._module.Problem()
        fields |= {
            name: getattr(shape, name) for name in ("batch", "height", "width", "roll", "pad")
        }
        for name, number in (fields | {"x": x.data_ptr(), "k": x.shape[-1]}).items():
            setattr(problem, name, number)
        stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0
        getattr(self._module, entry)(problem, kind, x.device.index or 0, stream)

    def gather_product(
        self,
        x: Tensor,
        packed: Tensor,
        shape: Shape,
        position: Tensor | None = None,
        weight: Tensor | None = None,
        gate: Tensor | None = None,
        relu: bool = False,
        adjoint: bool = False,
    ) -> Tensor:
        n, _, k = packed.shape
        out = x.new_empty(*shape[:3], n)
        x, packed = _aligned(x), _aligned(packed)
        position, weight = (t if t is None else t.float() for t in (position, weight))
        large = shape.takes_large_tiles(-(-shape.positions // 128) * -(-n // 128))
        self._launch(
            "gather_product",
            x,
            shape,
            other=packed.data_ptr(),
            out=out.data_ptr(),
            position=_address(position),
            weight=_address(weight),
            gate=_address(gate),
            n=n,
            true_k=k,
            relu=relu,
            adjoint=adjoint,
            large_tiles=large,
        )
        return out

    def weight_product(self, grad: Tensor, x: Tensor, shape: Shape) -> Tensor:
        n, k = grad.shape[-1], x.shape[-1]
        count = splits(shape, shape.taps * -(-n // 128) * -(-k // 128))
        partials = x.new_empty(count, n, shape.taps, k, dtype=torch.float32)
        grad = _aligned(grad)
        self._launch(
            "weight_product",
            _aligned(x),
            shape,
            other=grad.data_ptr(),
            out=partials.data_ptr(),
            n=n,
            grad_pitch=grad.shape[-1],
            true_k=k,
            splits=count,
        )
        return partials

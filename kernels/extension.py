"""The convolutions' products, served by the CUDA extension in csrc/."""

from collections.abc import Callable
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from uffc_fast.kernels.epilogue import evenly_pitched
from uffc_fast.kernels.problem import Epilogue, Problem

_LARGE, _SMALL = (128, 128), (128, 64)  # tiles, as positions and channels


def _aligned(x: Tensor) -> Tensor:
    """`cp.async` moves 16 bytes, so every row must start on a multiple of that."""
    spare = -x.shape[-1] % (16 // x.element_size())
    if spare:
        return F.pad(x, (0, spare))
    return x.clone() if x.data_ptr() % 16 else x


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _in_pairs(x: Tensor | None, *types: torch.dtype) -> Tensor | None:
    """`x` in one of `types`, or else the first, so that two channels can be loaded at once."""
    if x is None:
        return None
    x = x if x.dtype in types else x.to(types[0])
    odd_start = x.storage_offset() % 2 or any(stride % 2 for stride in x.stride()[:-1])
    misaligned = odd_start and x.shape[-1] % 2 == 0
    return x.clone(memory_format=torch.contiguous_format) if misaligned else x


class ExtensionProducts:
    """`Products` in CUDA, from the built `module`."""

    takes_strides = False

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def _launch(
        self, entry: Callable[..., None], x: Tensor, problem: Problem, **fields: int
    ) -> None:
        """`fields` are those of csrc/problem.h that `x` and `problem` do not give."""
        arguments = self._module.Problem()
        arguments.x = x.data_ptr()
        arguments.k = x.shape[-1]
        for name in ("batch", "height", "width", "roll", "pad", "zero_padded"):
            setattr(arguments, name, getattr(problem, name))
        for name, number in fields.items():
            setattr(arguments, name, number)
        arithmetic = "tf32" if problem.tf32 else str(x.dtype).removeprefix("torch.")
        stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0
        entry(arguments, arithmetic, x.device.index or 0, stream)

    def gather_product(
        self,
        x: Tensor,
        packed: Tensor,
        problem: Problem,
        epilogue: Epilogue,
        *,
        position: Tensor | None = None,
        weight: Tensor | None = None,
        signs: Tensor | None = None,
        adjoint: bool = False,
        runs: Tensor | None = None,
    ) -> Tensor:
        assert runs is None
        outputs, _, inputs = packed.shape
        out = x.new_empty(problem.batch, problem.height, problem.width, outputs)
        # Named, so that the copies live until the launch.
        x, packed = _aligned(x), _aligned(packed)
        bias = _in_pairs(epilogue.bias, torch.float32, x.dtype)
        addend = _in_pairs(evenly_pitched(epilogue.addend), x.dtype)
        residual, gate, gate_bits = _in_pairs(epilogue.residual, x.dtype), None, epilogue.gate
        if gate_bits is not None and gate_bits.is_floating_point():
            gate, gate_bits = _in_pairs(epilogue.gate, x.dtype), None
        if position is not None and weight is not None:
            position, weight = position.float(), weight.float()
        self._launch(
            self._module.gather_product,
            x,
            problem,
            other=packed.data_ptr(),
            out=out.data_ptr(),
            position=_address(position),
            weight=_address(weight),
            bias=_address(bias),
            wide_bias=bias is not None and bias.dtype == torch.float32,
            addend=_address(addend),
            addend_pitch=0 if addend is None else addend.stride(2),
            residual=_address(residual),
            gate=_address(gate),
            gate_bits=_address(gate_bits),
            signs=_address(signs),
            n=outputs,
            true_k=inputs,
            relu=epilogue.relu,
            adjoint=adjoint,
            large_tiles=problem.takes_large_tiles(outputs, _LARGE, _SMALL),
        )
        return out

    def weight_product(self, grad: Tensor, x: Tensor, problem: Problem) -> Tensor:
        outputs, inputs = grad.shape[-1], x.shape[-1]
        _, side = _LARGE
        splits = problem.splits(problem.taps * -(-outputs // side) * -(-inputs // side))
        partials = x.new_empty(splits, outputs, problem.taps, inputs, dtype=torch.float32)
        grad = _aligned(grad)
        self._launch(
            self._module.weight_product,
            _aligned(x),
            problem,
            other=grad.data_ptr(),
            out=partials.data_ptr(),
            n=outputs,
            grad_pitch=grad.shape[-1],
            true_k=inputs,
            splits=splits,
        )
        return partials

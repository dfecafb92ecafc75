"""An `Epilogue` on a tile of results: inside a product, or as a pass after a library's."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from uffc_fast.kernels.launch import device_function, kernel, load_float32, relu, tile
from uffc_fast.kernels.problem import Epilogue

_TILE = 2048  # elements in one program of the pass


@device_function
def store_with_epilogue(
    v: tl.tensor,
    m: tl.tensor,
    first_n: tl.tensor,
    positions: int,
    out: tl.tensor,
    signs: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    N: tl.constexpr,
    ADDEND_PITCH: tl.constexpr,
    RELU: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> tl.tensor:
    """Finish and store `v`: float32 [BM, BN], at positions `m` and channels from `first_n`.

    It returns what it stored.
    """
    row = m.to(tl.int64)[:, None]
    n = first_n + tl.arange(0, BN)[None, :]
    at = row * N + n
    inside = (row < positions) & (n < N)
    byte = first_n // 8 + tl.arange(0, BN // 8)[None, :]
    byte_at = row * (N // 8) + byte
    byte_inside = (row < positions) & (byte < N // 8)
    bit = tl.arange(0, 8)[None, None, :]

    if bias is not None:
        v += load_float32(bias + n, n < N)
    if addend is not None:
        v += load_float32(addend + row * ADDEND_PITCH + n, inside)
    if RELU:
        v = relu(v)
    if residual is not None:
        v += load_float32(residual + at, inside)
    result = v.to(out.dtype.element_ty)
    if signs is not None:
        eights = tl.reshape(result, (BM, BN // 8, 8)).to(tl.float32)
        packed = tl.sum(tl.where(eights <= 0, 0, 1 << bit), 2)
        tl.store(signs + byte_at, packed.to(tl.uint8), byte_inside)
    if gate is not None:
        if gate.dtype.element_ty == tl.uint8:
            packed = tl.load(gate + byte_at, byte_inside, other=0).to(tl.int32)
            shut = tl.reshape((packed[:, :, None] >> bit) & 1, (BM, BN)) == 0
        else:
            shut = load_float32(gate + at, inside) <= 0
        result = tl.where(shut, tl.zeros_like(result), result)
    tl.store(out + at, result, inside)
    return result


@kernel
def _epilogue(
    x: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    signs: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    positions: int,
    N: tl.constexpr,
    ADDEND_PITCH: tl.constexpr,
    RELU: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    m = tl.program_id(0) // ACROSS * BM + tl.arange(0, BM)
    first_n = tl.program_id(0) % ACROSS * BN
    n = first_n + tl.arange(0, BN)[None, :]
    v = load_float32(x + m.to(tl.int64)[:, None] * N + n, (m < positions)[:, None] & (n < N))
    if factor is not None:
        v *= tl.load(factor)
    store_with_epilogue(
        v,
        m,
        first_n,
        positions,
        out,
        signs,
        bias,
        addend,
        residual,
        gate,
        N,
        ADDEND_PITCH,
        RELU,
        BM,
        BN,
    )


def evenly_pitched(image: Tensor | None) -> Tensor | None:
    """`image` with its pixels a fixed distance apart. A slice of channels already has that."""
    if image is None:
        return None
    _, height, width, _ = image.shape
    pitch = image.stride(2)
    return (
        image
        if image.stride() == (height * width * pitch, width * pitch, pitch, 1)
        else image.contiguous()
    )


def arguments(epilogue: Epilogue) -> dict[str, object]:
    """The keywords that `epilogue` gives a kernel that ends in `store_with_epilogue`."""
    addend = evenly_pitched(epilogue.addend)
    return {
        "bias": epilogue.bias,
        "addend": addend,
        "residual": epilogue.residual,
        "gate": epilogue.gate,
        "ADDEND_PITCH": 0 if addend is None else addend.stride(2),
        "RELU": epilogue.relu,
    }


def apply(
    x: Tensor,
    epilogue: Epilogue,
    out: Tensor,
    signs: Tensor | None = None,
    factor: Tensor | None = None,
) -> Tensor:
    """Write `epilogue` of any `factor` times `x` to `out`, which may be `x`, and any `signs`."""
    channels = x.shape[-1]
    positions = x.numel() // channels
    across = tile(channels, 128)
    down = _TILE // across
    _epilogue[(triton.cdiv(positions, down) * triton.cdiv(channels, across),)](
        x=x,
        factor=factor,
        out=out,
        signs=signs,
        positions=positions,
        N=channels,
        BM=down,
        BN=across,
        num_warps=8,
        **arguments(epilogue),
    )
    return out


def apply_(x: Tensor, epilogue: Epilogue) -> Tensor:
    """`apply` in place. An empty `epilogue` launches nothing."""
    return x if epilogue.is_empty else apply(x, epilogue, out=x)

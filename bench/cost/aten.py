"""The launches that an ATen operation makes on a CUDA card.

Most make one, which reads their inputs and writes their outputs. Those listed in `_RULES` are
known to make more, or to do arithmetic that counts. Workspaces that cuDNN and cuFFT use
internally are not seen.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch.utils.flop_counter import conv_flop_count, flop_registry

from bench.cost.launches import Launches, tensors, traffic

aten = torch.ops.aten
Arguments = dict[str, Any]

_NO_LAUNCH = {
    aten._unsafe_view,
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten.resize_,
    aten.set_,
    aten.unsafe_split,
}
# Their first argument is overwritten, or gives only a shape and a type.
_SELF_IS_NOT_READ = {
    aten.copy_,
    aten.fill_,
    aten.zero_,
    aten._foreach_copy_,
    aten._foreach_zero_,
    aten.full_like,
    aten.ones_like,
    aten.zeros_like,
    aten.new_full,
    aten.new_ones,
    aten.new_zeros,
}
_FFT_UNSCALED = 0


def cudnn_layout(x: Tensor, weight: Tensor, *_: object) -> torch.memory_format:
    """A convolution runs channels-last if either operand is."""
    last = torch.channels_last in (suggest_memory_format(x), suggest_memory_format(weight))
    return torch.channels_last if last else torch.contiguous_format


def _copy(x: Tensor) -> Launches:
    return Launches(2 * x.nbytes)


def _copies_into(layout: torch.memory_format, *operands: Tensor) -> list[Launches]:
    return [_copy(t) for t in operands if not t.is_contiguous(memory_format=layout)]


def _product(flops: int, operand: Tensor, *others: object) -> Launches:
    return Launches(traffic(operand, others), flops, float32=operand.element_size() > 2)


def _convolution_flops(given: Arguments, out: Tensor) -> int:
    x, weight = given["input"], given["weight"]
    return conv_flop_count(x.shape, weight.shape, list(out.shape), given["transposed"])


def _convolution(given: Arguments, out: Tensor) -> list[Launches]:
    x, weight, bias = given["input"], given["weight"], given["bias"]
    flops = _convolution_flops(given, out)
    found = [*_copies_into(cudnn_layout(x, weight), x, weight), _product(flops, x, weight, out)]
    if bias is not None:  # PyTorch adds it after cuDNN has run
        found.append(Launches(traffic(out, bias, out)))
    return found


def _convolution_backward(given: Arguments, grads: tuple[Tensor, ...]) -> list[Launches]:
    grad, x, weight = given["grad_output"], given["input"], given["weight"]
    for_input, for_weight, for_bias = given["output_mask"]
    flops = _convolution_flops(given, grad)
    found = _copies_into(cudnn_layout(x, weight), grad, x, weight)
    if for_input:
        found.append(_product(flops, grad, weight, grads[0]))
    if for_weight:
        found.append(_product(flops, grad, x, grads[1]))
    if for_bias:
        found.append(Launches(traffic(grad, grads[2])))
    return found


def _matrix_product(given: Arguments, out: Tensor) -> list[Launches]:
    *addend, left, right = tensors([v for name, v in given.items() if name != "out"])
    return [_product(2 * out.numel() * left.shape[-1], left, right, addend, out)]


def _attention(given: Arguments, result: Any) -> list[Launches]:
    backward = "grad_out_" in given
    operation = (
        aten._scaled_dot_product_efficient_attention_backward
        if backward
        else aten._scaled_dot_product_efficient_attention
    )
    operands = tensors(list(given.values()))
    flops = flop_registry[operation](*operands[: 4 if backward else 3])
    return [_product(flops, *operands, result)]


def _batch_norm(given: Arguments, result: tuple[Tensor, ...]) -> list[Launches]:
    """In training, the statistics take a pass of their own."""
    statistics = [Launches(traffic(given["input"], result[1:]))] if given["training"] else []
    return [*statistics, Launches(traffic(given, result[0]))]


def _batch_norm_backward(given: Arguments, grads: tuple[Tensor, ...]) -> list[Launches]:
    """In training, the input's gradient has to wait for the sums that give the other two."""
    if not given["train"]:
        return [Launches(traffic(given, grads))]
    return [Launches(traffic(given, grads[1:])), Launches(traffic(given, grads[0]))]


def _reflection_pad(given: Arguments, result: Tensor) -> list[Launches]:
    """Its kernels, forward and backward, take only planar tensors."""
    image = given["grad_output" if "grad_output" in given else "self"]
    return [*_copies_into(torch.contiguous_format, image), Launches(traffic(image, result))]


def _has_one_batch_axis(x: Tensor, transformed: list[int]) -> bool:
    """Whether the axes that are not transformed can be viewed as one, as cuFFT needs."""
    axes = [(x.stride(d), x.size(d)) for d in range(x.dim()) if d not in transformed]
    axes = sorted(axis for axis in axes if axis[1] > 1)
    return all(
        stride * size == next_stride
        for (stride, size), (next_stride, _) in itertools.pairwise(axes)
    )


def _fft(given: Arguments, out: Tensor) -> list[Launches]:
    """cuFFT counts as one launch. PyTorch copies before it, and scales after it."""
    x, real_inverse = given["self"], "last_dim_size" in given
    before = [_copy(x)] if real_inverse or not _has_one_batch_axis(x, given["dim"]) else []
    after = [] if given["normalization"] == _FFT_UNSCALED else [_copy(out)]
    return [*before, Launches(traffic(x, out)), *after]


_RULES: dict[Any, Callable[[Arguments, Any], list[Launches]]] = {
    aten.convolution: _convolution,
    aten.convolution_backward: _convolution_backward,
    aten.mm: _matrix_product,
    aten.bmm: _matrix_product,
    aten.addmm: _matrix_product,
    aten.addmm_: _matrix_product,
    aten.baddbmm: _matrix_product,
    aten.baddbmm_: _matrix_product,
    aten._addmm_activation: _matrix_product,
    aten._scaled_dot_product_efficient_attention: _attention,
    aten._scaled_dot_product_efficient_attention_backward: _attention,
    aten.native_batch_norm: _batch_norm,
    aten.native_batch_norm_backward: _batch_norm_backward,
    aten.reflection_pad2d: _reflection_pad,
    aten.reflection_pad2d_backward: _reflection_pad,
    aten._fft_r2c: _fft,
    aten._fft_c2r: _fft,
    aten._fft_c2c: _fft,
}


def launches_of(
    operation: OpOverload, args: tuple[Any, ...], kwargs: Arguments, result: Any
) -> list[Launches]:
    """What a call of `operation` that gave `result` would launch; nothing for a view."""
    packet, schema = operation.overloadpacket, operation._schema
    if operation.is_view or torch.Tag.inplace_view in operation.tags or packet in _NO_LAUNCH:
        return []
    given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
    if packet in _RULES:
        return _RULES[packet](given, result)
    changed = [given.get(a.name) for a in schema.arguments if a.is_write]
    written = tensors(changed) or tensors(result)
    if not any(t.is_meta and t.numel() for t in written):  # nothing, or only the host's memory
        return []
    unread = {a.name for a in schema.arguments if a.is_out}
    unread |= {"self"} if packet in _SELF_IS_NOT_READ else set()
    read = {id(t): t for t in tensors([v for name, v in given.items() if name not in unread])}
    return [Launches(traffic(list(read.values()), written))]

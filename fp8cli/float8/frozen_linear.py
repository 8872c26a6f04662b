"""Frozen linears whose weight exists only in float8, under one scale, so that transposing needs no second rounding.

The Parameter holds the bytes as int8, which `.to(dtype)` leaves alone and models do not mistake for their dtype.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from fp8cli.errors import Fp8Error
from fp8cli.float8.linear import Float8Layer
from fp8cli.float8.linear_gemms import check_sizes, without_padding
from fp8cli.float8.observers import notify_observers
from fp8cli.float8.operands import cast_operands
from fp8cli.float8.scaled_mm import scaled_gemm
from fp8cli.float8.spec import Format, Spec, is_decoding, is_emulated
from fp8cli.hardware.target import gpu_at
from fp8cli.kernels.cast import stacked
from fp8cli.kernels.cast.tensorwise import amax_of, quantized
from fp8cli.kernels.dispatch import kernels_for
from fp8cli.kernels.layouts import Operand, padded, zero_padded
from fp8cli.kernels.lora import weight_only


class StoredWeight:
    """A mixin for a layer whose frozen weight [O, I] is in float8."""

    weight: Any
    bias: Any
    weight_scale: torch.Tensor
    stored_dtype: torch.dtype

    def float8_product(self, x: torch.Tensor) -> torch.Tensor:
        return self._gemm(x, vars(self)["float8"])

    def _gemm(self, x: torch.Tensor, spec: Spec | None) -> torch.Tensor:
        if not x.is_floating_point():
            raise Fp8Error("This model casts its activations to its weights' dtype. Leave out --lora-base fp8.")
        if may_skip_cast(spec) and is_decoding(x) and x.numel():
            return weight_only_linear(x, self.weight.view(self.stored_dtype), self.weight_scale, self.bias)
        flat = x.reshape(-1, x.shape[-1])
        spec = spec if x.numel() else None
        out = _FrozenLinearFunction.apply(flat, self.weight, self.weight_scale, self.stored_dtype, spec)
        return (out if self.bias is None else out + self.bias).view(*x.shape[:-1], out.shape[1])


class StoredLinear(StoredWeight, nn.Linear):
    """Until it is converted, this linear dequantizes its weight and multiplies in high precision."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._gemm(input, None)


class Float8StoredLinear(Float8Layer, StoredLinear):
    plain_class = StoredLinear

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._gemm(input, self.float8)


@functools.cache
def _stored_class(cls: type) -> type:
    """Return the class for a layer once its weight is stored. A converted layer keeps its own `forward`."""
    return type(cls.__name__, (StoredWeight, cls), {}) if issubclass(cls, Float8Layer) else StoredLinear


def store_together(layers: Sequence[nn.Module], dtype: torch.dtype, device: torch.device) -> None:
    """Replace the weights, irreversibly, with views of one stacked float8 matrix on `device`, under one scale."""
    matrices = [layer.get_parameter("weight").detach().to(device) for layer in layers]
    matrices = [x.t() if isinstance(layer, Conv1D) else x for layer, x in zip(layers, matrices, strict=True)]
    amax = torch.stack([amax_of(matrix) for matrix in matrices]).amax()
    parts, scales = zip(*(quantized(matrix, amax, dtype) for matrix in matrices), strict=True)
    stack = torch.cat([part.contiguous().view(torch.int8) for part in parts])
    for layer, part in zip(layers, stack.split_with_sizes([len(part) for part in parts]), strict=True):
        cls: type = type(layer)
        layer.__class__ = _stored_class(cls)
        layer.weight = nn.Parameter(part, requires_grad=False)
        layer.register_buffer("weight_scale", scales[0], persistent=False)
        vars(layer).update(stored_dtype=dtype, out_features=part.shape[0], in_features=part.shape[1])


def may_skip_cast(spec: Spec | None) -> bool:
    """Return whether a step of generation may multiply its input by a stored weight without casting it."""
    return (spec is None or spec.forward is None or spec.decodes_in_bf16) and not torch.compiler.is_compiling()


def weight_only_linear(x: torch.Tensor, weight: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """Run `weight_only.linear`, as a kernel unless x is float64 or the weight has another arch's float8 dtype."""
    check_sizes(x, weight)
    has_kernel = x.is_cuda and x.dtype != torch.float64 and _is_native(weight.dtype, x.device)
    return (kernels_for(weight_only, x) if has_kernel else weight_only).linear(x, weight, *arguments)


@functools.cache
def _is_native(dtype: torch.dtype, device: torch.device) -> bool:
    return any(getattr(torch, name) == dtype for name in gpu_at(device).arch.dtypes or ())


def _scales(scale: torch.Tensor, rows: int, format: Format) -> torch.Tensor:
    return scale.expand(rows, 1).clone(memory_format=torch.contiguous_format) if format.granularity == "row" else scale


def frozen_operand(weight: torch.Tensor, scale: torch.Tensor, format: Format) -> Operand:
    """Return a frozen weight [O, I] as the operand [Op, Ip] of the forward GEMM."""
    data = zero_padded(weight, (padded(weight.shape[0]), padded(weight.shape[1])))
    return data.view(format.dtype), _scales(scale, len(data), format)


def frozen_transposed(weight: torch.Tensor, scale: torch.Tensor, format: Format, spec: Spec) -> Operand:
    """Return a frozen weight [O, I] as the operand [Ip, Op] of the grad_input GEMM."""
    data, _ = frozen_operand(weight, scale, format._replace(granularity="tensor"))
    kernels = kernels_for(stacked, weight, is_emulated(weight, spec))
    with torch.cuda.device_of(data):
        # With the dtype's largest value as the amax, the scale is 1 and the cast only transposes.
        data, _ = kernels.cast_transposed([data], format.dtype, torch.full_like(scale, torch.finfo(format.dtype).max))
    return data, _scales(scale, len(data), format)


def _gemm(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, is_backward: bool, *config: Any) -> torch.Tensor:
    """Return x [T, I] @ W.T, or x [T, O] @ W if `is_backward`."""
    dtype, spec = config
    formats = spec and (spec.grad_input if is_backward else spec.forward)
    if not formats:
        matrix = (weight.view(dtype).float() * scale).to(x.dtype)
        return x @ matrix if is_backward else F.linear(x, matrix)
    notify_observers(weight, x)
    x8, _, _ = cast_operands(x, spec, formats[0], None)
    assert x8
    format = formats[1]
    w8 = frozen_transposed(weight, scale, format, spec) if is_backward else frozen_operand(weight, scale, format)
    out = scaled_gemm(x8, w8, formats, spec, len(x), x.dtype, None, spec.fast_accumulation and not is_backward)
    return without_padding(out, weight.shape[is_backward])


class _FrozenLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, *config: Any) -> torch.Tensor:
        ctx.save_for_backward(weight, scale)
        ctx.config = config
        return _gemm(x, weight, scale, False, *config)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, scale = ctx.saved_tensors
        return _gemm(dy, weight, scale, True, *ctx.config), None, None, None, None

"""The float8 linear: one autograd function, and a module class for each class that it replaces."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from fp8cli.compat.fsdp import is_fsdp_managed
from fp8cli.compat.modules import MovableModule
from fp8cli.errors import Fp8Error
from fp8cli.float8.amax_history import placed
from fp8cli.float8.linear_gemms import LinearCall, backward, cast_for_forward, describe_call, without_padding
from fp8cli.float8.scaled_mm import scaled_gemm
from fp8cli.float8.spec import Spec


class _Float8LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        history: torch.Tensor | None,
        call: LinearCall,
    ) -> torch.Tensor:
        x8, w8, saved = cast_for_forward(x, weight, call, history)
        ctx.save_for_backward(*saved)
        ctx.call, ctx.history = call, history
        ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None
        spec, matrix, dtype = call.spec, weight.t() if call.weight_is_transposed else weight, call.out_dtype
        if x8 is None or w8 is None or spec.forward is None:
            return F.linear(x.to(dtype), matrix.to(dtype), None if bias is None else bias.to(dtype))
        # Fast accumulation's error grows with the contracted size, so the gradients (tokens, vocabulary) go without.
        out = scaled_gemm(x8, w8, spec.forward, spec, x.shape[0], dtype, bias, spec.fast_accumulation)
        return without_padding(out, matrix.shape[0])

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_input, grad_weight = backward(ctx.saved_tensors, ctx.call, dy, ctx.history)
        grad_bias = None if ctx.bias_dtype is None else dy.sum(0, dtype=ctx.bias_dtype)
        return grad_input, grad_weight, grad_bias, None, None


def float8_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    spec: Spec,
    history: torch.Tensor | None = None,
    weight_is_transposed: bool = False,
    is_sharded: bool = False,
) -> torch.Tensor:
    if hasattr(weight, "placements"):
        raise Fp8Error("This float8 layer was split by tensor parallelism, which it cannot run under. --exclude it.")
    if x.numel() == 0:
        return F.linear(x, weight.t() if weight_is_transposed else weight, bias)
    call = describe_call(x, weight, spec, weight_is_transposed, is_sharded)
    # Reshaped out here: a view made inside an autograd function may not be changed in place afterwards.
    out = _Float8LinearFunction.apply(x.reshape(-1, x.shape[-1]), weight, bias, history, call)
    return out.view(*x.shape[:-1], out.shape[1])


class Float8Layer(MovableModule):
    """The base of every converted layer, beside its `plain_class`.

    Never constructed: conversion changes the class of an existing layer, which so keeps all that it has.
    """

    plain_class: ClassVar[type[nn.Module]]
    float8: Spec
    _float8_history: torch.Tensor | None = None  # for delayed scaling
    _float8_is_transposed: ClassVar[bool] = False  # the weight is [in, out]
    weight: Any
    bias: Any

    def float8_product(self, x: torch.Tensor) -> torch.Tensor:
        """`F.linear(x, self.weight, self.bias)`, as the plan has it."""
        history, is_sharded = self._float8_history_beside(x), is_fsdp_managed(self)
        return float8_linear(x, self.weight, self.bias, self.float8, history, self._float8_is_transposed, is_sharded)

    def _float8_history_beside(self, x: torch.Tensor) -> torch.Tensor | None:
        history = self._float8_history
        if history is None or history.device == x.device:
            return history
        # The weights got there without `.to()`: by assignment, or offloading.
        return history.to("meta") if x.is_meta else self._place_float8_history(x.device)

    @torch.compiler.disable
    def _place_float8_history(self, device: torch.device) -> torch.Tensor:
        self._float8_history = placed(self._float8_history, device, self.float8.emulated)
        return self._float8_history

    def _after_move(self) -> None:
        if self._float8_history is not None:
            self._place_float8_history(self.weight.device)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), _summary(self.float8))))


class Float8Linear(Float8Layer, nn.Linear):
    plain_class = nn.Linear

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.float8_product(input)


class Float8Conv1D(Float8Layer, Conv1D):
    """For GPT-2's layers."""

    plain_class = Conv1D
    _float8_is_transposed = True

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.float8_product(x)

    def __repr__(self) -> str:
        return f"Float8Conv1D(nf={self.nf}, nx={self.nx}, {_summary(self.float8)})"


def _summary(spec: Spec) -> str:
    gemms = {name: pair for name in ("forward", "grad_input", "grad_weight") if (pair := getattr(spec, name))}
    granularities = "+".join(dict.fromkeys(first.granularity for first, _ in gemms.values()))
    return f"float8={'+'.join(gemms)}, scales={granularities}, arch={spec.arch}{' (emulated)' if spec.emulated else ''}"

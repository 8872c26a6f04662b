"""The float8 linear: one autograd function, and one module class for each class that it replaces.

The layer keeps its high-precision weight. Each pass casts its tensors to float8, and runs up to three GEMMs over T
tokens, I in_features and O out_features. `linear_gemms` explains the casts and the memory layouts.

    forward       Y  [T, O] = X    [T, I] @ W.T [I, O]
    grad_input    dX [T, I] = dY   [T, O] @ W   [O, I]
    grad_weight   dW [O, I] = dY.T [O, T] @ X   [T, I]
"""

from collections.abc import Sequence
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
from fp8cli.float8.spec import Spec, is_decoding


class _Float8LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,  # [T, I]
        weight: torch.Tensor,  # [O, I], or [I, O] if `call.weight_is_transposed`
        bias: torch.Tensor | None,  # [O]
        history: torch.Tensor | None,  # past amaxes, for delayed scaling
        call: LinearCall,
    ) -> torch.Tensor:
        # Without a float8 forward GEMM, the casts wait for the backward pass. Checkpointing would repeat them here.
        ctx.casts_late = call.spec.forward is None
        saved: Sequence[torch.Tensor]
        if ctx.casts_late:
            x8, w8, saved = None, None, (x if call.wants_grad_weight else x.new_empty(0), weight)
        else:
            x8, w8, saved = cast_for_forward(x, weight, call, history)
        ctx.save_for_backward(*saved)
        ctx.call, ctx.history = call, history
        ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None
        spec, matrix, dtype = call.spec, weight.t() if call.weight_is_transposed else weight, call.out_dtype
        if x8 is None or w8 is None or spec.forward is None:
            return F.linear(x.to(dtype), matrix.to(dtype), None if bias is None else bias.to(dtype))
        # Only this GEMM may accumulate fast: the error grows with the contracted size (tokens, vocabulary) in backward.
        out = scaled_gemm(x8, w8, spec.forward, spec, x.shape[0], dtype, bias, spec.fast_accumulation)
        return without_padding(out, matrix.shape[0])

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        if ctx.casts_late:
            *_, saved = cast_for_forward(saved[0], saved[1], ctx.call, ctx.history)
        grad_input, grad_weight = backward(saved, ctx.call, dy, ctx.history)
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
    """Compute `F.linear` from x [..., I] to [..., O], with the GEMMs that `spec` names in float8."""
    if hasattr(weight, "placements"):
        raise Fp8Error("This float8 layer was split by tensor parallelism, which it cannot run under. --exclude it.")
    if x.numel() == 0 or (spec.decodes_in_bf16 and is_decoding(x)):
        return F.linear(x, weight.t() if weight_is_transposed else weight, bias)
    call = describe_call(x, weight, spec, weight_is_transposed, is_sharded)
    # Reshape outside the autograd function: a view made inside one cannot be modified in place afterwards.
    out = _Float8LinearFunction.apply(x.reshape(-1, x.shape[-1]), weight, bias, history, call)
    return out.view(*x.shape[:-1], out.shape[1])


_LORA_CLASSES: set[type] = set()


def has_own_lora(module: nn.Module | None) -> bool:
    """Return whether a layer, converted or not, is of a plugin's class that has a LoRA adapter built in."""
    return type(module) in _LORA_CLASSES


class Float8Layer(MovableModule):
    """The base class of every converted layer. A subclass also inherits `plain_class`, the class that it replaces.

    It is never constructed. Conversion sets `__class__` on an existing layer, which keeps its parameters and hooks.
    """

    plain_class: ClassVar[type[nn.Module]]
    float8: Spec
    _float8_history: torch.Tensor | None = None  # past amaxes, for delayed scaling
    _float8_is_transposed: ClassVar[bool] = False  # whether the weight is [I, O]
    weight: Any
    bias: Any

    def float8_product(self, x: torch.Tensor) -> torch.Tensor:
        """Compute `F.linear(x, self.weight, self.bias)`, with the GEMMs that the plan chose in float8."""
        history, is_sharded = self._float8_history_for(x), is_fsdp_managed(self)
        return float8_linear(x, self.weight, self.bias, self.float8, history, self._float8_is_transposed, is_sharded)

    def float8_lora(self) -> tuple[torch.Tensor, torch.Tensor, float, float] | None:
        """Return A [rank, I], B [O, rank], the scaling and the dropout's probability, or None if the adapter is off.

        A layer that computes `float8_product(x) + scaling * dropout(x) @ A.T @ B.T` overrides this, and can be fused.
        """
        return None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.float8_lora is not Float8Layer.float8_lora:
            _LORA_CLASSES.update((cls, cls.plain_class))

    def _float8_history_for(self, x: torch.Tensor) -> torch.Tensor | None:
        history = self._float8_history
        if history is None or history.device == x.device:
            return history
        # The weights reached x's device without `.to()`, by assignment or offloading, so the history must follow.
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
    """The float8 version of GPT-2's Conv1D, which is a linear with a transposed weight."""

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

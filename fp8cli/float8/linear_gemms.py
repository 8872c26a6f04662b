"""The casts and the three GEMMs of a linear layer. The layer's Spec says which GEMMs run in float8.

Float8 has little range, so a cast divides a tensor by a scale that maps its amax (largest magnitude) to the dtype's
largest value. An Operand is the pair (data, scale), and scaled-mm multiplies both scales back into its result.

Scaled-mm computes A [M, K] @ B [N, K].T, with K contiguous in both. Each of X, W and dY is contracted over a different
dimension in each of its two GEMMs, so it is cast "straight" (x8) and transposed (x8_t). With T tokens, I in_features,
O out_features, and `p` for a size padded with zeros to the hardware's multiple (16, or more with block scales):

    forward       x8    [T, Ip]  by  w8   [Op, Ip]  ->  Y  [T, O]
    grad_input    dy8   [T, Op]  by  w8_t [Ip, Op]  ->  dX [T, I]
    grad_weight   dy8_t [O, Tp]  by  x8_t [Ip, Tp]  ->  dW [O, I]

dY comes first in both backward GEMMs, because only the first operand may be e5m2 on every arch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8cli.float8.amax_history import GRADIENT, INPUT, WEIGHT, of, remember
from fp8cli.float8.operands import Operand, cast_centered, cast_operands, mean_row
from fp8cli.float8.scaled_mm import scaled_gemm
from fp8cli.float8.spec import Format, Spec


class LinearCall(NamedTuple):
    """The non-tensor arguments of one call of a linear layer."""

    spec: Spec
    weight_is_transposed: bool  # [I, O], as in Conv1D
    input_dtype: torch.dtype
    out_dtype: torch.dtype
    wants_grad_input: bool
    wants_grad_weight: bool
    # A sharded weight is cast again in the backward pass, because saved copies would add up to the whole model.
    recasts_weight: bool = False

    def formats(self, operand: int) -> tuple[Format | None, Format | None, Format | None]:
        """Return the format of operand 0 (A) or 1 (B) in each GEMM, or None where no float8 GEMM will run."""
        spec = self.spec
        return (
            spec.forward[operand] if spec.forward else None,
            spec.grad_input[operand] if spec.grad_input and self.wants_grad_input else None,
            spec.grad_weight[operand] if spec.grad_weight and self.wants_grad_weight else None,
        )


class SavedTensors(NamedTuple):
    """The tensors that the forward pass saves for the backward GEMMs. All but `weight` may be None."""

    weight: torch.Tensor
    x: Any  # [T, I], only if grad_weight runs in high precision
    w8_t: Any  # [Ip, Op]
    w_scale: Any
    x8_t: Any  # [Ip, Tp]
    x_scale: Any
    x_amax: Any  # scalar amaxes, for the history of delayed scaling
    w_amax: Any


def check_sizes(x: torch.Tensor, weight: torch.Tensor, weight_is_transposed: bool = False) -> None:
    """Raise as `F.linear` would if the contracted sizes differ. Padding and a kernel's masks would hide that."""
    if x.shape[-1] != weight.shape[-2 if weight_is_transposed else -1]:
        raise RuntimeError(f"input {tuple(x.shape)} and weight {tuple(weight.shape)} cannot be multiplied")


def describe_call(
    x: torch.Tensor, weight: torch.Tensor, spec: Spec, weight_is_transposed: bool, is_sharded: bool = False
) -> LinearCall:
    """Check the arguments as `F.linear` would, and work out the output dtype and which gradients are needed."""
    device, out_dtype = x.device.type, x.dtype
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        out_dtype = torch.get_autocast_dtype(device)
    elif x.dtype != weight.dtype:
        raise RuntimeError(f"input and weight must have the same dtype, but got {x.dtype} and {weight.dtype}")
    check_sizes(x, weight, weight_is_transposed)
    grad_enabled = torch.is_grad_enabled()
    wants_grads = grad_enabled and x.requires_grad, grad_enabled and weight.requires_grad
    return LinearCall(spec, weight_is_transposed, x.dtype, out_dtype, *wants_grads, recasts_weight=is_sharded)


def without_padding(out: torch.Tensor, columns: int) -> torch.Tensor:
    return out if out.shape[1] == columns else out[:, :columns].clone(memory_format=torch.contiguous_format)


def cast_for_forward(
    x: torch.Tensor, weight: torch.Tensor, call: LinearCall, history: torch.Tensor | None
) -> tuple[Operand | None, Operand | None, SavedTensors]:
    """Cast x [T, I] and the weight. Return x8 and w8 (None if forward is in high precision), and what to save."""
    x_forward, _, _ = call.formats(0)
    w_forward, w_backward, x_backward = call.formats(1)
    x8, x8_t, x_amax = cast_operands(x, call.spec, x_forward, x_backward, of(history, INPUT))
    w8, w8_t, w_amax = cast_weight(weight, call, w_forward, None if call.recasts_weight else w_backward, history)
    plain_x = x if call.wants_grad_weight and x8_t is None else None
    (w_data, w_scale), (x_data, x_scale) = w8_t or (None, None), x8_t or (None, None)
    return x8, w8, SavedTensors(weight, plain_x, w_data, w_scale, x_data, x_scale, x_amax, w_amax)


def cast_weight(
    weight: torch.Tensor,
    call: LinearCall,
    forward: Format | None,
    backward: Format | None,
    history: torch.Tensor | None,
) -> tuple[Operand | None, Operand | None, torch.Tensor | None]:
    """Return w8 [Op, Ip], w8_t [Ip, Op] and the amax, whether the weight is [O, I] or [I, O]."""
    if backward and call.spec.centers_weight:
        return None, cast_centered(weight, call.spec, backward), None
    formats = (backward, forward) if call.weight_is_transposed else (forward, backward)
    past_amaxes = of(history, WEIGHT)
    straight, transposed, amax = cast_operands(weight, call.spec, *formats, past_amaxes, owner=weight, is_weight=True)
    return (transposed, straight, amax) if call.weight_is_transposed else (straight, transposed, amax)


def backward(
    tensors: Sequence[torch.Tensor], call: LinearCall, dy: torch.Tensor, history: torch.Tensor | None
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Return grad_input [T, I] and grad_weight (in the weight's shape) from dy [T, O], each only if it is needed."""
    saved = SavedTensors(*tensors)
    _, straight, transposed = call.formats(0)
    dy8, dy8_t, amax = cast_operands(dy, call.spec, straight, transposed, of(history, GRADIENT), owner=saved.weight)
    if call.recasts_weight:
        _, w8_t, w_amax = cast_weight(saved.weight, call, None, call.formats(1)[1], history)
        if w8_t is not None:
            saved = saved._replace(w8_t=w8_t[0], w_scale=w8_t[1], w_amax=w_amax)
    remember(history, (saved.x_amax, saved.w_amax, amax))
    grad_input, grad_weight = float8_backward(saved, call, dy.shape[0], dy8, dy8_t)
    if grad_input is not None and call.spec.centers_weight:
        grad_input += dy.sum(1, keepdim=True, dtype=torch.float32) * mean_row(saved.weight)
    if grad_input is None and call.wants_grad_input:
        matrix = saved.weight.t() if call.weight_is_transposed else saved.weight
        grad_input = (dy @ matrix.to(dy.dtype)).to(call.input_dtype)
    if grad_weight is None and call.wants_grad_weight:
        grad_weight = (dy.t() @ saved.x.to(dy.dtype)).to(saved.weight.dtype)
    return grad_input, grad_weight.t() if grad_weight is not None and call.weight_is_transposed else grad_weight


def float8_backward(
    saved: SavedTensors, call: LinearCall, tokens: int, dy8: Operand | None, dy8_t: Operand | None
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Run the float8 backward GEMMs: grad_input [T, I] if `dy8` is given, and grad_weight [O, I] if `dy8_t` is."""
    spec, weight = call.spec, saved.weight
    out_features, in_features = (weight.t() if call.weight_is_transposed else weight).shape
    grad_input = grad_weight = None
    if dy8 is not None and spec.grad_input:
        out = scaled_gemm(dy8, (saved.w8_t, saved.w_scale), spec.grad_input, spec, tokens, call.input_dtype)
        grad_input = without_padding(out, in_features)
    if dy8_t is not None and spec.grad_weight:
        out = scaled_gemm(dy8_t, (saved.x8_t, saved.x_scale), spec.grad_weight, spec, out_features, weight.dtype)
        grad_weight = without_padding(out, in_features)
    return grad_input, grad_weight

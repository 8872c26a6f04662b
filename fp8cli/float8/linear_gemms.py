"""The three products of a linear layer, each in float8 or not as its spec says.

T tokens, I in_features, O out_features; a `p` marks a size padded with zeros to the multiple. Scaled-mm wants the
contracted dimension contiguous in both operands, so every tensor is needed once straight and once transposed:

    forward      X  [T, Ip] . W  [Op, Ip]
    grad_input   dY [T, Op] . Wt [Ip, Op]
    grad_weight  dYt [O, Tp] . Xt [Ip, Tp]      dY comes first in both, as only the first may be e5m2 everywhere
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8cli.float8 import amax_history as past
from fp8cli.float8.operands import Operand, cast_operands
from fp8cli.float8.scaled_mm import scaled_gemm
from fp8cli.float8.spec import Format, Spec


class LinearCall(NamedTuple):
    """What one call of a layer involves, beyond its tensors."""

    spec: Spec
    weight_is_transposed: bool  # stored [I, O], as Conv1D's is
    input_dtype: torch.dtype
    out_dtype: torch.dtype
    wants_grad_input: bool
    wants_grad_weight: bool
    # A sharded weight is cast again for the backward pass: saved copies would add up to the whole model.
    recasts_weight: bool = False

    def formats(self, operand: int) -> tuple[Format | None, Format | None, Format | None]:
        """That operand's format in each of the three products; None where it is bf16 or will not run."""
        spec = self.spec
        return (
            spec.forward[operand] if spec.forward else None,
            spec.grad_input[operand] if spec.grad_input and self.wants_grad_input else None,
            spec.grad_weight[operand] if spec.grad_weight and self.wants_grad_weight else None,
        )


class Saved(NamedTuple):
    """What the forward pass leaves for the backward products. Each but the first may be None."""

    weight: torch.Tensor
    x: Any
    w8_t: Any
    w_scale: Any
    x8_t: Any
    x_scale: Any
    x_seen: Any  # maxima, for the history
    w_seen: Any


def describe_call(
    x: torch.Tensor, weight: torch.Tensor, spec: Spec, weight_is_transposed: bool, is_sharded: bool = False
) -> LinearCall:
    device, out_dtype = x.device.type, x.dtype
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        out_dtype = torch.get_autocast_dtype(device)
    elif x.dtype != weight.dtype:
        raise RuntimeError(f"input and weight must have the same dtype, but got {x.dtype} and {weight.dtype}")
    # Padding would hide a small mismatch.
    if x.shape[-1] != weight.shape[-2 if weight_is_transposed else -1]:
        raise RuntimeError(f"input {tuple(x.shape)} and weight {tuple(weight.shape)} cannot be multiplied")
    wanted = torch.is_grad_enabled()
    gradients = wanted and x.requires_grad, wanted and weight.requires_grad
    return LinearCall(spec, weight_is_transposed, x.dtype, out_dtype, *gradients, recasts_weight=is_sharded)


def without_padding(out: torch.Tensor, columns: int) -> torch.Tensor:
    return out if out.shape[1] == columns else out[:, :columns].clone(memory_format=torch.contiguous_format)


def cast_for_forward(
    x: torch.Tensor, weight: torch.Tensor, call: LinearCall, history: torch.Tensor | None
) -> tuple[Operand | None, Operand | None, Saved]:
    """The forward product's two operands, and the tensors to save."""
    x_forward, _, _ = call.formats(0)
    w_forward, w_backward, x_backward = call.formats(1)
    x8, x8_t, x_seen = cast_operands(x, call.spec, x_forward, x_backward, past.of(history, past.INPUT))
    w8, w8_t, w_seen = _cast_weight(weight, call, w_forward, None if call.recasts_weight else w_backward, history)
    plain_x = x if call.wants_grad_weight and x8_t is None else None
    (w_data, w_scale), (x_data, x_scale) = w8_t or (None, None), x8_t or (None, None)
    return x8, w8, Saved(weight, plain_x, w_data, w_scale, x_data, x_scale, x_seen, w_seen)


def _cast_weight(
    weight: torch.Tensor,
    call: LinearCall,
    forward: Format | None,
    backward: Format | None,
    history: torch.Tensor | None,
) -> tuple[Operand | None, Operand | None, torch.Tensor | None]:
    formats = (backward, forward) if call.weight_is_transposed else (forward, backward)
    straight, transposed, seen = cast_operands(
        weight, call.spec, *formats, past.of(history, past.WEIGHT), owner=weight, is_weight=True
    )
    return (transposed, straight, seen) if call.weight_is_transposed else (straight, transposed, seen)


def backward(
    tensors: Sequence[torch.Tensor], call: LinearCall, dy: torch.Tensor, history: torch.Tensor | None
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """(grad_input, grad_weight), from what was saved."""
    saved = Saved(*tensors)
    _, straight, transposed = call.formats(0)
    dy8, dy8_t, seen = cast_operands(
        dy, call.spec, straight, transposed, past.of(history, past.GRADIENT), owner=saved.weight
    )
    if call.recasts_weight:
        _, w8_t, w_seen = _cast_weight(saved.weight, call, None, call.formats(1)[1], history)
        if w8_t is not None:
            saved = saved._replace(w8_t=w8_t[0], w_scale=w8_t[1], w_seen=w_seen)
    past.remember(history, (saved.x_seen, saved.w_seen, seen))
    grad_input, grad_weight = float8_backward(saved, call, dy.shape[0], dy8, dy8_t)
    if grad_input is None and call.wants_grad_input:
        matrix = saved.weight.t() if call.weight_is_transposed else saved.weight
        grad_input = (dy @ matrix.to(dy.dtype)).to(call.input_dtype)
    if grad_weight is None and call.wants_grad_weight:
        grad_weight = (dy.t() @ saved.x.to(dy.dtype)).to(saved.weight.dtype)
    return grad_input, grad_weight.t() if grad_weight is not None and call.weight_is_transposed else grad_weight


def float8_backward(
    saved: Saved, call: LinearCall, tokens: int, dy8: Operand | None, dy8_t: Operand | None
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """[T, I] and [O, I], each if its layout of dY is given."""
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

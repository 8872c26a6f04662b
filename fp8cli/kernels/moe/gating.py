"""Reference gate of fused experts and its gradient, cast directly as float8, and the other casts that they need.

`wide` is gate and up [P, 2I], and `weights` [P] are the routing weights. Rows without a token count as zeros, whatever
they hold. As in `fused.activation`, the gradient is scaled by an upper bound on its amax: each row's
for the straight copy, and the whole tensor's for the transposed one.
"""

from typing import NamedTuple

import torch

from fp8cli.kernels.cast.tensorwise import quantized
from fp8cli.kernels.fused.activation import MAX_SLOPE
from fp8cli.kernels.layouts import Operand
from fp8cli.kernels.moe.grouped import Groups, arranged
from fp8cli.model.activations import FUNCTIONS, Gate


class GateGradients(NamedTuple):
    wide: Operand  # [P, 2I], scaled by row
    wide_t: Operand | None  # [2I, P]
    output_t: Operand | None  # [I, P]: the forward pass's output, computed again
    weights: torch.Tensor  # float32 [P]


def cast_by_row(x: torch.Tensor, dtype: torch.dtype) -> Operand:
    """Cast a matrix of many short rows, each with its own scale."""
    return quantized(x, x.abs().amax(1, keepdim=True), dtype)


def amax_of_rows(operand: Operand) -> torch.Tensor:
    """Return the amax of a whole tensor from its rows' scales, which is cheaper than an atomic for each row."""
    return operand[1].amax() * torch.finfo(operand[0].dtype).max


def gathered_transposed(x: torch.Tensor, groups: Groups, dtype: torch.dtype, amax: torch.Tensor) -> Operand:
    """Sort tokens [T, C] into the columns of [C, P], and cast them by their amax."""
    return _transposed(arranged(x, groups, gathers=True), dtype, amax)


def gate_cast(
    wide: torch.Tensor, weights: torch.Tensor, groups: Groups, gate: Gate, dtype: torch.dtype
) -> tuple[Operand, torch.Tensor]:
    """Return gate(wide) * weights, scaled by row, and a bound [P] on how much backward scales a row's gradient."""
    values = arranged(wide, groups, gathers=False).float()
    max_gain = torch.cat(gate.halves(values), 1).abs().amax(1) * weights.abs() * MAX_SLOPE
    return cast_by_row(gate(values) * weights[:, None], dtype), max_gain


def gate_backward(
    gradient: torch.Tensor,
    wide: torch.Tensor,
    weights: torch.Tensor,
    groups: Groups,
    gate: Gate,
    max_gain: torch.Tensor,
    dtype: torch.dtype,
    transposed: tuple[torch.dtype, torch.Tensor] | None,
) -> GateGradients:
    """Backpropagate `gradient` [P, I]. `transposed` holds the dtype of `wide_t` and the output's amax, if wanted."""
    gradient, wide = (arranged(x, groups, gathers=False).float() for x in (gradient, wide))
    hidden, values = gate(wide), _gate_gradient(gradient * weights[:, None], wide, gate)
    bounds, wide_t, output_t = gradient.abs().amax(1) * max_gain, None, None
    if transposed is not None:
        wide_t = _transposed(values, transposed[0], bounds.amax())
        output_t = _transposed(hidden * weights[:, None], dtype, transposed[1])
    return GateGradients(quantized(values, bounds[:, None], dtype), wide_t, output_t, (gradient * hidden).sum(1))


def _transposed(values: torch.Tensor, dtype: torch.dtype, amax: torch.Tensor) -> Operand:
    data, scale = quantized(values, amax, dtype)
    return data.t().contiguous(), scale


def _gate_gradient(gradient: torch.Tensor, wide: torch.Tensor, gate: Gate) -> torch.Tensor:
    """Apply the chain rule by hand: this runs inside a custom op, where autograd is off."""
    sharp, up = gate.halves(wide)
    sharp = sharp * gate.sharpness
    if gate.function == "silu":
        slope = torch.ops.aten.silu_backward(gradient * up, sharp)
    else:
        form = "tanh" if gate.function == "gelu_tanh" else "none"
        slope = torch.ops.aten.gelu_backward(gradient * up, sharp, approximate=form)
    raw_gate, raw_up = Gate(is_interleaved=gate.is_interleaved).halves(wide)
    opening = FUNCTIONS[gate.function](sharp) / gate.sharpness
    halves = [slope * (raw_gate <= gate.limit), gradient * opening * (raw_up.abs() <= gate.limit)]
    return torch.stack(halves, 2 if gate.is_interleaved else 1).flatten(1)

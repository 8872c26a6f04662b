"""Reference silu(gate) * up and its gradient, cast directly as float8. Gate and up lie side by side, as [T, 2I].

The gradient is scaled by an upper bound on its amax, which saves a pass over gate and up. No value exceeds the bound,
and e5m2 spans 30 powers of two, so the few that a loose bound wastes cost no precision.
"""

from typing import NamedTuple

import torch

from fp8cli.kernels.cast.stacked import RowCast, cast_rows
from fp8cli.kernels.cast.tensorwise import cast_reference
from fp8cli.kernels.layouts import Layouts, Operand

MAX_SILU_SLOPE = 1.1


class Gradient(NamedTuple):
    """The gradient of a GEMM's output, as two float8 operands and in high precision. Each may be missing."""

    straight: Operand | None
    transposed: Operand | None
    plain: torch.Tensor | None


def swiglu_cast(gate_up: torch.Tensor, row_cast: RowCast) -> tuple[Operand, torch.Tensor | None, torch.Tensor]:
    """Return the operand, its plain copy and `max_gain` [T]: a bound on how much backward scales a row's gradient."""
    gate, up = gate_up.float().chunk(2, dim=1)
    return *cast_rows(gate * gate.sigmoid() * up, row_cast), gate_up.abs().amax(1).float() * MAX_SILU_SLOPE


def swiglu_backward(
    gradient: torch.Tensor,
    gate_up: torch.Tensor,
    max_gain: torch.Tensor,
    bound: torch.Tensor,
    dtype: torch.dtype,
    wants_transposed: bool,
    wants_plain: bool,
    output: tuple[torch.dtype, torch.Tensor] | None,
) -> tuple[Gradient, Operand | None]:
    """Return the gradient of gate and up and, given `output` (its dtype and amax), the forward output, transposed.

    `bound` is float32 [] and zero on entry. It receives the bound that sets the gradient's scale.
    """
    gate, up = gate_up.float().chunk(2, dim=1)
    sigmoid = gate.sigmoid()
    silu = gate * sigmoid
    values = torch.cat([gradient * up * (sigmoid + silu * (1 - sigmoid)), gradient * silu], dim=1)
    bound.copy_((gradient.abs().amax(1) * max_gain).amax())
    straight, transposed, scale = cast_reference(values, dtype, Layouts(True, wants_transposed), bound)
    plain = values.to(gradient.dtype) if wants_plain else None
    result = Gradient((straight, scale), (transposed, scale) if wants_transposed else None, plain)
    if output is None:
        return result, None
    _, data, scale = cast_reference(silu * up, output[0], Layouts(False, True), output[1])
    return result, (data, scale)

"""silu(gate) * up and its gradient, written straight to float8. Gate and up lie side by side, as [T, 2I].

The gradient's one scale goes by a bound, which spares a pass over gate and up. No value exceeds the bound, and e5m2
has 30 powers of two: the few that a loose bound gives away cost no precision.
"""

from typing import NamedTuple

import torch

from fp8cli.kernels.cast.stacked import RowCast, written
from fp8cli.kernels.cast.tensorwise import cast_reference
from fp8cli.kernels.layouts import Layouts, Operand

STEEPEST_SILU = 1.1


class Gradient(NamedTuple):
    """Of one product's output. Each may be missing."""

    straight: Operand | None
    transposed: Operand | None
    plain: torch.Tensor | None


def swiglu_cast(gate_up: torch.Tensor, how: RowCast) -> tuple[Operand, torch.Tensor | None, torch.Tensor]:
    """Also returns each row's reach [T]: the most by which the backward pass can multiply a gradient."""
    gate, up = gate_up.float().chunk(2, dim=1)
    return *written(gate * gate.sigmoid() * up, how), gate_up.abs().amax(1).float() * STEEPEST_SILU


def swiglu_backward(
    gradient: torch.Tensor,
    gate_up: torch.Tensor,
    reach: torch.Tensor,
    bound: torch.Tensor,
    dtype: torch.dtype,
    wants_transposed: bool,
    wants_plain: bool,
    output: tuple[torch.dtype, torch.Tensor] | None,
) -> tuple[Gradient, Operand | None]:
    """The gradient of gate and up. Given the forward output's dtype and maximum, also that output, transposed.

    `bound` is float32 [], and zero at first.
    """
    gate, up = gate_up.float().chunk(2, dim=1)
    sigmoid = gate.sigmoid()
    silu = gate * sigmoid
    values = torch.cat([gradient * up * (sigmoid + silu * (1 - sigmoid)), gradient * silu], dim=1)
    bound.copy_((gradient.abs().amax(1) * reach).amax())
    straight, transposed, scale = cast_reference(values, dtype, Layouts(True, wants_transposed), bound)
    plain = values.to(gradient.dtype) if wants_plain else None
    result = Gradient((straight, scale), (transposed, scale) if wants_transposed else None, plain)
    if output is None:
        return result, None
    _, data, scale = cast_reference(silu * up, output[0], Layouts(False, True), output[1])
    return result, (data, scale)

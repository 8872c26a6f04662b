"""Reference activation of an MLP and its gradient, cast directly as float8.

The input is gate and up side by side, [T, 2I], for act(gate) * up, or else one [T, I] for act(gate) alone. The gradient
is scaled by an upper bound on its amax, which saves a pass over the input. No value exceeds the bound, and e5m2 spans
30 powers of two, so the few that a loose bound wastes cost no precision.
"""

from typing import NamedTuple

import torch

from fp8cli.kernels.cast.stacked import Gradient, RowCast, cast_rows
from fp8cli.kernels.cast.tensorwise import cast_reference
from fp8cli.kernels.layouts import Layouts, Operand
from fp8cli.model.activations import FUNCTIONS

MAX_SLOPE = 1.13  # SiLU's steepest slope is 1.100, and GELU's 1.129.


class Activation(NamedTuple):
    function: str  # a key of FUNCTIONS
    is_gated: bool

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if not self.is_gated:
            return FUNCTIONS[self.function](x)
        gate, up = x.chunk(2, dim=-1)
        return FUNCTIONS[self.function](gate) * up


def activate_cast(x: torch.Tensor, activation: Activation, row_cast: RowCast) -> tuple[Operand, torch.Tensor]:
    """Return the operand and `max_gain` [T]: a bound on how much backward scales a row's gradient."""
    amaxes = x.abs().amax(1).float() if activation.is_gated else x.new_ones(len(x), dtype=torch.float32)
    return cast_rows(activation(x.float()), row_cast), amaxes * MAX_SLOPE


def exact_gradient(
    gradient: torch.Tensor, x: torch.Tensor, activation: Activation
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradient of x, and the forward output, in float32."""
    with torch.enable_grad():
        exact = x.detach().float().requires_grad_()
        hidden = activation(exact)
    return torch.autograd.grad(hidden, exact, gradient.float())[0], hidden.detach()


def activate_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    activation: Activation,
    max_gain: torch.Tensor,
    bound: torch.Tensor,
    dtype: torch.dtype,
    wants_transposed: bool,
    wants_plain: bool,
    output: tuple[torch.dtype, torch.Tensor] | None,
) -> tuple[Gradient, Operand | None]:
    """Return the gradient of x and, given `output` (its dtype and amax), the forward output, transposed.

    `bound` is float32 [] and zero on entry. It receives the bound that sets the gradient's scale.
    """
    values, hidden = exact_gradient(gradient, x, activation)
    bound.copy_((gradient.abs().amax(1) * max_gain).amax())
    straight, transposed, scale = cast_reference(values, dtype, Layouts(True, wants_transposed), bound)
    plain = values.to(gradient.dtype) if wants_plain else None
    result = Gradient((straight, scale), (transposed, scale) if wants_transposed else None, plain)
    if output is None:
        return result, None
    _, data, scale = cast_reference(hidden, output[0], Layouts(False, True), output[1])
    return result, (data, scale)

"""Reference activation of a gated MLP with adapters, which adds their terms as it reads, computed in float32.

Adding them beforehand would read and write the MLP's widest tensors once more: gate and up [T, 2I], and the gradient
of the activation [T, I]. Otherwise this is `fused.activation`, for frozen weights.
"""

import torch

from fp8cli.kernels.cast.tensorwise import quantized
from fp8cli.kernels.fused.activation import MAX_SLOPE, Activation, exact_gradient
from fp8cli.kernels.layouts import Operand

Term = tuple[torch.Tensor, torch.Tensor]  # the factors [T, R] and [R, C] of a low-rank term


def _with_term(x: torch.Tensor, term: Term | None) -> torch.Tensor:
    return x.float() if term is None else x.float() + term[0].float() @ term[1].float()


def largest_values(term: Term | None) -> torch.Tensor | None:
    """Return a bound [T] on each row of a term, without computing it."""
    return term and torch.linalg.vector_norm(term[0], 1, dim=1, dtype=torch.float32) * term[1].abs().amax()


def activate(wide: torch.Tensor, term: Term, kind: Activation) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the activation [T, I] in high precision, and `max_gain`."""
    values = _with_term(wide, term)
    return kind(values).to(wide.dtype), values.abs().amax(1) * MAX_SLOPE


def activate_backward(
    gradient: torch.Tensor,
    gradient_term: Term | None,
    wide: torch.Tensor,
    term: Term,
    kind: Activation,
    max_gain: torch.Tensor,
    bound: torch.Tensor,
    dtype: torch.dtype,
) -> Operand:
    """Return the gradient of gate and up. `bound` is float32 [] and zero on entry."""
    amaxes, extra = gradient.abs().amax(1).float(), largest_values(gradient_term)
    bound.copy_(((amaxes if extra is None else amaxes + extra) * max_gain).amax())
    values, _ = exact_gradient(_with_term(gradient, gradient_term), _with_term(wide, term), kind)
    return quantized(values, bound, dtype)

"""Reference activation of a gated MLP with adapters, which also runs their GEMMs on its tiles, computed in float32.

Apart, each of those GEMMs would read one of the MLP's widest tensors once more: gate and up [T, 2I], the activation
[T, I], or their gradients. Otherwise this is `fused.activation`, for frozen weights.
"""

from typing import NamedTuple

import torch

from fp8cli.kernels.cast.tensorwise import quantized
from fp8cli.kernels.fused.activation import MAX_SLOPE, Activation, exact_gradient
from fp8cli.kernels.layouts import Operand

Term = tuple[torch.Tensor, torch.Tensor]  # the factors [T, R] and [R, C] of a low-rank term


class Activated(NamedTuple):
    values: torch.Tensor  # [T, I], in high precision
    max_gain: torch.Tensor  # [T], as in `fused.activation`
    lora_hidden: torch.Tensor | None  # [T, R]: the values times the down projection's A


class AdaptedGradients(NamedTuple):
    wide: Operand  # [T, 2I]
    lora_b: torch.Tensor  # [2I, R], of gate and up
    lora_a: torch.Tensor | None  # [R, I], of the down projection


def _with_term(x: torch.Tensor, term: Term | None) -> torch.Tensor:
    return x.float() if term is None else x.float() + term[0].float() @ term[1].float()


def largest_values(term: Term | None) -> torch.Tensor | None:
    """Return a bound [T] on each row of a term, without computing it."""
    return term and torch.linalg.vector_norm(term[0], 1, dim=1, dtype=torch.float32) * term[1].abs().amax()


def activate(wide: torch.Tensor, term: Term, kind: Activation, lora_a: torch.Tensor | None) -> Activated:
    """Activate wide + term. `lora_a` [R, I] is the down projection's."""
    values = _with_term(wide, term)
    hidden = kind(values).to(wide.dtype)
    return Activated(hidden, values.abs().amax(1) * MAX_SLOPE, None if lora_a is None else hidden @ lora_a.t())


def activate_backward(
    gradient: torch.Tensor,
    gradient_term: Term | None,
    wide: torch.Tensor,
    term: Term,
    kind: Activation,
    max_gain: torch.Tensor,
    bound: torch.Tensor,
    dtype: torch.dtype,
) -> AdaptedGradients:
    """Backpropagate gradient + gradient_term, which is the down projection's. `bound` is float32 [], zero on entry."""
    amaxes, extra = gradient.abs().amax(1).float(), largest_values(gradient_term)
    bound.copy_(((amaxes if extra is None else amaxes + extra) * max_gain).amax())
    values, hidden = exact_gradient(_with_term(gradient, gradient_term), _with_term(wide, term), kind)
    grad_a = None if gradient_term is None else gradient_term[0].t() @ hidden.to(wide.dtype)
    return AdaptedGradients(quantized(values, bound, dtype), values.to(wide.dtype).t() @ term[0], grad_a)

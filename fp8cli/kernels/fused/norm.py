"""Reference RMSNorm, with the residual add before it and the float8 cast after it, computed in float32."""

from typing import NamedTuple

import torch

from fp8cli.kernels.cast.stacked import RowCast, cast_rows
from fp8cli.kernels.cast.tensorwise import amax_of
from fp8cli.kernels.layouts import Operand


class Normed(NamedTuple):
    operand: Operand
    plain: torch.Tensor | None  # the same values in high precision
    total: torch.Tensor  # x + branch, the norm's input, in x's dtype
    inverse_rms: torch.Tensor  # [T]


def norm_cast(
    x: torch.Tensor, branch: torch.Tensor | None, weight: torch.Tensor, eps: float, row_cast: RowCast
) -> Normed:
    """Normalize x + branch, both [T, H], and cast the result to float8."""
    total = x if branch is None else (x.float() + branch).to(x.dtype)
    inverse_rms = torch.rsqrt(total.float().square().mean(1) + eps)
    return Normed(*cast_rows(total.float() * inverse_rms[:, None] * weight.float(), row_cast), total, inverse_rms)


def rms_norm_backward(
    gradient: torch.Tensor, x: torch.Tensor, inverse_rms: torch.Tensor, weight: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the float32 gradients of `x` and of the weight. `inverse_rms` broadcasts against `x`."""
    normalized, weighted = x.float() * inverse_rms, gradient.float() * weight.float()
    projection = (weighted * normalized).mean(-1, keepdim=True)
    return (weighted - normalized * projection) * inverse_rms, (gradient * normalized).flatten(0, -2).sum(0)


def norm_backward(
    gradient: torch.Tensor,
    residual_gradient: torch.Tensor,
    total: torch.Tensor,
    inverse_rms: torch.Tensor,
    weight: torch.Tensor,
    amax: torch.Tensor,
    wants_grad_weight: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the gradients of `total` (including the residual's) and of the weight. `amax` receives the first's."""
    grad_total, grad_weight = rms_norm_backward(gradient, total, inverse_rms[:, None], weight)
    grad_total = (grad_total + residual_gradient).to(total.dtype)
    amax.copy_(amax_of(grad_total))
    return grad_total, grad_weight if wants_grad_weight else None

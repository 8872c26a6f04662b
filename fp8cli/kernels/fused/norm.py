"""RMSNorm with the residual's add before it and the float8 cast after it, in float32 throughout."""

from typing import NamedTuple

import torch

from fp8cli.kernels.cast.stacked import RowCast, written
from fp8cli.kernels.cast.tensorwise import amax_of
from fp8cli.kernels.layouts import Operand


class Normed(NamedTuple):
    operand: Operand
    plain: torch.Tensor | None
    total: torch.Tensor  # what was normed, in x's dtype
    inverse_rms: torch.Tensor  # [T]


def norm_cast(x: torch.Tensor, branch: torch.Tensor | None, weight: torch.Tensor, eps: float, how: RowCast) -> Normed:
    """Of x + branch, [T, H]."""
    total = x if branch is None else (x.float() + branch).to(x.dtype)
    inverse_rms = torch.rsqrt(total.float().square().mean(1) + eps)
    return Normed(*written(total.float() * inverse_rms[:, None] * weight.float(), how), total, inverse_rms)


def unnormed_gradient(
    gradient: torch.Tensor, x: torch.Tensor, inverse_rms: torch.Tensor, weight: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of x and of the weight, in float32. `inverse_rms` broadcasts against x."""
    unit, weighted = x.float() * inverse_rms, gradient.float() * weight.float()
    along = (weighted * unit).mean(-1, keepdim=True)
    return (weighted - unit * along) * inverse_rms, (gradient * unit).flatten(0, -2).sum(0)


def norm_backward(
    gradient: torch.Tensor,
    residual_gradient: torch.Tensor,
    total: torch.Tensor,
    inverse_rms: torch.Tensor,
    weight: torch.Tensor,
    amax: torch.Tensor,
    wants_grad_weight: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The total's whole gradient, whose largest magnitude goes to `maximum`; and the weight's."""
    grad_total, grad_weight = unnormed_gradient(gradient, total, inverse_rms[:, None], weight)
    grad_total = (grad_total + residual_gradient).to(total.dtype)
    amax.copy_(amax_of(grad_total))
    return grad_total, grad_weight if wants_grad_weight else None

"""Reference RMSNorm and LayerNorm of x [T, H], followed by a float8 cast or a residual add, computed in float32."""

from typing import NamedTuple

import torch

from fp8cli.kernels.cast.stacked import RowCast, cast_rows
from fp8cli.kernels.cast.tensorwise import amax_of
from fp8cli.kernels.fused.normalizing import Norm, Statistics, normalized, statistics_of, with_affine
from fp8cli.kernels.layouts import Operand


class NormGradients(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor | None  # float32, as is the bias's
    bias: torch.Tensor | None


def norm_cast(x: torch.Tensor, norm: Norm, row_cast: RowCast) -> tuple[Operand, Statistics]:
    """Return norm(x) in float8 and the rows' statistics."""
    statistics = statistics_of(x, norm)
    return cast_rows(with_affine(normalized(x, statistics), norm), row_cast), statistics


def norm_add(
    x: torch.Tensor, norm: Norm, residual: torch.Tensor | None, multiplier: float
) -> tuple[torch.Tensor, Statistics]:
    """Return residual + multiplier * norm(x), in the dtype that torch would give the sum, and the rows' statistics."""
    statistics = statistics_of(x, norm)
    out = with_affine(normalized(x, statistics), norm) * multiplier
    return out.to(x.dtype) if residual is None else (out + residual).to(torch.result_type(x, residual)), statistics


def exact_gradients(gradient: torch.Tensor, x: torch.Tensor, statistics: Statistics, norm: Norm) -> NormGradients:
    """Backpropagate through the norm in float32."""
    unit, gradient = normalized(x, statistics), gradient.float()
    weighted = with_affine(gradient, norm._replace(bias=None))
    grad_x = weighted - unit * (weighted * unit).mean(1, keepdim=True)
    if norm.is_centered:
        grad_x -= weighted.mean(1, keepdim=True)
    grad_weight = None if norm.weight is None else (gradient * unit).sum(0)
    grad_bias = None if norm.bias is None else gradient.sum(0)
    return NormGradients(grad_x * statistics.inverse_rms[:, None], grad_weight, grad_bias)


def norm_backward(
    gradient: torch.Tensor,
    residual_gradient: torch.Tensor | None,
    x: torch.Tensor,
    statistics: Statistics,
    norm: Norm,
    amax: torch.Tensor,
    trains: bool,
    multiplier: float = 1.0,
) -> NormGradients:
    """Backpropagate `multiplier * gradient`, and add x's gradient from the residual stream. `amax` receives the sum's.

    The weight and the bias get gradients only if the norm `trains`.
    """
    grad_x, *others = exact_gradients(gradient.float() * multiplier, x, statistics, norm)
    grad_x = (grad_x if residual_gradient is None else grad_x + residual_gradient).to(x.dtype)
    amax.copy_(amax_of(grad_x))
    return NormGradients(grad_x, *(others if trains else (None, None)))

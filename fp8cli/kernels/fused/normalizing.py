"""Describes a norm over the last dimension, and computes it in float32. Several kernels' references share this."""

from typing import Any, NamedTuple

import torch


class Norm(NamedTuple):
    weight: Any  # [H], or None
    bias: Any  # [H], or None
    eps: float
    offset: float = 0.0  # This is added to the weight. Gemma's is 1.
    is_centered: bool = False  # LayerNorm subtracts the mean, and RMSNorm does not.


class Statistics(NamedTuple):
    """Each row's statistics, in float32."""

    inverse_rms: torch.Tensor  # [T]
    mean: torch.Tensor | None  # [T], if the norm is centered


def statistics_of(x: torch.Tensor, norm: Norm) -> Statistics:
    mean = x.float().mean(-1) if norm.is_centered else None
    centered = x.float() if mean is None else x.float() - mean[..., None]
    return Statistics(torch.rsqrt(centered.square().mean(-1) + norm.eps), mean)


def normalized(x: torch.Tensor, statistics: Statistics) -> torch.Tensor:
    centered = x.float() if statistics.mean is None else x.float() - statistics.mean[..., None]
    return centered * statistics.inverse_rms[..., None]


def with_affine(unit: torch.Tensor, norm: Norm) -> torch.Tensor:
    scaled = unit if norm.weight is None else unit * (norm.weight.float() + norm.offset)
    return scaled if norm.bias is None else scaled + norm.bias.float()


def apply_norm(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    return with_affine(normalized(x, statistics_of(x, norm)), norm)

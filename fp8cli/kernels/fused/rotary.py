"""Reference rotary embedding of queries or keys [T, heads, D], after an optional RMSNorm, computed in float32."""

from typing import NamedTuple

import torch

from fp8cli.kernels.cast.tensorwise import amax_of
from fp8cli.kernels.fused.norm import exact_gradients
from fp8cli.kernels.fused.normalizing import Norm, apply_norm, statistics_of


class Rotation(NamedTuple):
    """The tables that rotate the first R of a head's D features. The other features pass through."""

    cos: torch.Tensor  # [T, R], or [S, R] if all sequences of the batch have the same S positions
    sin: torch.Tensor
    is_interleaved: bool = False  # A pair is two neighbours, and not feature i with feature i + R / 2.
    norm_spans_heads: bool = False  # The norm is over all of a token's heads at once, and not over each.


def rotate_half(x: torch.Tensor, is_interleaved: bool) -> torch.Tensor:
    """Turn each pair (a, b) into (-b, a)."""
    if is_interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def _tables(rotation: Rotation, tokens: int) -> list[torch.Tensor]:
    return [x.float().repeat(tokens // len(x), 1)[:, None] for x in (rotation.cos, rotation.sin)]


def _norm_rows(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    return x.flatten(1) if rotation.norm_spans_heads else x.flatten(0, 1)


def rotate(x: torch.Tensor, rotation: Rotation, norm: Norm | None) -> torch.Tensor:
    """Return x, normalized and rotated, as a contiguous tensor."""
    (cos, sin), size = _tables(rotation, len(x)), rotation.cos.shape[1]
    normed = x.float() if norm is None else apply_norm(_norm_rows(x, rotation), norm).view(x.shape)
    rotated = normed[..., :size] * cos + rotate_half(normed[..., :size], rotation.is_interleaved) * sin
    return torch.cat([rotated, normed[..., size:]], dim=-1).to(x.dtype).contiguous()


def rotate_backward(
    gradient: torch.Tensor, x: torch.Tensor | None, rotation: Rotation, norm: Norm | None, amax: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the gradients of x and of the norm's weight. Only a norm needs `x`. `amax` receives the first's."""
    (cos, sin), size = _tables(rotation, len(gradient)), rotation.cos.shape[1]
    rotated = gradient[..., :size] * cos - rotate_half(gradient[..., :size] * sin, rotation.is_interleaved)
    grad_x, grad_weight = torch.cat([rotated, gradient[..., size:]], dim=-1), None
    if norm is not None and x is not None:
        rows = _norm_rows(x, rotation)
        grad_x, grad_weight, _ = exact_gradients(_norm_rows(grad_x, rotation), rows, statistics_of(rows, norm), norm)
    grad_x = grad_x.reshape(gradient.shape).to(gradient.dtype)
    amax.copy_(amax_of(grad_x))
    return grad_x, grad_weight

"""Reference split of a GEMM's output [T, (Q + 2K) * D] into query, key and value, with optional QK-norm, then RoPE."""

from typing import NamedTuple

import torch

from fp8cli.kernels.cast.tensorwise import amax_of
from fp8cli.kernels.fused.norm import rms_norm_backward


class Heads(NamedTuple):
    queries: int  # Q, the number of query heads
    keys: int  # K, the number of key heads, and of value heads
    size: int  # D
    eps: float  # epsilon of the QK-norms


class Rotation(NamedTuple):
    """The RoPE tables, and the weights of the optional per-head RMSNorms."""

    cos: torch.Tensor  # [T, D], or [S, D] if all sequences of the batch have the same S positions
    sin: torch.Tensor
    query_norm: torch.Tensor | None  # [D], the norm's weight
    key_norm: torch.Tensor | None


def rotate_half(x: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def _split(qkv: torch.Tensor, heads: Heads) -> tuple[torch.Tensor, ...]:
    return qkv.float().unflatten(1, (-1, heads.size)).split_with_sizes([heads.queries, heads.keys, heads.keys], dim=1)


def _angles(rotation: Rotation, tokens: int) -> list[torch.Tensor]:
    return [x.float().repeat(tokens // len(x), 1)[:, None] for x in (rotation.cos, rotation.sin)]


def _inverse_rms(x: torch.Tensor, heads: Heads) -> torch.Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + heads.eps)


def rotate(qkv: torch.Tensor, rotation: Rotation, heads: Heads) -> list[torch.Tensor]:
    """Return the rotated query and key, and the value, each [T, heads, D]."""
    (cos, sin), (*query_and_key, value), results = _angles(rotation, len(qkv)), _split(qkv, heads), []
    for x, weight in zip(query_and_key, rotation[2:], strict=True):
        x = x if weight is None else x * _inverse_rms(x, heads) * weight.float()
        results.append((x * cos + rotate_half(x) * sin).to(qkv.dtype))
    return [*results, value.to(qkv.dtype, copy=True, memory_format=torch.contiguous_format)]


def rotate_backward(
    gradients: list[torch.Tensor], qkv: torch.Tensor | None, rotation: Rotation, heads: Heads, amax: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the gradients of qkv and of the norms' weights [2, D], which need `qkv`. `amax` receives the first's."""
    (cos, sin), parts, norms = _angles(rotation, len(gradients[0])), [], []
    for index, weight in enumerate(rotation[2:]):
        gradient = gradients[index] * cos - rotate_half(gradients[index] * sin)
        if weight is not None and qkv is not None:
            x = _split(qkv, heads)[index]
            gradient, grad_weight = rms_norm_backward(gradient, x, _inverse_rms(x, heads), weight)
            norms.append(grad_weight)
        parts.append(gradient.to(gradients[2].dtype))
    result = torch.cat([*parts, gradients[2]], dim=1).flatten(1)
    amax.copy_(amax_of(result))
    return result, torch.stack(norms) if norms else None

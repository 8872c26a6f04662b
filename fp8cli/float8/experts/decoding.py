"""Runs stored experts on the few tokens of a step of generation, without the sorting and casts of grouped GEMMs."""

from typing import Any

import torch

from fp8cli.compat import hf_experts
from fp8cli.float8.experts.weights import StackedProjection
from fp8cli.float8.frozen_linear import may_skip_cast, weight_only_linear
from fp8cli.float8.spec import Spec

_MOST_TOKENS = 64  # Each token reads its experts' weights anew, so more tokens are better grouped by expert.


def should_decode(x: torch.Tensor, up: StackedProjection, spec: Spec) -> bool:
    """Return whether `decode` should take the tokens x [T, H], whose shape no longer shows a step of generation."""
    is_stored = up.frozen_scale is not None
    return is_stored and may_skip_cast(spec) and not torch.is_grad_enabled() and 0 < len(x) <= _MOST_TOKENS


def decode(
    module: Any,
    projections: tuple[StackedProjection, StackedProjection],
    float8: torch.dtype,
    x: torch.Tensor,  # [T, H]
    choices: torch.Tensor,  # [T, k]
    weights: torch.Tensor,  # [T, k]
) -> torch.Tensor:
    """Send each token through its experts, one row for each, and sum by `weights` into [T, H]."""
    experts = choices.flatten()

    def project(layer: StackedProjection, rows: torch.Tensor) -> torch.Tensor:
        out = weight_only_linear(rows, layer.weight.view(float8), layer.frozen_scale, layer.bias, experts)
        if layer.lora_a is None:
            return out
        return out + (rows[:, None] @ layer.lora_a[experts].mT @ layer.lora_b[experts])[:, 0]

    up, down = projections
    hidden = project(up, x[:, None].expand(-1, choices.shape[1], -1).flatten(0, 1))
    out = project(down, hf_experts.gate_of(module)(hidden).to(hidden.dtype))
    if getattr(module, "has_post_expert_norm", False):
        out = hf_experts.apply_post_expert_norm(module, out, experts)
    return (out.unflatten(0, choices.shape) * weights[..., None]).sum(1)

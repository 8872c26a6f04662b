"""Float8 experts, registered as an experts implementation in transformers. They apply the model's own gate."""

import copy
import functools
from typing import Any

import torch

from fp8cli.compat import hf_experts
from fp8cli.compat.fsdp import is_fsdp_managed, is_shard
from fp8cli.errors import Fp8Error
from fp8cli.float8.experts.gate import has_swiglu, weighted_swiglu
from fp8cli.float8.experts.projection import project
from fp8cli.float8.experts.routing import route
from fp8cli.float8.linear import Float8Layer
from fp8cli.float8.spec import Spec, is_emulated
from fp8cli.kernels.moe.grouped import BAND
from fp8cli.model.experts import projection_names

IMPLEMENTATION = "fp8cli"


def experts_gemm(
    module: Any, spec: Spec, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Send tokens x [T, H] through their experts `choices` [T, k], and sum by `weights` [T, k] into [T, H]."""
    (up, up_bias), (down, down_bias) = (
        (getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None)
        for name in projection_names(module)
    )
    if is_shard(up) or hf_experts.is_expert_parallel(module):
        raise Fp8Error("These float8 experts were split over GPUs, which they cannot run under. --exclude them.")
    experts = up.shape[0]
    # An index beyond the last expert means no expert.
    weights, choices = weights.masked_fill(choices >= experts, 0.0), choices.clamp(max=experts - 1)
    groups = route(choices, experts)
    args = (groups, spec, module.is_transposed, is_fsdp_managed(module))

    hidden = project(x, up, *args, gathers=True)  # [P, 2I], or [P, I] without a gate
    dtype = hidden.dtype
    if up_bias is not None:
        band_bias = _one_hot(groups.owners, experts, dtype) @ up_bias.to(dtype)
        hidden = (hidden.unflatten(0, (-1, BAND)) + band_bias[:, None]).flatten(0, 1)
    gate = hf_experts.gate_of(module)

    if getattr(module, "has_post_expert_norm", False):
        out = project(gate(hidden).to(dtype), down, *args)[groups.slots.flatten()]
        out = out if down_bias is None else out + down_bias[choices.flatten()]
        out = hf_experts.apply_post_expert_norm(module, out, choices.flatten()).unflatten(0, choices.shape)
        return (out * weights[..., None]).sum(1).to(x.dtype)
    # The down projection is linear, so the routing weights go before it. Their gradient then does not need its output.
    row_weights = weights.new_zeros(hidden.shape[0]).scatter(0, groups.slots.flatten(), weights.flatten())
    if getattr(module, "_has_swiglu", False) and dtype != torch.float64:
        hidden = weighted_swiglu(hidden, row_weights, is_emulated(x, spec))
    else:
        hidden = gate(hidden).to(dtype) * row_weights[:, None].to(dtype)
    out = project(hidden, down, *args, sums=True)
    if down_bias is not None:
        expert_weights = weights.new_zeros(x.shape[0], experts).scatter_add(1, choices.long(), weights)
        out = out + expert_weights.to(dtype) @ down_bias.to(dtype)
    return out.to(x.dtype)


def _one_hot(indices: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
    """Return one-hot rows [len(indices), count]. Unlike indexing, a GEMM sums gradients in float32 and in order."""
    return (indices[:, None] == torch.arange(count, device=indices.device)).to(dtype)


def _implementation(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    return experts_gemm(module, module.float8, hidden_states, top_k_index, top_k_weights)


hf_experts.register_implementation(IMPLEMENTATION, _implementation)


class Float8Experts(Float8Layer):
    """A mixin for a model's experts class, whose `forward` looks up the implementation in `self.config`."""

    config: Any
    bias = None

    @property
    def weight(self) -> Any:
        """The first projection's weight, since every Float8Layer must have a `weight`."""
        return getattr(self, projection_names(self)[0])

    def use_float8(self) -> None:
        """Select the float8 implementation on a copy of the config, as the original is shared and gets saved."""
        plain, self.config = self.config, copy.copy(self.config)
        hf_experts.set_implementation(self.config, IMPLEMENTATION)
        vars(self).update(_plain_config=plain, _has_swiglu=has_swiglu(self))

    def leave_float8(self) -> None:
        self.config = vars(self).pop("_plain_config")
        del self._has_swiglu

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_experts, (self.plain_class,), self.__getstate__()


@functools.cache
def experts_class(cls: type) -> type[Float8Experts]:
    return type(f"Float8{cls.__name__}", (Float8Experts, cls), {"plain_class": cls, "__module__": __name__})


def _new_experts(cls: type) -> Any:
    return object.__new__(experts_class(cls))

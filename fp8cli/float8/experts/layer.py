"""Float8 experts, as one more implementation in transformers' registry. The gate stays the model's own."""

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
    """Tokens x [T, H] through the experts that they chose [T, k], weighted [T, k] and added up."""
    (up, up_bias), (down, down_bias) = (
        (getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None)
        for name in projection_names(module)
    )
    if is_shard(up) or hf_experts.is_expert_parallel(module):
        raise Fp8Error("These float8 experts were split over GPUs, which they cannot run under. --exclude them.")
    experts = up.shape[0]
    # A choice beyond the last expert stands for none.
    weights, choices = weights.masked_fill(choices >= experts, 0.0), choices.clamp(max=experts - 1)
    groups = route(choices, experts)
    how = (groups, spec, module.is_transposed, is_fsdp_managed(module))

    hidden = project(x, up, *how, gathers=True)
    dtype = hidden.dtype
    if up_bias is not None:
        by_band = _one_hot(groups.owners, experts, dtype) @ up_bias.to(dtype)
        hidden = (hidden.unflatten(0, (-1, BAND)) + by_band[:, None]).flatten(0, 1)
    gate = hf_experts.gate_of(module)

    if getattr(module, "has_post_expert_norm", False):
        out = project(gate(hidden).to(dtype), down, *how)[groups.slots.flatten()]
        out = out if down_bias is None else out + down_bias[choices.flatten()]
        out = hf_experts.apply_post_expert_norm(module, out, choices.flatten()).unflatten(0, choices.shape)
        return (out * weights[..., None]).sum(1).to(x.dtype)
    # The projection is linear, so the weights can go before it, and its output is not needed for their gradient.
    by_row = weights.new_zeros(hidden.shape[0]).scatter(0, groups.slots.flatten(), weights.flatten())
    if getattr(module, "_has_swiglu", False) and dtype != torch.float64:
        hidden = weighted_swiglu(hidden, by_row, is_emulated(x, spec))
    else:
        hidden = gate(hidden).to(dtype) * by_row[:, None].to(dtype)
    out = project(hidden, down, *how, sums=True)
    if down_bias is not None:
        by_expert = weights.new_zeros(x.shape[0], experts).scatter_add(1, choices.long(), weights)
        out = out + by_expert.to(dtype) @ down_bias.to(dtype)
    return out.to(x.dtype)


def _one_hot(indices: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
    """To pick rows by a product, whose gradient is summed in float32 and in a fixed order."""
    return (indices[:, None] == torch.arange(count, device=indices.device)).to(dtype)


def _implementation(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    return experts_gemm(module, module.float8, hidden_states, top_k_index, top_k_weights)


hf_experts.register_implementation(IMPLEMENTATION, _implementation)


class Float8Experts(Float8Layer):
    """Put in front of a model's own class, whose `forward` looks the implementation up in `self.config`."""

    config: Any
    bias = None

    @property
    def weight(self) -> Any:
        """Every float8 layer has one. This is the first projection's."""
        return getattr(self, projection_names(self)[0])

    def use_float8(self) -> None:
        """The model's config is shared by all layers, and gets saved. So this one takes a copy."""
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

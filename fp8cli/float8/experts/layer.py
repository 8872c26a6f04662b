"""Float8 experts, registered as an experts implementation in transformers. They apply the model's own gate."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fp8cli.compat import hf_experts
from fp8cli.compat.fsdp import is_fsdp_managed, is_shard
from fp8cli.errors import Fp8Error
from fp8cli.float8.derived import DerivedLayer, derived_class
from fp8cli.float8.experts.decoding import decode, should_decode
from fp8cli.float8.experts.fused import fused_experts
from fp8cli.float8.experts.gate import weighted_swiglu
from fp8cli.float8.experts.projection import project
from fp8cli.float8.experts.routing import route
from fp8cli.float8.experts.weights import Adapters, StackedProjection, projections_of, stored_dtype
from fp8cli.float8.spec import Spec, is_emulated
from fp8cli.kernels.layouts import padded
from fp8cli.kernels.moe.grouped import BAND, Groups
from fp8cli.model.activations import Gate, describe_gate
from fp8cli.model.experts import projection_names

IMPLEMENTATION = "fp8cli"


def experts_gemm(
    module: Any, spec: Spec, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor, adapters: Adapters
) -> torch.Tensor:
    """Send tokens x [T, H] through their experts `choices` [T, k], and sum by `weights` [T, k] into [T, H]."""
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    up, down = projections_of(module, {name: (a.to(dtype), b.to(dtype)) for name, (a, b) in adapters.items()})
    if is_shard(up.weight) or hf_experts.is_expert_parallel(module):
        raise Fp8Error("These float8 experts were split over GPUs, which they cannot run under. --exclude them.")
    experts = up.weight.shape[0]
    # An index beyond the last expert means no expert.
    weights, choices = weights.masked_fill(choices >= experts, 0.0), choices.clamp(max=experts - 1)
    if should_decode(x, up, spec):
        return decode(module, (up, down), stored_dtype(spec.arch), x.to(dtype), choices, weights).to(x.dtype)
    groups = route(choices, experts)
    # The down projection is linear, so the routing weights go before it. Their gradient then does not need its output.
    row_weights = weights.new_zeros(groups.tokens.shape).scatter(0, groups.slots.flatten(), weights.flatten())
    if _is_fused(spec) and x.numel():
        layout = (module.is_transposed, _saves_casts(module, (up, down)))
        description: Any = module.float8_gate if runs_our_implementation(module) else describe_gate(module)
        out = fused_experts(x, row_weights, (up, down), groups, description, spec, *layout)
    else:
        spec = _without_float8(spec) if _is_fused(spec) else spec
        projection = functools.partial(_project, module, groups, spec)
        hidden = projection(up, x, gathers=True)  # [P, 2I], or [P, I] without a gate
        if up.bias is not None:
            band_bias = _one_hot(groups.owners, experts, hidden.dtype) @ up.bias.to(hidden.dtype)
            hidden = (hidden.unflatten(0, (-1, BAND)) + band_bias[:, None]).flatten(0, 1)
        gate = hf_experts.gate_of(module)
        if getattr(module, "has_post_expert_norm", False):
            out = projection(down, gate(hidden).to(hidden.dtype))[groups.slots.flatten()]
            out = out if down.bias is None else out + down.bias[choices.flatten()]
            out = hf_experts.apply_post_expert_norm(module, out, choices.flatten()).unflatten(0, choices.shape)
            return (out * weights[..., None]).sum(1).to(x.dtype)
        if getattr(module, "float8_gate", None) == Gate() and hidden.dtype != torch.float64:
            hidden = weighted_swiglu(hidden, row_weights, is_emulated(x, spec))
        else:
            hidden = gate(hidden).to(hidden.dtype) * row_weights[:, None].to(hidden.dtype)
        out = projection(down, hidden, sums=True)
    if down.bias is not None:
        expert_weights = weights.new_zeros(x.shape[0], experts).scatter_add(1, choices.long(), weights)
        out = out + expert_weights.to(dtype) @ down.bias.to(dtype)
    return out.to(x.dtype)


def _is_fused(spec: Spec) -> bool:
    """Return whether the plan chose the fused experts, which alone scale a gradient by tensor."""
    return spec.grad_weight is not None and spec.grad_weight[0].granularity == "tensor"


def _saves_casts(module: Any, layers: Sequence[StackedProjection]) -> bool:
    """Return whether to hold the weights' casts until backward, in the room that their gradients will take there."""
    trains = torch.is_grad_enabled() and all(layer.weight.requires_grad for layer in layers)
    return trains and not is_fsdp_managed(module) and not module.accumulates_gradients


def _without_float8(spec: Spec) -> Spec:
    return spec._replace(forward=None, grad_input=None, grad_weight=None)


def _project(
    module: Any,
    groups: Groups,
    spec: Spec,
    layer: StackedProjection,
    x: torch.Tensor,
    gathers: bool = False,
    sums: bool = False,
) -> torch.Tensor:
    """Project by torch's grouped GEMMs, without the bias. The adapters' GEMMs stay in high precision."""
    layout = (module.is_transposed, is_fsdp_managed(module))
    out = project(x, layer.weight, groups, spec, *layout, gathers, sums, layer.frozen_scale)
    if layer.lora_a is None:
        return out
    rank, exact = layer.lora_a.shape[1], _without_float8(spec)
    a, b = (F.pad(factor, (0, 0, 0, padded(rank) - rank)) for factor in (layer.lora_a, layer.lora_b))
    return out + project(project(x, a, groups, exact, gathers=gathers), b, groups, exact, is_transposed=True, sums=sums)


def _one_hot(indices: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
    """Return one-hot rows [len(indices), count]. Unlike indexing, a GEMM sums gradients in float32 and in order."""
    return (indices[:, None] == torch.arange(count, device=indices.device)).to(dtype)


def _implementation(
    module: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    adapters: Adapters | None = None,
) -> torch.Tensor:
    spec = module.float8 if isinstance(module, Float8Experts) else module.plain_spec
    return experts_gemm(module, spec, hidden_states, top_k_index, top_k_weights, adapters or {})


def _select_implementation(module: Any) -> None:
    """Select ours on a copy of the config, as the original is shared and gets saved."""
    module.config = copy.copy(module.config)
    hf_experts.set_implementation(module.config, IMPLEMENTATION)
    vars(module)["float8_gate"] = describe_gate(module)


def runs_our_implementation(module: Any) -> bool:
    return isinstance(module, Float8Experts) or "plain_spec" in vars(module)


def take_over(module: Any, spec: Spec) -> None:
    """Run experts by this implementation even while they are not in float8, as adapters and stored weights need."""
    _select_implementation(module)
    vars(module)["plain_spec"] = spec


hf_experts.register_implementation(IMPLEMENTATION, _implementation)


class Float8Experts(DerivedLayer):
    """A mixin for a model's experts class, whose `forward` looks up the implementation in `self.config`."""

    config: Any
    bias = None
    accumulates_gradients = False  # A loop may set this, if its weights' gradients exist during a forward pass.

    @property
    def weight(self) -> Any:
        """The first projection's weight, since every Float8Layer must have a `weight`."""
        return getattr(self, projection_names(self)[0])

    def use_float8(self) -> None:
        vars(self)["_plain_config"] = self.config
        _select_implementation(self)

    def leave_float8(self) -> None:
        self.config = vars(self).pop("_plain_config")
        vars(self).pop("accumulates_gradients", None)
        if "plain_spec" not in vars(self):
            vars(self).pop("float8_gate", None)


def _new_experts(cls: type) -> Any:
    """The pickles of earlier releases name this function."""
    return object.__new__(derived_class(Float8Experts, cls))

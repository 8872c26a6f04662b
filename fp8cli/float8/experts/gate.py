"""The experts' usual activation, SwiGLU, fused with the routing weights: one kernel forward and one backward."""

from typing import Any

import torch
import torch.nn.functional as F

from fp8cli.compat.hf_experts import gate_of
from fp8cli.compat.torch_ops import define_op
from fp8cli.float8.probe import isolated_torch_state
from fp8cli.kernels.dispatch import kernels_for
from fp8cli.kernels.moe import weighted_swiglu as references

_CPU = torch.device("cpu")


def has_swiglu(module: Any) -> bool:
    """Return whether the experts' gate is plain SwiGLU, by running it on values large enough to hit any clamp."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return False
    if any(True for child in module.children() for _ in child.parameters()):  # For example, a learned activation.
        return False
    with isolated_torch_state(_CPU), torch.no_grad():
        x = torch.randn(4, 32, generator=torch.Generator().manual_seed(0), device=_CPU, dtype=torch.float32)
        x *= torch.tensor([[1e-2], [1], [10], [1e3]], device=_CPU)
        try:
            return torch.allclose(gate_of(module)(x.clone()), F.silu(x[:, :16]) * x[:, 16:])
        except Exception:
            return False


def weighted_swiglu(gate_up: torch.Tensor, weights: torch.Tensor, emulated: bool) -> torch.Tensor:
    """Return silu(gate) * up * weights as [P, I], from gate_up [P, 2I] and the routing weights [P]."""
    return _WeightedSwiglu.apply(gate_up, weights.float(), emulated)


class _WeightedSwiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: torch.Tensor, weights: torch.Tensor, emulated: bool) -> torch.Tensor:
        ctx.save_for_backward(gate_up, weights)
        ctx.emulated = emulated
        return torch.ops.fp8cli.weighted_swiglu(gate_up, weights, emulated)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate_up, weights = ctx.saved_tensors
        grad_gate_up, grad_weights = torch.ops.fp8cli.weighted_swiglu_backward(gradient, gate_up, weights, ctx.emulated)
        return grad_gate_up, grad_weights, None


def _forward(gate_up: torch.Tensor, weights: torch.Tensor, emulated: bool) -> torch.Tensor:
    return kernels_for(references, gate_up, emulated).forward(gate_up.contiguous(), weights.contiguous())


def _backward(gradient: torch.Tensor, gate_up: torch.Tensor, weights: torch.Tensor, emulated: bool) -> Any:
    return kernels_for(references, gate_up, emulated).backward(*(x.contiguous() for x in (gradient, gate_up, weights)))


# The ops are opaque, because the compiler would split the backward pass into two slower kernels.
define_op(
    "weighted_swiglu(Tensor gate_up, Tensor weights, bool emulated) -> Tensor",
    _forward,
    lambda gate_up, *_: gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2)),
)
define_op(
    "weighted_swiglu_backward(Tensor gradient, Tensor gate_up, Tensor weights, bool emulated) -> (Tensor, Tensor)",
    _backward,
    lambda _gradient, gate_up, weights, _: (gate_up.new_empty(gate_up.shape), weights.new_empty(weights.shape)),
)

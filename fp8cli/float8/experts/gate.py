"""The experts' usual activation, SwiGLU, fused with the routing weights: one kernel forward and one backward."""

from typing import Any

import torch

from fp8cli.compat.torch_ops import define_op
from fp8cli.kernels.dispatch import kernels_for
from fp8cli.kernels.moe import weighted_swiglu as references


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

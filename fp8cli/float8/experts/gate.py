"""The gate that most experts have, SwiGLU, as one kernel each way with the routing weights."""

from typing import Any

import torch
import torch.nn.functional as F

from fp8cli.float8.probe import apart_from_the_caller
from fp8cli.kernels import weighted_swiglu as twins
from fp8cli.kernels.dispatch import kernels_for

_CPU = torch.device("cpu")


def has_swiglu(module: Any) -> bool:
    """By trying its gate, on values large enough to meet any clamp."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return False
    if any(True for child in module.children() for _ in child.parameters()):  # such as an activation that learns
        return False
    with apart_from_the_caller(_CPU), torch.no_grad():
        x = torch.randn(4, 32, generator=torch.Generator().manual_seed(0), device=_CPU, dtype=torch.float32)
        x *= torch.tensor([[1e-2], [1], [10], [1e3]], device=_CPU)
        try:
            return torch.allclose(module._apply_gate(x.clone()), F.silu(x[:, :16]) * x[:, 16:])
        except Exception:
            return False


def weighted_swiglu(gate_up: torch.Tensor, weights: torch.Tensor, emulated: bool) -> torch.Tensor:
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


def _define(name: str, function: str, schema: str) -> None:
    def run(*arguments: Any) -> Any:
        *tensors, emulated = arguments
        return getattr(kernels_for(twins, tensors[0], emulated), function)(*(x.contiguous() for x in tensors))

    _library.define(name + schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8cli::{name}", lambda *x: getattr(twins, function)(*x[:-1]), lib=_library)


# Opaque, as the compiler makes two slower kernels of the backward pass.
_library = torch.library.Library("fp8cli", "FRAGMENT")
_define("weighted_swiglu", "forward", "(Tensor gate_up, Tensor weights, bool emulated) -> Tensor")
_define(
    "weighted_swiglu_backward",
    "backward",
    "(Tensor gradient, Tensor gate_up, Tensor weights, bool emulated) -> (Tensor, Tensor)",
)

"""Reference silu(gate) * up * weight and its gradients, in float32. `gate_up` is [P, 2I], and `weights` is [P]."""

import torch


def forward(gate_up: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return (gate * gate.sigmoid() * up * weights[:, None]).to(gate_up.dtype)


def backward(gradient: torch.Tensor, gate_up: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradients of `gate_up` and of `weights`."""
    gate, up = gate_up.float().chunk(2, dim=1)
    sigmoid = gate.sigmoid()
    silu, weighted = gate * sigmoid, gradient.float() * weights[:, None]
    halves = [weighted * up * (sigmoid + silu * (1 - sigmoid)), weighted * silu]
    return torch.cat(halves, dim=1).to(gate_up.dtype), (gradient * silu * up).sum(1)

"""silu(gate) * up * weight and its gradients, in float32. Gate and up lie side by side, as [P, 2I]; weights are [P]."""

import torch


def forward(gate_up: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return (gate * gate.sigmoid() * up * weights[:, None]).to(gate_up.dtype)


def backward(gradient: torch.Tensor, gate_up: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    gate, up = gate_up.float().chunk(2, dim=1)
    sigmoid = gate.sigmoid()
    silu, weighted = gate * sigmoid, gradient.float() * weights[:, None]
    halves = [weighted * up * (sigmoid + silu * (1 - sigmoid)), weighted * silu]
    return torch.cat(halves, dim=1).to(gate_up.dtype), (gradient * silu * up).sum(1)

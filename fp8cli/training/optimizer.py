"""AdamW for bf16 weights and moments, with gradient clipping folded into its one pass."""

import math
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from fp8cli.kernels.adamw import Update, adamw_twin
from fp8cli.kernels.dispatch import uses_triton


class AdamW(torch.optim.Optimizer):
    """Moments have their parameter's dtype, bf16 or float32. The rounding depends on the seed and the step alone."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "seed": seed})
        self._gradient_scale: torch.Tensor | None = None
        self.gradient_norms: dict[torch.Tensor, torch.Tensor] = {}  # by parameter, as of the last `clip`
        for parameter in self.parameters():
            if parameter.dtype not in (torch.bfloat16, torch.float32):
                raise TypeError(f"AdamW takes bfloat16 and float32 parameters, not {parameter.dtype}")

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def state_of(self, parameter: torch.Tensor) -> dict[str, Any]:
        state = self.state[parameter]
        if not state:
            parameter.data = parameter.data.contiguous()
            state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
        return state

    def clip(self, max_norm: float) -> torch.Tensor:
        """The gradient's norm. The next step scales it down to `max_norm` (0: no limit), or skips a non-finite one."""
        gradients = {parameter: parameter.grad for parameter in self.parameters() if parameter.grad is not None}
        norms = torch._foreach_norm(list(gradients.values()), 2, dtype=torch.float32)
        self.gradient_norms = dict(zip(gradients, norms, strict=True))
        norm = torch.linalg.vector_norm(torch.stack(norms))
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0) if max_norm else torch.ones_like(norm)
        self._gradient_scale = torch.where(norm.isfinite(), scale, torch.nan)
        return norm

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        scale, self._gradient_scale = self._gradient_scale, None
        members = [(group, parameter) for group in self.param_groups for parameter in group["params"]]
        for index, (group, parameter) in enumerate(members):
            if parameter.grad is None or not parameter.numel():
                continue
            if scale is None:
                scale = parameter.new_ones((), dtype=torch.float32)
            state = self.state_of(parameter)
            state["step"] += 1
            key = zlib.crc32(f"{group['seed']} {state['step']} {index}".encode()) >> 1  # fits int32
            update = adamw_twin
            if uses_triton(parameter):
                from fp8cli.kernels.adamw_triton import adamw as update
            moments = state["exp_avg"], state["exp_avg_sq"]
            update(parameter, parameter.grad, *moments, scale, _scalars(group, state["step"]), key)


def _scalars(group: dict[str, Any], step: int) -> Update:
    beta1, beta2 = map(float, group["betas"])
    return Update(
        beta1=beta1,
        one_minus_beta1=1 - beta1,
        beta2=beta2,
        one_minus_beta2=1 - beta2,
        step_size=group["lr"] / (1 - beta1**step),
        second_correction=1 / math.sqrt(1 - beta2**step),
        eps=float(group["eps"]),
        decay=float(group["lr"] * group["weight_decay"]),
    )

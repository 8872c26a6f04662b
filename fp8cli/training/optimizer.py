"""AdamW for bf16 weights and moments, with gradient clipping folded into its one pass."""

import math
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from fp8cli.kernels.adamw import Update, adamw_twin
from fp8cli.kernels.dispatch import uses_triton
from fp8cli.kernels.moments import runs_in

_OWN_LAUNCH = 2**24  # values, from which a gradient's norm is worth one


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
        in_8_bits: bool = False,
    ) -> None:
        """`in_8_bits` keeps the moments of matrices as `kernels.moments` describes."""
        self.in_8_bits = in_8_bits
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
            dtype = self._moment_dtype(parameter)
            state.update(
                step=0, **{name: torch.zeros_like(parameter, dtype=dtype) for name in ("exp_avg", "exp_avg_sq")}
            )
            if dtype == torch.uint8:
                state["scales"] = parameter.new_zeros((runs_in(parameter.numel()), 2), dtype=torch.float32)
        return state

    def state_bytes(self) -> int:
        return sum(2 * p.numel() * self._moment_dtype(p).itemsize for p in self.parameters())

    def _moment_dtype(self, parameter: torch.Tensor) -> torch.dtype:
        return torch.uint8 if self.in_8_bits and parameter.ndim >= 2 else parameter.dtype

    def clip(self, max_norm: float) -> torch.Tensor:
        """The gradient's norm. The next step scales it down to `max_norm` (0: no limit), or skips a non-finite one."""
        gradients = {parameter: parameter.grad for parameter in self.parameters() if parameter.grad is not None}
        self.gradient_norms = _norms(gradients)
        norm = torch.linalg.vector_norm(torch.stack(list(self.gradient_norms.values())))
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
            update(parameter, parameter.grad, *moments, scale, _scalars(group, state["step"]), key, state.get("scales"))


def _norms(gradients: dict[torch.Tensor, torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    large = {p: x for p, x in gradients.items() if x.numel() >= _OWN_LAUNCH and uses_triton(x)}
    small = {p: x for p, x in gradients.items() if p not in large}
    norms = list(torch._foreach_norm(list(small.values()), 2, dtype=torch.float32)) if small else []
    if large:
        from fp8cli.kernels import squares_triton

        norms += squares_triton.norms(list(large.values()))
    return dict(zip((*small, *large), norms, strict=True))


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

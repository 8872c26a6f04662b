"""AdamW for bf16 weights and moments, with gradient clipping folded into its one pass."""

import functools
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8cli.compat.fsdp import is_shard, local_shard, shard_offset
from fp8cli.compat.torch_ops import foreach_div, foreach_norm
from fp8cli.errors import Fp8Error
from fp8cli.float8.known_norms import KnownNorms
from fp8cli.kernels.dispatch import kernels_for, uses_triton
from fp8cli.kernels.optim import adamw
from fp8cli.kernels.optim.adamw import Update
from fp8cli.kernels.optim.moments import runs_in
from fp8cli.training.memory.host import pinned_zeros

MOMENTS = ("exp_avg", "exp_avg_sq")
_TRITON_NORM_NUMEL = 2**24  # From this size on, a gradient's norm is worth a kernel launch of its own.


class GradientNorms(NamedTuple):
    parameters: Sequence[torch.Tensor]
    norms: torch.Tensor


class AdamW(torch.optim.Optimizer):
    """AdamW whose moments have their parameter's dtype, bf16 or float32, and cover only this rank's shard.

    Stochastic rounding depends on the seed, the step and a value's index in its whole tensor, so replicas stay equal.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        seed: int = 0,
        in_8_bits: bool = False,
        device: torch.device | None = None,
        host_share: float = 0.0,
    ) -> None:
        """With `in_8_bits`, the moments of matrices take a byte each, as `kernels.optim.moments` describes.

        Parameters that are offloaded from `device` go there for their update, one at a time, with their moments.
        Of the other moments, at least `host_share` stay in pinned host memory, and stream through the kernel.
        """
        self.in_8_bits, self.device = in_8_bits, device
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "seed": seed})
        self._gradient_scale: torch.Tensor | None = None
        self._on_host = _largest(self.parameters(), host_share)
        self.gradient_norms = GradientNorms([], torch.empty(0))  # as of the last `clip`
        self.known_norms = KnownNorms()  # The backward pass may record these.
        for parameter in self.parameters():
            if parameter.dtype not in (torch.bfloat16, torch.float32):
                raise TypeError(f"AdamW takes bfloat16 and float32 parameters, not {parameter.dtype}")

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def state_of(self, parameter: torch.Tensor) -> dict[str, Any]:
        """Return the parameter's step count and moments, allocating them on first use."""
        state = self.state[parameter]
        if not state:
            if not is_shard(parameter):
                parameter.data = parameter.data.contiguous()
            own, dtype = local_shard(parameter), self._moment_dtype(parameter)
            zeros: Any = functools.partial(torch.zeros, device=own.device)
            if self._is_offloaded(own) or parameter in self._on_host:
                zeros = functools.partial(pinned_zeros, device=self.device or own.device)
            state.update(step=0, **{name: zeros(own.shape, dtype=dtype) for name in MOMENTS})
            if dtype == torch.uint8:
                state["scales"] = zeros((runs_in(own.numel()), 2), dtype=torch.float32)
        return state

    def state_bytes(self) -> int:
        """Return the size of the moments, summed over all shards."""
        return sum(2 * p.numel() * self._moment_dtype(p).itemsize for p in self.parameters())

    def bytes_to_allocate(self) -> int:
        """Return the size of the moments that the next step will add to an unsharded model's device."""
        new = [p for p in self.parameters() if not self.state.get(p) and p not in self._on_host]
        return sum(2 * p.numel() * self._moment_dtype(p).itemsize for p in new)

    def _is_offloaded(self, tensor: torch.Tensor) -> bool:
        return self.device is not None and tensor.device.type != self.device.type

    def _moment_dtype(self, parameter: torch.Tensor) -> torch.dtype:
        return torch.uint8 if self.in_8_bits and parameter.ndim >= 2 else parameter.dtype

    def clip(self, max_norm: float, ranks: int = 1) -> torch.Tensor:
        """Return the gradient norm. `step` then clips it to `max_norm` (0: no limit), or skips a non-finite one."""
        gradients = {p: local_shard(p.grad) for p in self.parameters() if p.grad is not None}
        if not gradients:
            if not any(self.state.values()):
                raise Fp8Error("The first step reached no trained parameter. Train layers that this data runs through.")
            self.gradient_norms = GradientNorms([], torch.empty(0))
            return torch.zeros((), device=self.device)
        by_parameter = {p: norm for p in gradients if (norm := self.known_norms.of(p)) is not None}
        by_parameter |= _norms({p: x for p, x in gradients.items() if not (p in by_parameter or self._is_offloaded(x))})
        for parameter in gradients.keys() - by_parameter.keys():
            by_parameter |= _norms({parameter: gradients[parameter].to(self.device, non_blocking=True)})
        norms = torch.stack([by_parameter[parameter] for parameter in gradients])
        if ranks > 1:
            norms = _over_ranks(norms, list(gradients), ranks)
        self.gradient_norms = GradientNorms(list(gradients), norms)
        norm = torch.linalg.vector_norm(norms)
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0) if max_norm else torch.ones_like(norm)
        self._gradient_scale = torch.where(norm.isfinite(), scale, torch.nan)
        return norm

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        scale, self._gradient_scale = self._gradient_scale, None
        must_wait = False
        members = [(group, parameter) for group in self.param_groups for parameter in group["params"]]
        for index, (group, parameter) in enumerate(members):
            if parameter.grad is None or not parameter.numel():
                continue
            state = self.state_of(parameter)
            state["step"] += 1
            key = (zlib.crc32(f"{group['seed']} {state['step']} {index}".encode()) >> 1) + shard_offset(parameter)
            key = (key + 2**31) % 2**32 - 2**31  # This wraps the rounding's random key to int32.
            stored = [local_shard(parameter), *(state[name] for name in (*MOMENTS, "scales") if name in state)]
            if not stored[0].numel():
                continue
            gradient, working, is_offloaded = local_shard(parameter.grad), stored, self._is_offloaded(stored[1])
            # On NVIDIA, the kernel reads and writes pinned moments where they are, in both directions at once.
            is_copied = is_offloaded and not (uses_triton(stored[0]) and torch.version.cuda)
            if is_copied:
                gradient, *working = (x.to(self.device, non_blocking=True) for x in (gradient, *stored))
            if scale is None:
                scale = gradient.new_ones((), dtype=torch.float32)
            update = kernels_for(adamw, gradient).adamw
            weight, first, second, *scales = working
            update(weight, gradient, first, second, scale, _scalars(group, state["step"]), key, *scales)
            for home, tensor in zip(stored, working, strict=True) if is_copied else ():
                home.copy_(tensor, non_blocking=True)
            must_wait |= is_offloaded
        if must_wait:  # The host may read the offloaded tensors next.
            torch.accelerator.synchronize()


def _largest(parameters: Sequence[torch.Tensor], share: float) -> set[torch.Tensor]:
    """Return the fewest parameters that hold this share of all values."""
    chosen, missing = set(), share * sum(parameter.numel() for parameter in parameters)
    for parameter in sorted(parameters, key=lambda parameter: -parameter.numel()):
        if missing > 0:
            chosen.add(parameter)
            missing -= parameter.numel()
    return chosen


def _over_ranks(norms: torch.Tensor, parameters: Sequence[Any], ranks: int) -> torch.Tensor:
    """Combine the ranks' norms, counting a replicated value once. All ranks get the same bits."""
    copies = [ranks // p.device_mesh.shape[-1] if is_shard(p) else ranks for p in parameters]
    squares = torch.stack(foreach_div(norms.square().unbind(), copies))
    dist.all_reduce(squares)
    return squares.sqrt_()


def _norms(gradients: dict[torch.Tensor, torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    large = {p: x for p, x in gradients.items() if x.numel() >= _TRITON_NORM_NUMEL and uses_triton(x)}
    small = {p: x for p, x in gradients.items() if p not in large}
    norms = list(foreach_norm(list(small.values()), 2, dtype=torch.float32)) if small else []
    if large:
        from fp8cli.kernels.optim import grad_norm_triton

        norms += grad_norm_triton.norms(list(large.values()))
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

"""Reference AdamW update of one tensor: float32 arithmetic, then stochastic rounding where the storage is bf16.

bf16 keeps 8 bits, so rounding to nearest drops any change under 0.4% of a value: most weight updates at a
fine-tuning rate, and all of a second moment's decay at beta 0.999. Stochastic rounding keeps them on average.
"""

from typing import NamedTuple

import torch

from fp8cli.kernels.hashing import WORD, mix
from fp8cli.kernels.optim import moments


class Update(NamedTuple):
    """The scalars of one optimizer step, computed on the host."""

    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    step_size: float  # lr / (1 - beta1^t)
    second_correction: float  # 1 / sqrt(1 - beta2^t)
    eps: float
    decay: float  # lr * weight_decay


def round_stochastically(value: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Round float32 to values that bf16 holds: add 16 bits of noise below bf16's last bit, then truncate."""
    bits = value.view(torch.int32) + (noise & 0xFFFF).to(torch.int32)
    return (bits & -0x10000).view(torch.float32)


def adamw(
    weight: torch.Tensor,
    gradient: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
    gradient_scale: torch.Tensor,
    update: Update,
    key: int,
    scales: torch.Tensor | None = None,
) -> None:
    """Update the weight and both moments in place, unless `gradient_scale` is NaN. `key` seeds the rounding.

    With `scales`, the first and second moments are in the 8-bit format of `moments`.
    """
    if gradient_scale.isnan():
        return
    # For float32 storage, .float() is the tensor itself, and the arithmetic happens in place.
    g = gradient.float() * gradient_scale
    m, v = (first.float(), second.float()) if scales is None else moments.decode(first, second, scales)
    m.mul_(update.beta1).add_(g * update.one_minus_beta1)
    v.mul_(update.beta2).add_(g.mul_(g).mul_(update.one_minus_beta2))
    denominator = torch.sqrt(v, out=g).mul_(update.second_correction).add_(update.eps)
    change = torch.div(m, denominator, out=g).mul_(update.step_size)
    w = weight.float()
    if update.decay:
        change.add_(w * update.decay)
    w.sub_(change)
    if weight.dtype != torch.bfloat16 and scales is None:
        return
    index = torch.arange(weight.numel(), device=weight.device).view(weight.shape)
    noise = mix((index + key) & WORD)
    if weight.dtype == torch.bfloat16:
        weight.copy_(round_stochastically(w, noise))
    if scales is not None:
        encoded = moments.encode(m, v.sqrt_(), (noise >> 16, mix(noise)))
        for tensor, values in zip((first, second, scales), encoded, strict=True):
            tensor.copy_(values)
    else:
        first.copy_(round_stochastically(m, noise >> 16))
        second.copy_(round_stochastically(v, mix(noise)))

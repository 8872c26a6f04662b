"""Reference depthwise causal convolution with SiLU, over T packed tokens of C channels, within each sample."""

import torch
import torch.nn.functional as F


def convolve(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, positions: torch.Tensor) -> torch.Tensor:
    """Convolve x [T, C] with weight [C, taps], whose last tap is the token's own. `positions` [T] restart at 0."""
    taps, padded = weight.shape[1], F.pad(x.float(), (0, 0, weight.shape[1] - 1, 0))
    terms = (
        padded[tap : tap + len(x)] * weight[:, tap] * (positions >= taps - 1 - tap)[:, None] for tap in range(taps)
    )
    return F.silu(sum(terms, x.new_zeros(()) if bias is None else bias)).to(x.dtype)

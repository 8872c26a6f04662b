"""Reference cross-entropy in two passes over [T, V] logits: the softmax's denominator, then the gradient."""

import math

import torch
import torch.nn.functional as F

from fp8cli.kernels.layouts import Layouts, lay_out

IGNORED = -100  # the label of a token that has no loss
LOG2_E = math.log2(math.e)
VOCABULARY_BLOCK = 4096
CHUNK_ELEMENTS = 2**28  # the number of logits that exist at a time: 512 MiB in bf16
# Exponentials are multiplied by this and summed as integers, so the order of summation cannot change a bit.
FIXED_POINT = 2.0**30
# Below this exponent a probability is zero: subnormal results differ between implementations of exp2.
MIN_EXPONENT = -120.0


def block_sums(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the largest logit of each block of a row, and the fixed-point sum of exp(logit - largest): [T, blocks].

    NaN counts as inf, and a block with either gets the sum 1, so the row's loss is not finite.
    """
    blocks = F.pad(logits.float(), (0, -logits.shape[1] % VOCABULARY_BLOCK), value=-math.inf)
    blocks = blocks.nan_to_num(math.inf, math.inf, -math.inf).unflatten(1, (-1, VOCABULARY_BLOCK))
    max_logits = blocks.amax(-1)
    terms = blocks.sub_(max_logits[..., None]).mul_(LOG2_E).exp2_().mul_(FIXED_POINT).to(torch.int32)
    return max_logits, torch.where(max_logits.isfinite(), terms.sum(-1), 1)


def log_denominator(max_logits: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
    """Return each row's log-sum-exp [T], from the results of `block_sums`."""
    return torch.logsumexp(max_logits + (sums / FIXED_POINT).log(), dim=1)


def gradient_limit(dtype: torch.dtype) -> float:
    """Return the gradient's multiplier. Softmax minus one-hot lies in [-1, 1], so it is a constant for float8 too."""
    return torch.finfo(dtype).max if dtype.itemsize == 1 else 1.0


def write_gradient(
    logits: torch.Tensor,
    log_denominators: torch.Tensor,
    labels: torch.Tensor,
    straight: torch.Tensor | None,
    transposed: torch.Tensor | None,
) -> None:
    """Write (softmax - one-hot) * limit into `straight` [T, Vp] and `transposed` [Vp, Tp], padding included."""
    out = straight if straight is not None else transposed
    assert out is not None
    exponents = (logits.float() - log_denominators[:, None]).mul_(LOG2_E)
    gradient = exponents.exp2().masked_fill_(exponents < MIN_EXPONENT, 0.0)
    gradient[torch.arange(len(labels), device=labels.device), labels.clamp(min=0)] -= 1.0
    gradient.mul_(gradient_limit(out.dtype)).masked_fill_((labels == IGNORED)[:, None], 0.0)
    copies = lay_out(gradient.to(out.dtype), Layouts(straight is not None, transposed is not None))
    for destination, copy in zip((straight, transposed), copies, strict=True):
        if destination is not None:
            destination.copy_(copy)

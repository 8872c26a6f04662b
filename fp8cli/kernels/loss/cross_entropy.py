"""Reference cross-entropy in two passes over [T, V] logits: the softmax's denominator, then the gradient."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fp8cli.kernels.layouts import Layouts, ceil_div, lay_out

IGNORED = -100  # the label of a token that has no loss
LOG2_E = math.log2(math.e)
VOCABULARY_BLOCK = 4096
CHUNK_ELEMENTS = 2**28  # about how many logits exist at a time: 512 MiB in bf16
CHUNK_MULTIPLE = 128  # of its tokens, as block scales need
_FEWEST_GEMM_TOKENS = 4096  # These fill a GPU.
# Exponentials are multiplied by this and summed as integers, so the order of summation cannot change a bit.
FIXED_POINT = 2.0**30
# Below this exponent a probability is zero: subnormal results differ between implementations of exp2.
MIN_EXPONENT = -120.0


class LogitTransform(NamedTuple):
    """What a model does to its head's output x to get the logits: softcap * tanh(scale * x / softcap), or scale * x."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Return the float32 logits."""
        if self.softcap is None:
            return x.float() if self.scale == 1.0 else x.float() * self.scale
        # An infinite x would be capped, and so hidden. The last term makes it NaN.
        return (x.float() * (self.scale / self.softcap)).tanh_().mul_(self.softcap).add_(x * 0.0)

    def slope(self, logits: torch.Tensor) -> torch.Tensor | float:
        """Return the softcap's derivative where it gave these logits."""
        return 1.0 - (logits / self.softcap).square() if self.softcap else 1.0


UNCHANGED = LogitTransform()


def tokens_per_chunk(vocabulary: int) -> int:
    return max(round(CHUNK_ELEMENTS / vocabulary / CHUNK_MULTIPLE), 1) * CHUNK_MULTIPLE


def tokens_per_gemm(tokens: int, vocabulary: int, width: int) -> int:
    """Return for how many tokens the logits' float8 gradient is collected before its grad_input GEMM.

    Several GEMMs free that gradient sooner, but hold the weight's float8 copy [H, V] beside a chunk of logits.
    """
    chunk = tokens_per_chunk(vocabulary)
    part = ceil_div(_FEWEST_GEMM_TOKENS, chunk) * chunk
    return part if part + 2 * chunk + width < tokens + max(2 * chunk, width) else tokens


def blocks_shape(logits: torch.Tensor) -> tuple[int, int]:
    return len(logits), ceil_div(logits.shape[1], VOCABULARY_BLOCK)


def block_sums(
    logits: torch.Tensor, transform: LogitTransform = UNCHANGED, slope_sums: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the largest logit of each block of a row, and the fixed-point sum of exp(logit - largest): [T, blocks].

    NaN counts as inf, and a block with either gets the sum 1, so the row's loss is not finite. A float32 `slope_sums`
    [T, blocks] is filled with the same sums, but with each term weighted by the softcap's slope.
    """
    blocks = F.pad(transform(logits), (0, -logits.shape[1] % VOCABULARY_BLOCK), value=-math.inf)
    blocks = blocks.nan_to_num(math.inf, math.inf, -math.inf).unflatten(1, (-1, VOCABULARY_BLOCK))
    max_logits = blocks.amax(-1)
    if slope_sums is not None:
        slope_sums.copy_(((blocks - max_logits[..., None]).exp() * transform.slope(blocks)).nansum(-1))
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
    transform: LogitTransform = UNCHANGED,
) -> None:
    """Write (softmax - one-hot) * limit into `straight` [T, Vp] and `transposed` [Vp, Tp], padding included.

    That includes the slope of a softcap, but not the transform's scale, so that it still lies within the limit.
    """
    out = straight if straight is not None else transposed
    assert out is not None
    logits = transform(logits)
    exponents = (logits - log_denominators[:, None]).mul_(LOG2_E)
    gradient = exponents.exp2().masked_fill_(exponents < MIN_EXPONENT, 0.0)
    gradient[torch.arange(len(labels), device=labels.device), labels.clamp(min=0)] -= 1.0
    if transform.softcap:
        gradient *= transform.slope(logits)
    gradient.mul_(gradient_limit(out.dtype)).masked_fill_((labels == IGNORED)[:, None], 0.0)
    copies = lay_out(gradient.to(out.dtype), Layouts(straight is not None, transposed is not None))
    for destination, copy in zip((straight, transposed), copies, strict=True):
        if destination is not None:
            destination.copy_(copy)

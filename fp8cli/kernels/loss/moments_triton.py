"""The Triton version of the function in `moments`."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.loss.cross_entropy import VOCABULARY_BLOCK, LogitTransform, blocks_shape
from fp8cli.kernels.loss.cross_entropy_triton import load_block, readable_columns, transformed
from fp8cli.kernels.math_triton import LOG2_E


@triton.jit
def row_sums_kernel(
    logits_ptr: tl.tensor,  # [tokens, vocabulary], with rows `row_stride` apart
    log_denominators_ptr: tl.tensor,  # float32 [tokens]
    sums_ptr: tl.tensor,  # float32 [tokens, blocks, 3]
    vocabulary: tl.tensor,
    row_stride: tl.tensor,
    readable: tl.tensor,  # from `readable_columns`
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum p * log(p), p * p and the logits. A program handles BLOCK logits of one token."""
    x, row, is_logit = load_block(logits_ptr, vocabulary, row_stride, readable, BLOCK)
    x, _ = transformed(x, SCALE, SOFTCAP)
    x = tl.where(is_logit, x, 0.0)
    log_probability = x - tl.load(log_denominators_ptr + row)
    probability = tl.where(is_logit, tl.exp2(log_probability * LOG2_E), 0.0)
    out_ptr = sums_ptr + tl.program_id(0).to(tl.int64) * 3
    tl.store(out_ptr, tl.sum(probability * log_probability))
    tl.store(out_ptr + 1, tl.sum(probability * probability))
    tl.store(out_ptr + 2, tl.sum(x))


def row_sums(logits: torch.Tensor, log_denominators: torch.Tensor, transform: LogitTransform) -> torch.Tensor:
    tokens, blocks = blocks_shape(logits)
    sums = logits.new_empty((tokens, blocks, 3), dtype=torch.float32)
    sizes = (logits.shape[1], logits.stride(0), readable_columns(logits))
    with torch.cuda.device_of(logits):
        row_sums_kernel[(tokens * blocks,)](
            logits, log_denominators, sums, *sizes, *transform, VOCABULARY_BLOCK, num_warps=4
        )
    return sums.sum(1)

"""L2 norms of large gradients, which `torch._foreach_norm` reads at only two thirds of the memory bandwidth."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

PARTIAL_SUMS = 1024
BLOCK = 4096


@triton.jit
def squares_kernel(x_ptr: tl.tensor, sums_ptr: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Sum the squares of x [size] into float32 sums [programs]. A program takes every `num_programs`-th block."""
    total = tl.zeros((BLOCK,), tl.float32)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < size:
        offsets = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + offsets, mask=offsets < size, other=0.0).to(tl.float32)
        total += x * x
        start += tl.num_programs(0) * BLOCK
    tl.store(sums_ptr + tl.program_id(0), tl.sum(total))


def norms(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    sums = tensors[0].new_empty((len(tensors), PARTIAL_SUMS), dtype=torch.float32)
    with torch.cuda.device_of(sums):
        for tensor, row in zip(tensors, sums.unbind(), strict=True):
            squares_kernel[(PARTIAL_SUMS,)](tensor.contiguous(), row, tensor.numel(), BLOCK, num_warps=8)
    return sums.sum(1).sqrt().unbind()

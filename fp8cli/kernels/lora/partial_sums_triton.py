"""Helpers for the adapters' GEMMs, whose results are too small to fill a GPU unless their sums are split into parts."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.layouts import ceil_div, next_power_of_2
from fp8cli.kernels.lora.low_rank import MOST_RANKS
from fp8cli.kernels.tiles_triton import read_rows

TOTAL = {"PARTS": 16, "BLOCK": 256, "num_warps": 2}


@triton.jit
def total_kernel(
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts: tl.tensor,
    size: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up [parts, size] in float32, in a fixed order. Atomic adds would make runs irreproducible."""
    index, total = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.zeros((PARTS, BLOCK), tl.float32)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)
        total += read_rows(parts_ptr, part.to(tl.int64), part < parts, index, size, (size, 1))
    tl.store(out_ptr + index, tl.sum(total, 0), mask=index < size)


def summed_parts(parts: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    out = torch.empty_like(parts[0], dtype=dtype)
    total_kernel[(ceil_div(out.numel(), TOTAL["BLOCK"]),)](parts, out, len(parts), out.numel(), **TOTAL)
    return out


def count_parts(wanted_programs: int, programs_per_part: int, tiles: int) -> int:
    """Return into how many parts to split a sum over `tiles`. Each gets at least four."""
    return max(min(wanted_programs // programs_per_part, tiles // 4), 1)


def rank_block(ranks: int) -> int:
    return min(max(next_power_of_2(ranks), 16), MOST_RANKS)


def can_prefetch(x: torch.Tensor) -> bool:
    """Return whether several wide tiles of x fit in shared memory, of which sm90 and sm100 have 227 KiB."""
    is_roomy = not x.is_cuda or (not torch.version.hip and torch.cuda.get_device_capability(x.device)[0] in (9, 10))
    return is_roomy and x.itemsize == 2

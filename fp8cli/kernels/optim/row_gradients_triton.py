"""Triton version of the function in `row_gradients`."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.layouts import ceil_div

BLOCK = 1024
UNROLL = 16  # This many rows of one id are loaded at once, so that a frequent id does not wait for each in turn.


@triton.jit(do_not_specialize=["padding_id"])
def add_rows_kernel(
    table_ptr: tl.tensor,  # [vocabulary, WIDTH]
    rows_ptr: tl.tensor,  # [tokens, WIDTH]
    ids_ptr: tl.tensor,  # [tokens], sorted
    order_ptr: tl.tensor,  # [tokens], the row of each sorted id
    ends_ptr: tl.tensor,  # [tokens], the place after the last equal id
    padding_id: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """The programs at an id's first place each sum BLOCK columns of its rows, in order. The others do nothing."""
    first, col = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(ids_ptr + first)
    if (own != tl.load(ids_ptr + first - 1, mask=first > 0, other=-1)) & (own != padding_id):
        end, total = tl.load(ends_ptr + first).to(tl.int32), tl.zeros((BLOCK,), tl.float32)
        for start in range(first, end, UNROLL):
            for step in tl.static_range(UNROLL):
                row = tl.load(order_ptr + start + step, mask=start + step < end, other=0)
                inside = (start + step < end) & (col < WIDTH)
                total += tl.load(rows_ptr + row * WIDTH + col, mask=inside, other=0.0).to(tl.float32)
        out_ptr = table_ptr + own.to(tl.int64) * WIDTH + col
        rounded = total.to(table_ptr.dtype.element_ty).to(tl.float32)
        tl.store(out_ptr, tl.load(out_ptr, mask=col < WIDTH).to(tl.float32) + rounded, mask=col < WIDTH)


def add_rows(table: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor, padding_id: int | None) -> None:
    """`table` must be contiguous."""
    (ordered, order), (tokens, width) = ids.sort(stable=True), rows.shape
    pointers = (table, rows.contiguous(), ordered, order, torch.searchsorted(ordered, ordered, right=True))
    skipped = -1 if padding_id is None else padding_id
    with torch.cuda.device_of(table):
        add_rows_kernel[(tokens, ceil_div(width, BLOCK))](*pointers, skipped, width, BLOCK, UNROLL, num_warps=4)

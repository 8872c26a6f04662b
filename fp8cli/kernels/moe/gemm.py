"""Reference grouped float8 GEMMs with scales by row or by tensor, over the P rows of `Groups`. They write bf16."""

from itertools import pairwise

import torch

from fp8cli.hardware.archs import MULTIPLE
from fp8cli.kernels.layouts import Operand
from fp8cli.kernels.moe.grouped import Groups, arranged


def rows_gemm(
    x: Operand, stack: Operand, groups: Groups, gathers: bool, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Multiply rows [P, K] by their experts' matrices in `stack` [E, N, K], and add their `bias` [E, N].

    If it `gathers`, x holds the tokens [T, K]. Its scales are [rows, 1], and the stack's [E, N] or []. In the result
    [P, N], only the rows that hold a token are defined.
    """
    _require_aligned(*stack[0].shape[1:])
    values = arranged(x[0].float() * x[1], groups, gathers)
    out = values.new_zeros((len(values), stack[0].shape[1]), dtype=torch.bfloat16)
    for expert, (start, end) in enumerate(pairwise([0, *groups.ends.tolist()])):
        product = values[start:end] @ stack[0][expert].float().t() * (stack[1][expert] if stack[1].ndim else stack[1])
        out[start:end] = product if bias is None else product + bias[expert]
    return out


def weights_gemm(a: Operand, b: Operand, groups: Groups, is_fast: bool = True) -> torch.Tensor:
    """Return [E, M, N] from a [M, P] and b [N, P], each with one scale, summed over each expert's columns."""
    _require_aligned(len(a[0]), len(b[0]))
    columns = (slice(*ends) for ends in pairwise([0, *groups.ends.tolist()]))
    return torch.stack([(a[0][:, x].float() @ b[0][:, x].float().t() * (a[1] * b[1])).bfloat16() for x in columns])


def _require_aligned(*sizes: int) -> None:
    if any(size % MULTIPLE for size in sizes):
        raise ValueError(f"a grouped GEMM's sizes must be multiples of {MULTIPLE}, and these are {sizes}")

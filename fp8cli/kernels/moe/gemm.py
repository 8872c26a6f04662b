"""Reference grouped float8 GEMMs over the P rows of `Groups`. They write bf16."""

from itertools import pairwise

import torch

from fp8cli.hardware.archs import MULTIPLE
from fp8cli.kernels.layouts import Operand
from fp8cli.kernels.moe.grouped import Groups, arranged


def rows_gemm(
    x: Operand, stack: Operand, groups: Groups, gathers: bool, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Multiply rows [P, K] by their experts' matrices in `stack` [E, N, K], and add their `bias` [E, N].

    If it `gathers`, x holds the tokens [T, K]. Its scales are [rows, 1], and the stack's [E]. In the result
    [P, N], only the rows that hold a token are defined.
    """
    _require_aligned(*stack[0].shape[1:])
    values = arranged(x[0].float() * x[1], groups, gathers)
    out = values.new_zeros((len(values), stack[0].shape[1]), dtype=torch.bfloat16)
    for expert, (start, end) in enumerate(pairwise([0, *groups.ends.tolist()])):
        product = values[start:end] @ stack[0][expert].float().t() * stack[1][expert]
        out[start:end] = product if bias is None else product + bias[expert]
    return out


def weights_gemm(
    a: Operand, b: Operand, groups: Groups, is_fast: bool = True, wants_norm: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return a [M, P] @ b [N, P].T over each expert's columns, as [E, M, N], and its L2 norm. Each has one scale."""
    _require_aligned(len(a[0]), len(b[0]))
    columns = (slice(*ends) for ends in pairwise([0, *groups.ends.tolist()]))
    out = torch.stack([(a[0][:, x].float() @ b[0][:, x].float().t() * (a[1] * b[1])).bfloat16() for x in columns])
    return out, torch.linalg.vector_norm(out, dtype=torch.float32) if wants_norm else None


def _require_aligned(*sizes: int) -> None:
    if any(size % MULTIPLE for size in sizes):
        raise ValueError(f"a grouped GEMM's sizes must be multiples of {MULTIPLE}, and these are {sizes}")

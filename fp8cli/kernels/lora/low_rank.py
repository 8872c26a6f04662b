"""Reference GEMMs between a wide matrix x [P, C] and factors of a small rank R, computed in float32.

    shrink    x @ factor.T            [P, R]    an adapter's hidden values, or their gradient
    outer     hidden.T @ x            [R, C]    the gradient of a factor
    expand    out += hidden @ factor  [P, C]    an adapter's term of the output, or of grad_input

They are bound by memory traffic, so x is the float8 copy that the base layer's GEMM reads. With `groups`, each row
belongs to an expert, and a factor is a stack [E, R, C].
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from fp8cli.kernels.hashing import WORD, mix
from fp8cli.kernels.layouts import Operand
from fp8cli.kernels.moe.grouped import Groups, arranged

MASK_BITS = 24
MOST_RANKS = 64  # A kernel's program holds at most this many.


class Mask(NamedTuple):
    """A dropout mask over [P, C]. It is a hash of the seed, the row and the column, and so is never stored."""

    seed: torch.Tensor  # int32 []
    probability: float  # of dropping a value

    @property
    def threshold(self) -> int:
        return round(self.probability * 2**MASK_BITS)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.probability)

    def applied(self, values: torch.Tensor) -> torch.Tensor:
        row, col = (torch.arange(size, device=values.device) for size in values.shape)
        bits = mix((mix((row + self.seed) & WORD)[:, None] + col) & WORD)
        return torch.where(bits >> (32 - MASK_BITS) >= self.threshold, values * self.gain, 0.0)


def _rows(x: Operand, groups: Groups | None, gathers: bool, mask: Mask | None) -> torch.Tensor:
    values = x[0].float() * x[1]
    values = values if groups is None else arranged(values, groups, gathers)
    return values if mask is None else mask.applied(values)


def _parts(groups: Groups | None) -> Iterator[tuple[Any, slice]]:
    """Yield the index of each expert's factor, and the expert's rows."""
    if groups is None:
        yield ..., slice(None)
    else:
        yield from enumerate(slice(*ends) for ends in pairwise([0, *groups.ends.tolist()]))


def shrink(
    x: Operand, factor: torch.Tensor, groups: Groups | None = None, gathers: bool = False, mask: Mask | None = None
) -> torch.Tensor:
    """Return x @ factor.T. If it `gathers`, x holds the tokens [T, C] that `groups` sorts into rows."""
    values = _rows(x, groups, gathers, mask)
    out = factor.new_zeros((len(values), factor.shape[-2]))
    for expert, rows in _parts(groups):
        out[rows] = values[rows] @ factor[expert].float().t()
    return out


def outer(
    hidden: torch.Tensor, x: Operand, groups: Groups | None = None, gathers: bool = False, mask: Mask | None = None
) -> torch.Tensor:
    """Return hidden.T @ x, summed over each expert's rows."""
    values = _rows(x, groups, gathers, mask)
    sums = torch.stack([hidden[rows].float().t() @ values[rows] for _, rows in _parts(groups)]).to(hidden.dtype)
    return sums[0] if groups is None else sums


def expand(
    out: torch.Tensor,
    hidden: torch.Tensor,
    factor: torch.Tensor,
    groups: Groups | None = None,
    mask: Mask | None = None,
) -> None:
    """Add hidden @ factor to `out`, in place."""
    for expert, rows in _parts(groups):
        term = hidden[rows].float() @ factor[expert].float()
        out[rows] += term if mask is None else mask.applied(term)

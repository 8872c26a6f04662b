"""Sorts tokens into one padded group of rows per expert. All sizes follow from shapes, so the host never waits."""

import torch

from fp8cli.compat.torch_ops import define_op
from fp8cli.kernels.moe.grouped import BAND, Groups


def route(choices: torch.Tensor, experts: int) -> Groups:
    """Lay out the rows for `choices` [T, k], the indices of each token's experts."""
    return Groups(*(torch.ops.fp8cli.route if torch.compiler.is_compiling() else _route)(choices, experts))


def _bands(choices: torch.Tensor, experts: int) -> int:
    """Return a number of bands that fits any routing: each expert needs at most one band of padding."""
    return choices.numel() // BAND + experts


def _route(choices: torch.Tensor, experts: int) -> list[torch.Tensor]:
    def arange(count: int) -> torch.Tensor:
        return torch.arange(count, device=choices.device, dtype=torch.int32)

    ordered, order = choices.flatten().to(torch.int16 if experts < 2**15 else torch.int32).sort(stable=True)
    ordered = ordered.int()  # A radix sort takes a pass for each byte of its keys.
    bounds = torch.searchsorted(ordered, arange(experts + 1), out_int32=True)
    # An empty group would leave its weight gradient unwritten. A band of zeros makes it zero.
    sizes = ((bounds.diff() + (BAND - 1)) // BAND).clamp_(min=1) * BAND
    ends = sizes.cumsum(0, dtype=torch.int32)
    rows = (arange(len(order)) + (ends - sizes - bounds[:-1])[ordered]).long()  # [T * k]: each sorted choice's row
    bands = _bands(choices, experts)
    owners = torch.searchsorted(ends[:-1], arange(bands) * BAND, out_int32=True, right=True)
    tokens = ends.new_full((bands * BAND,), -1).scatter_(0, rows, (order // choices.shape[1]).int())
    return [ends, owners, tokens, torch.empty_like(order).scatter_(0, order, rows).view(choices.shape)]


def _empty_groups(choices: torch.Tensor, experts: int) -> list[torch.Tensor]:
    bands = _bands(choices, experts)
    vectors = [choices.new_empty(size, dtype=torch.int32) for size in (experts, bands, bands * BAND)]
    return [*vectors, choices.new_empty(choices.shape, dtype=torch.int64)]


define_op("route(Tensor choices, SymInt experts) -> Tensor[]", _route, _empty_groups)

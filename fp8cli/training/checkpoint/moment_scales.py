"""Saves and loads the scales of 8-bit moments, for any number of ranks.

A scale covers a block of values, and the blocks start again with each shard, so each shard's scales get their own key.
`NAME.scales` covers the values from index 0, and `NAME.scales.N` those from index N, each up to the next key's start.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fp8cli.compat.fsdp import shard_offset
from fp8cli.kernels.optim.moments import RUN, regrouped, runs_in
from fp8cli.training.optim.adamw import MOMENTS, AdamW

_SCALES = ".scales"


def to_save(name: str, parameter: torch.Tensor, adamw: AdamW) -> dict[str, torch.Tensor]:
    """Return this rank's scales for the parameter under their key, or nothing if it has none."""
    scales = adamw.state[parameter].get("scales")
    return {_key(name, shard_offset(parameter)): scales} if scales is not None and len(scales) else {}


@contextlib.contextmanager
def loading(reader: Any, parameters: Mapping[str, torch.Tensor], adamw: AdamW) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the scale tensors to load. On exit, encode again the moments that were saved with other shard edges."""
    starts: dict[str, list[int]] = defaultdict(list)
    for key in reader.read_metadata().state_dict_metadata if adamw.in_8_bits else ():
        name, found, start = key.rpartition(_SCALES)
        if found and name in parameters:
            starts[name].append(int(start.removeprefix(".") or 0))
    wanted: dict[str, torch.Tensor] = {}
    pieces = defaultdict(list)
    for name, parameter in parameters.items():
        if not (own := to_save(name, parameter, adamw)):
            continue
        first = shard_offset(parameter)
        last = first + adamw.state[parameter][MOMENTS[0]].numel()
        edges = [*sorted({0, *starts[name]}), parameter.numel()]
        for start, end in itertools.pairwise(edges):
            if (start, end) == (first, last):
                wanted |= own
            elif start < last and first < end:
                wanted[_key(name, start)] = scales = torch.empty(runs_in(end - start), 2)
                pieces[parameter].append((scales, max(first, start) - start, min(last, end) - start))
    yield wanted
    for parameter, parts in pieces.items():
        state = adamw.state[parameter]
        by_value = torch.cat([scales[torch.arange(start, end) // RUN] for scales, start, end in parts])
        encoded = regrouped(*(state[part].cpu() for part in MOMENTS), by_value)  # type: ignore[call-arg]
        for part, values in zip((*MOMENTS, "scales"), encoded, strict=True):
            state[part].copy_(values)


def _key(name: str, start: int) -> str:
    return f"{name}{_SCALES}.{start}" if start else name + _SCALES

"""Finds where a checkpoint's tensors lie in the stacked weights that they load as, to merge the experts' adapters."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from fp8cli.compat.key_mapping import Group
from fp8cli.hf.adapter import Adapter


class StackSlice(NamedTuple):
    """The part of a stack that one key holds: some rows of one expert's matrix, or else all the matrices."""

    name: str  # of the stack
    expert: int | None = None
    rows: torch.Tensor | None = None
    is_flipped: bool = False  # The key holds each matrix transposed.

    def change(self, adapter: Adapter, rows: slice, transposed: Collection[str]) -> torch.Tensor:
        """Return what the adapter adds to these rows of the key's tensor."""
        is_transposed = (self.name in transposed) != self.is_flipped
        return adapter.change(self.name, rows if self.rows is None else self.rows[rows], is_transposed, self.expert)


def slices_of(group: Group, shapes: Mapping[str, tuple[int, ...]], stack: tuple[int, ...]) -> dict[str, StackSlice]:
    """Return each key's slice of a stack of this shape, or none if the keys load in some other way."""
    (experts, height, width), first = stack, shapes[group.keys[0]]
    if len(group.keys) == 1 and len(first) == 3:  # The shape does not tell whether a square matrix is transposed.
        return {group.keys[0]: StackSlice(group.name, is_flipped=first != stack)} if height != width else {}
    if any(shapes[key][1:] != (width,) for key in group.keys):
        return {}
    # Load a column of row numbers in place of each matrix, and see where they end up.
    heights = [shapes[key][0] for key in group.keys]
    numbers = torch.arange(sum(heights))[:, None].split_with_sizes(heights)
    loaded = group.to_model(dict(zip(group.keys, numbers, strict=True)))[group.name]
    if loaded.shape != (experts, height, 1):
        return {}
    places = zip(group.keys, loaded.flatten().argsort().split_with_sizes(heights), strict=True)
    return {key: StackSlice(group.name, int(place[0]) // height, place % height) for key, place in places}

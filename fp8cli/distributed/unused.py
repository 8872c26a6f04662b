"""Handles parameters that only some ranks use in a step, such as experts that get no tokens on the others."""

from collections.abc import Iterable

import torch
from torch import nn

from fp8cli.compat.fsdp import is_shard
from fp8cli.compat.fsdp_internals import FsdpUnit
from fp8cli.distributed.ranks import Ranks


class UsedParameters:
    """Leaves a gradient on exactly the parameters that one process would have given one.

    A rank adds zeros for what it did not use. AdamW would decay and move a parameter with a zero gradient, and count
    a step for it, so the gradient is dropped again if no rank used the parameter.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], ranks: Ranks) -> None:
        self.is_filler = False  # While this is set, the current micro-batch counts as using nothing.
        self._parameters, self._ranks = [p for p in parameters if p.requires_grad], ranks
        self._used: set[int] = set()
        for parameter in self._parameters:
            if not is_shard(parameter):  # `fill_gradients` notes the sharded ones.
                parameter.register_post_accumulate_grad_hook(self.note)

    def note(self, parameter: torch.Tensor) -> None:
        if not self.is_filler:
            self._used.add(id(parameter))

    def reconcile(self) -> None:
        """Drop or zero-fill gradients, by whether any rank used them. All ranks call this after a step's last pass."""
        counts = self._ranks.total(*(id(parameter) in self._used for parameter in self._parameters))
        self._used.clear()
        for parameter, count in zip(self._parameters, counts, strict=True):
            if not count:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)


def fill_if_reducing(unit: FsdpUnit, used: UsedParameters) -> None:
    """Run this before a reduce-scatter. FSDP2 leaves a None gradient out of the buffer, whose size must agree."""
    if unit.needs_reduction:
        fill_gradients(unit, used)


def fill_gradients(unit: FsdpUnit, used: UsedParameters) -> None:
    """Give zeros to the unit's parameters that have no gradient, and note the others as used."""
    for shard, gathered in unit.trained_parameters():
        if gathered.grad is None:
            gathered.grad = gathered.new_zeros(gathered.shape)
        else:
            used.note(shard)

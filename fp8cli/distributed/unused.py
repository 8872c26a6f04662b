"""Parameters that only some ranks use in a step, such as experts that get no tokens on the others."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fp8cli.compat.fsdp import is_shard
from fp8cli.distributed.ranks import Ranks


class UsedParameters:
    """Leaves a gradient on exactly the parameters that one process would have given one.

    A rank adds zeros for what it did not use. AdamW would decay and move a parameter with a zero gradient, and count
    a step for it, so the gradient is dropped again if no rank used the parameter.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], ranks: Ranks) -> None:
        self.is_filler = False  # the micro-batch at hand, which then counts as using nothing
        self._parameters, self._ranks = [p for p in parameters if p.requires_grad], ranks
        self._used: set[int] = set()
        for parameter in self._parameters:
            if not is_shard(parameter):  # `fill_gradients` notes the sharded ones
                parameter.register_post_accumulate_grad_hook(self.note)

    def note(self, parameter: torch.Tensor) -> None:
        if not self.is_filler:
            self._used.add(id(parameter))

    def settle(self) -> None:
        """All ranks call this after a step's last backward pass."""
        counts = self._ranks.total(*(id(parameter) in self._used for parameter in self._parameters))
        self._used.clear()
        for parameter, count in zip(self._parameters, counts, strict=True):
            if not count:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)


def needs_reduction(group: Any) -> bool:
    """Whether an FSDP2 unit took part in this backward pass, or has sums that HSDP has yet to all-reduce."""
    is_owed = group.all_reduce_grads and group._partial_reduce_output is not None
    return group.is_unsharded or is_owed or any(x.grad is not None for _, x in _trained(group))


def reduce_all_parameters(group: Any, used: UsedParameters, *_: Any) -> None:
    """Replaces a unit's `post_backward`, which leaves gradients that are None out of the reduce-scatter's buffer."""
    if needs_reduction(group):
        fill_gradients(group, used)
    type(group).post_backward(group)


def fill_gradients(group: Any, used: UsedParameters) -> None:
    """Gives zeros to the unit's parameters that have no gradient, and notes the others as used."""
    for shard, gathered in _trained(group):
        if gathered.grad is None:
            gathered.grad = gathered.new_zeros(gathered.shape)
        else:
            used.note(shard)


def _trained(group: Any) -> list[tuple[nn.Parameter, nn.Parameter]]:
    """Each trained shard of the unit with its gathered parameter, which exists from the first gather on."""
    states = (x for x in group.fsdp_params if x.sharded_param.requires_grad and hasattr(x, "_unsharded_param"))
    return [(state.sharded_param, state._unsharded_param) for state in states]

"""Keeps FSDP2's collectives matched in a model whose ranks may call different units, as with LayerDrop.

Before each all-gather or reduce-scatter, the ranks tell each other on the host which one they need next. All run the
most urgent of those: a rank that does not need it lends its shard, or adds zeros, and asks again. That costs a round
trip between the hosts each time, so only models for which `needs_lockstep` holds pay for it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from fp8cli.compat.fsdp_internals import FsdpUnit, finish_backward, hide_fsdp_from, sharded_units
from fp8cli.distributed.ranks import Ranks
from fp8cli.distributed.unused import UsedParameters, fill_gradients, fill_if_reducing
from fp8cli.model.blocks import fsdp_units

# Models from these packages call every block in turn, except under LayerDrop.
_KNOWN_CODE = ("torch", "transformers", "peft")
_NOTHING = 0


def needs_lockstep(model: nn.Module) -> bool:
    """Return whether ranks may call different units, or run the backward pass through different ones."""
    units = set(fsdp_units(model))
    callers = [module for module in model.modules() if module not in units and not units.isdisjoint(module.modules())]
    if any(vars(caller).get("layerdrop") or not _is_known(caller) for caller in callers):
        return True
    # Above frozen layers, a block may join the autograd graph only on the ranks that hit one of its trained experts.
    is_partly_frozen = not all(parameter.requires_grad for parameter in model.parameters())
    return is_partly_frozen and any(_has_alike_members(module) for unit in units for module in unit.modules())


def _is_known(module: nn.Module) -> bool:
    return all(code.__module__.partition(".")[0] in _KNOWN_CODE for code in (type(module), module.forward))


def _has_alike_members(module: nn.Module) -> bool:
    members = [type(member) for member in module.children() if next(member.parameters(), None) is not None]
    return isinstance(module, nn.ModuleList | nn.ModuleDict) and len(set(members)) < len(members)


class Lockstep:
    def __init__(self, model: Any, ranks: Ranks, used: UsedParameters) -> None:
        self._model, self._ranks, self._used = model, ranks, used
        self._is_backward = False
        self._units = sharded_units(model)
        gathers = [unit.gather_now for unit in self._units]
        reductions = [functools.partial(self._join_reduction, unit) for unit in self._units]
        # A request is an index into this list, and the highest runs first. Any order would be correct; this one
        # serves the rank that is furthest behind, so that few collectives run twice.
        self._joins: list[Callable[[], None]] = [lambda: None, *reductions, *gathers, *reversed(gathers)]
        for index, unit in enumerate(self._units):
            unit.call_before_gather(functools.partial(self._before_gather, index))
            unit.call_before_reduction(functools.partial(self._before_reduction, index))
        for module in model.modules():
            # Where it sees FSDP, transformers runs the blocks that LayerDrop skips, and NLLB-MoE keeps their output.
            if vars(module).get("layerdrop"):
                hide_fsdp_from(module)
        model.register_forward_hook(lambda *_: self._request(_NOTHING))

    @contextlib.contextmanager
    def for_backward(self) -> Iterator[None]:
        """Wrap a backward pass, and keep joining collectives at its end until every rank has finished."""
        self._is_backward = True
        try:
            yield
            finish_backward(self._model)
            self._request(_NOTHING)
            finish_backward(self._model)  # This waits for the streams of the collectives that were just joined.
        finally:
            self._is_backward = False

    def _request(self, wanted: int) -> None:
        """Join the other ranks' collectives until it is the turn of the `wanted` one."""
        while (first := int(self._ranks.largest(wanted)[0])) != wanted:
            self._joins[first]()

    def _before_gather(self, index: int) -> None:
        count = len(self._units)
        if self._units[index].needs_gather:
            self._request(1 + count + index if self._is_backward else 3 * count - index)

    def _before_reduction(self, index: int) -> None:
        if self._units[index].needs_reduction:
            self._request(1 + index)
        fill_if_reducing(self._units[index], self._used)

    def _join_reduction(self, unit: FsdpUnit) -> None:
        fill_gradients(unit, self._used)
        unit.reduce_now()

"""Finds a model's blocks, and the units that FSDP2 gathers one at a time."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of the outermost module lists, except bare layers."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from (member for member in child if any(True for _ in member.children()))
        else:
            yield from blocks_of(child)


def fsdp_units(model: nn.Module) -> list[nn.Module]:
    """Return the blocks that have a `forward` and share no parameter. The rest of the model is the root unit."""

    def callable_parts(block: nn.Module) -> Iterator[nn.Module]:
        if isinstance(block, nn.ModuleList | nn.ModuleDict):
            for member in block.children():
                yield from callable_parts(member)
        elif any(True for _ in block.children()):
            yield block

    uses = _uses(model)
    blocks = dict.fromkeys(part for block in blocks_of(model) for part in callable_parts(block))
    return [x for x in blocks if (own := _uses(x)) and all(uses[key] == count for key, count in own.items())]


def tied_parameters(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that appear under more than one name."""
    return {key for key, count in _uses(model).items() if count > 1}


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

"""Compiles and checkpoints a model block by block."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8cli.errors import Fp8Error


def prepare_blocks(model: nn.Module, *, compiled: bool, checkpointed: bool) -> None:
    """In place, so that names stay. Blocks that are alike share one graph, which is compiled once."""
    blocks = list(_blocks(model))
    if checkpointed and not blocks:
        raise Fp8Error(f"{type(model).__name__} has no list of blocks. Leave out --activation-checkpointing.")
    for block in blocks:
        if compiled:
            block.forward = torch.compile(block.forward)
        # Outside the compiled graph. Inside, the side effects of transformers' wrappers would break it.
        if checkpointed:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if compiled:
        inside = {module for block in blocks for module in block.modules()}
        for module in model.modules():
            if module not in inside and type(module).__name__.endswith("RMSNorm"):
                module.compile()


def kinds_of_block(model: nn.Module) -> int:
    """In how many ways the plan runs the blocks."""
    return len({tuple(getattr(module, "float8", None) for module in block.modules()) for block in _blocks(model)})


def room_for_graphs(kinds: int) -> contextlib.AbstractContextManager[object]:
    """Past its limit on the graphs of one function, the compiler would leave the remaining blocks uncompiled."""
    if kinds <= 1:
        return contextlib.nullcontext()
    config = torch._dynamo.config
    limit = kinds * config.recompile_limit
    return config.patch(recompile_limit=limit, accumulated_recompile_limit=limit + config.accumulated_recompile_limit)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost module lists, bare layers aside."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from (member for member in child if any(True for _ in member.children()))
        else:
            yield from _blocks(child)

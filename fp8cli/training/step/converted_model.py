"""Compiles and checkpoints a model block by block."""

import contextlib
import functools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8cli.errors import Fp8Error
from fp8cli.fusion.block import FusedBlock
from fp8cli.fusion.formula import is_rms_norm, rms_normed
from fp8cli.model.blocks import blocks_of


def prepare_blocks(model: nn.Module, *, compiled: bool, checkpointed: bool) -> None:
    """In place, so that names stay. Blocks that are alike share one compiled graph; fused ones need none."""
    blocks = list(blocks_of(model))
    for block in blocks:
        if compiled and not isinstance(block, FusedBlock):
            block.forward = torch.compile(block.forward)
        # Outside the compiled graph. Inside, the side effects of transformers' wrappers would break it.
        if checkpointed:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    inside = {module for block in blocks for module in block.modules()}
    is_fused = any(isinstance(block, FusedBlock) for block in blocks)
    for module in model.modules():
        if module not in inside and type(module).__name__.endswith("RMSNorm"):
            if is_fused and is_rms_norm(module):  # torch's own kernel spares starting the compiler
                module.forward = functools.partial(rms_normed, module)
            elif compiled:
                module.compile()


def require_blocks(model: nn.Module) -> None:
    if next(blocks_of(model), None) is None:
        raise Fp8Error(f"{type(model).__name__} has no list of blocks. Leave out --activation-checkpointing.")


def kinds_of_block(model: nn.Module) -> int:
    """In how many ways the plan runs the blocks."""
    return len({tuple(getattr(module, "float8", None) for module in block.modules()) for block in blocks_of(model)})


def room_for_graphs(kinds: int) -> contextlib.AbstractContextManager[object]:
    """Past its limit on the graphs of one function, the compiler would leave the remaining blocks uncompiled."""
    if kinds <= 1:
        return contextlib.nullcontext()
    config = torch._dynamo.config
    limit = kinds * config.recompile_limit
    return config.patch(recompile_limit=limit, accumulated_recompile_limit=limit + config.accumulated_recompile_limit)

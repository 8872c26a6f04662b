"""Has MLPs recompute gate and up, and take their tokens a tile at a time."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

import torch
from torch import nn

from fp8cli.fusion.block import FusedBlock
from fp8cli.fusion.fuse import fusable_blocks
from fp8cli.fusion.units.mlp import Mlp
from fp8cli.model.blocks import blocks_of
from fp8cli.plans.plan import Plan
from fp8cli.plans.savings import Savings


def recompute_mlps(model: nn.Module, savings: Savings) -> None:
    for block in list(blocks_of(model))[: savings.recomputed_mlps]:
        if isinstance(block, FusedBlock):
            block.float8_fusion = block.float8_fusion._replace(recomputes_mlp=True, mlp_tile=savings.mlp_tile)


@contextlib.contextmanager
def tiling_unconverted(model: nn.Module, plan: Plan) -> Iterator[None]:
    """Tile the MLPs of a model that is not fused yet, or no longer. Probes and evaluations run it on whole rows."""
    tile = plan.prediction.fit.savings.mlp_tile
    is_needed = tile and not any(isinstance(block, FusedBlock) for block in blocks_of(model))
    mlps = list(_mlp_modules(model, plan)) if is_needed else []
    for mlp in mlps:
        mlp.forward = functools.partial(_in_tiles, mlp.forward, tile)  # type: ignore[arg-type]
    try:
        yield
    finally:
        for mlp in mlps:
            del mlp.forward


def _mlp_modules(model: nn.Module, plan: Plan) -> Iterator[nn.Module]:
    """Yield the modules that take one tensor, and hold no weights but those of an MLP unit."""
    for block, program, _ in fusable_blocks(model, plan):
        for unit in (unit for unit in program.units if isinstance(unit, Mlp)):
            module = block.get_submodule(unit.down.name.rpartition(".")[0])
            linears = {block.get_submodule(linear.name) for linear in (*unit.first, unit.down)}
            holders = {child for child in module.children() if list(child.parameters())}
            if holders == linears and len(inspect.signature(module.forward).parameters) == 1:
                yield module


def _in_tiles(forward: Callable[[torch.Tensor], torch.Tensor], tile: int, x: torch.Tensor) -> torch.Tensor:
    return torch.cat([forward(part) for part in x.flatten(0, -2)[None].split(tile, 1)], 1).view(*x.shape[:-1], -1)

"""Converts the model for training, compiles its blocks, and proves on the first step that float8 ran."""

import contextlib
import functools
import logging
from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8cli.conversion.apply import apply_plan, revert, scaling_histories
from fp8cli.conversion.proof import prove_float8_ran, prove_optimized
from fp8cli.distributed.parallel import SingleDevice
from fp8cli.errors import Fp8Error
from fp8cli.float8.observers import observe_float8
from fp8cli.fusion.block import FusedBlock
from fp8cli.fusion.formula import is_rms_norm, rms_normed
from fp8cli.model.blocks import blocks_of
from fp8cli.plans.plan import Plan
from fp8cli.training.optim.adamw import AdamW

log = logging.getLogger(__name__)


class ConvertedModel:
    """Applies the plan as late as possible, so that evaluation before the first step sees the unconverted model."""

    def __init__(self, parallel: SingleDevice, plan: Plan, compiled: bool, checkpointed: bool) -> None:
        if checkpointed and next(blocks_of(parallel.model), None) is None:
            name = type(parallel.model).__name__
            raise Fp8Error(f"{name} has no list of blocks. Leave out --activation-checkpointing.")
        self.parallel, self.plan, self.compiled, self._checkpointed = parallel, plan, compiled, checkpointed
        self.block_variants = 1  # Blocks that the plan converts differently each need a compiled graph.
        self.is_proven = False
        self.float8_layers = self.fused_blocks = 0  # These count what this process's first step was seen to run.
        self._histories: dict[str, torch.Tensor] | None = None

    def apply(self) -> dict[str, torch.Tensor]:
        """Apply the plan on the first call. Return delayed scaling's amax histories, which outlive `revert`."""
        if self._histories is None:
            model = self.parallel.model
            apply_plan(model, self.plan)
            prepare_blocks(model, compiled=self.compiled, checkpointed=self._checkpointed)
            self.parallel.begin(self.plan)
            self._histories = scaling_histories(model)
            specs = {tuple(getattr(module, "float8", None) for module in x.modules()) for x in blocks_of(model)}
            self.block_variants = len(specs) if self.compiled else 1
            if self.block_variants > 1:
                log.info("The plan runs blocks in %d different ways, and each is compiled.", self.block_variants)
        return self._histories

    @contextlib.contextmanager
    def proving(self, adamw: AdamW) -> Iterator[None]:
        """Apply the plan, and raise unless the passes inside this context run its float8 GEMMs."""
        model, weight_key = self.parallel.model, self.parallel.weight_key
        self.apply()
        self.is_proven = True
        with observe_float8(weight_key) as seen:
            yield
        prove_optimized(model, self.plan, adamw.parameters())
        self.float8_layers = prove_float8_ran(model, self.plan, seen, weight_key, self.parallel.ranks.each)
        self.fused_blocks = sum(isinstance(x, FusedBlock) and x.ran_fused for x in model.modules())

    def revert(self) -> None:
        self.parallel.end()
        revert(self.parallel.model)


def prepare_blocks(model: nn.Module, *, compiled: bool, checkpointed: bool) -> None:
    """Compile and checkpoint each block in place, so that module names stay.

    Blocks that are alike share one compiled graph, and fused ones need none.
    """
    blocks = list(blocks_of(model))
    for block in blocks:
        if compiled and not isinstance(block, FusedBlock):
            block.forward = torch.compile(block.forward)
        # Checkpointing wraps the compiled graph. Inside it, side effects of transformers' wrappers would break it.
        if checkpointed:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    inside = {module for block in blocks for module in block.modules()}
    is_fused = any(isinstance(block, FusedBlock) for block in blocks)
    for module in model.modules():
        if module not in inside and type(module).__name__.endswith("RMSNorm"):
            if is_fused and is_rms_norm(module):  # With torch's kernel, the compiler need not start at all.
                module.forward = functools.partial(rms_normed, module)
            elif compiled:
                module.compile()

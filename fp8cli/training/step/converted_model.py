"""Converts the model for training, compiles its blocks, and proves on the first step that float8 ran."""

import contextlib
import logging
from collections.abc import Iterator

import torch
from torch import nn

from fp8cli.attention.support import has_unknown_mixer
from fp8cli.conversion.apply import apply_plan, revert, scaling_histories
from fp8cli.conversion.proof import prove_float8_ran, prove_optimized
from fp8cli.distributed.parallel import SingleDevice
from fp8cli.errors import Fp8Error
from fp8cli.float8.experts.layer import Float8Experts
from fp8cli.float8.observers import observe_float8
from fp8cli.fusion.block import FusedBlock
from fp8cli.fusion.fuse import fuse_norm
from fp8cli.fusion.intercepting import Announced
from fp8cli.fusion.structure import base_linear
from fp8cli.model.blocks import blocks_of
from fp8cli.plans.plan import Plan
from fp8cli.plans.savings import Savings
from fp8cli.training.memory.checkpointing import CheckpointedForward
from fp8cli.training.memory.tiling import recompute_mlps
from fp8cli.training.optim.adamw import AdamW

log = logging.getLogger(__name__)


class ConvertedModel:
    """Applies the plan as late as possible, so that evaluation before the first step sees the unconverted model."""

    def __init__(self, parallel: SingleDevice, plan: Plan, compiled: bool, accumulates_gradients: bool) -> None:
        if plan.options.activation_checkpointing and next(blocks_of(parallel.model), None) is None:
            name = type(parallel.model).__name__
            raise Fp8Error(f"{name} has no list of blocks. Leave out --activation-checkpointing.")
        self.parallel, self.plan, self.compiled = parallel, plan, compiled
        self._accumulates_gradients = accumulates_gradients
        self.block_variants = 1  # Blocks that the plan converts differently each need a compiled graph.
        self.is_proven = False
        self.float8_layers = self.fused_blocks = 0  # These count what this process's first step was seen to run.
        self._histories: dict[str, torch.Tensor] | None = None

    def apply(self) -> dict[str, torch.Tensor]:
        """Apply the plan on the first call. Return delayed scaling's amax histories, which outlive `revert`."""
        if self._histories is None:
            model = self.parallel.model
            apply_plan(model, self.plan)
            for experts in (module for module in model.modules() if isinstance(module, Float8Experts)):
                experts.accumulates_gradients = self._accumulates_gradients
            prepare_blocks(model, self.plan.prediction.fit.savings, compiled=self.compiled)
            self.parallel.begin(self.plan)
            self._histories = scaling_histories(model)
            specs = {
                tuple(getattr(module, "float8", None) for module in x.modules())
                for x in blocks_of(model)
                if not isinstance(x, FusedBlock)
            }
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
        for block in blocks_of(self.parallel.model):
            if isinstance(vars(block).get("forward"), CheckpointedForward):  # It may hold pinned memory.
                del block.forward


def prepare_blocks(model: nn.Module, savings: Savings, *, compiled: bool) -> None:
    """Compile and checkpoint each block in place, so that module names stay.

    Blocks that are alike share one compiled graph. Of a fused block, only the modules between its units are compiled.
    """
    blocks, previous = list(blocks_of(model)), None
    recompute_mlps(model, savings)
    for index, block in enumerate(blocks):
        if compiled and isinstance(block, FusedBlock):
            for module in _between_units(block, block.float8_fusion.program.names):
                module.forward = Announced(None, torch.compile(module.forward)).announce
        # The compiler would unroll a recurrent layer's loop over the tokens, which takes many minutes.
        elif compiled and not has_unknown_mixer(block):
            block.forward = torch.compile(block.forward)
        # Checkpointing wraps the compiled graph. Inside it, side effects of transformers' wrappers would break it.
        if index < savings.checkpointed_blocks:
            block.forward = previous = CheckpointedForward(block.forward, savings, previous)
    inside = {module for block in blocks for module in block.modules()}
    spec = next((block.float8_fusion.spec for block in blocks if isinstance(block, FusedBlock)), None)
    for module in model.modules():
        # With the fused kernel for the last norm, the compiler need not start at all.
        is_left = module not in inside and not (spec and fuse_norm(module, spec))
        if is_left and compiled and type(module).__name__.endswith("RMSNorm"):
            module.compile()


def _between_units(module: nn.Module, names: list[str]) -> Iterator[nn.Module]:
    """Yield the largest submodules that have parameters and no part in a unit, other than bare layers."""
    for name, child in module.named_children():
        inner = [x.removeprefix(f"{name}.") for x in names if x.startswith(f"{name}.")]
        if inner or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _between_units(child, inner)
        elif name not in names and list(child.parameters()) and not (base_linear(child) or has_unknown_mixer(child)):
            yield child

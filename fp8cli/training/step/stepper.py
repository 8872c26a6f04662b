"""One optimizer step, through accelerate. `fp8 train` runs it, and `fp8 bench` times it."""

import functools
import logging
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import patch_environment
from transformers import PreTrainedModel

from fp8cli.conversion.apply import apply_plan, revert, scaling_histories
from fp8cli.conversion.frozen_base import store_base
from fp8cli.conversion.proof import prove_float8_ran, prove_optimized
from fp8cli.distributed.parallel import DdpModel, SingleDevice
from fp8cli.distributed.ranks import Ranks
from fp8cli.distributed.sharded import FsdpModel
from fp8cli.errors import Fp8Error
from fp8cli.float8.observers import observe_float8
from fp8cli.float8.weight_cache import WeightCastCache
from fp8cli.fusion.block import FusedBlock
from fp8cli.hardware.target import Target
from fp8cli.plans.plan import Plan
from fp8cli.training.batching.batches import Batch
from fp8cli.training.batching.packing import Packing
from fp8cli.training.config import StepConfig
from fp8cli.training.lora import plan_under_adapters
from fp8cli.training.optim.adamw import AdamW, GradientNorms
from fp8cli.training.step.clock import Timestamp
from fp8cli.training.step.converted_model import kinds_of_block, prepare_blocks, require_blocks, room_for_graphs
from fp8cli.training.step.cuda_graph import CudaGraphRunner
from fp8cli.training.step.loss import make_loss
from fp8cli.training.step.passes import cast_bytes, passing_bytes, spare_bytes, weights_to_cache
from fp8cli.training.step.planning import is_compiled, sequence_length
from fp8cli.training.step.results import non_finite_error

log = logging.getLogger(__name__)


class StepResult(NamedTuple):
    step: int
    lr: float
    loss: float
    grad_norm: float  # before clipping
    tokens: int
    tokens_per_second: float


class _QueuedStep(NamedTuple):
    batches: Sequence[Batch]
    lr: float
    tokens: int  # on all ranks
    values: torch.Tensor  # the gradient's norm, then all micro-batches' losses; on the host once `end` has passed
    gradient_norms: GradientNorms
    start: Timestamp
    end: Timestamp


def _log_no_cuda_graph(plan: Plan, reason: str) -> None:
    level = logging.WARNING if plan.prediction.waits_for_host else logging.DEBUG
    log.log(level, "Steps are not replayed as a CUDA graph, so this model runs slower than predicted: %s.", reason)


class Stepper:
    def __init__(
        self,
        model: PreTrainedModel,
        plan: Plan,
        target: Target,
        config: StepConfig,
        task: str = "causal",
        ranks: Ranks | None = None,
    ) -> None:
        """With several `ranks`, they all call each method together."""
        self.ranks, self.parallel_config = ranks or Ranks(), plan.prediction.footprint.parallel_config
        if ranks is None and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise Fp8Error("This runs in one process. Start it directly, without torchrun or accelerate launch.")
        # Spelled out, so that no accelerate config can add autocast, float8 or compilation of its own.
        with patch_environment(PMI_SIZE="1"):  # accelerate would wait for the other tasks of a SLURM shell
            self.accelerator = Accelerator(cpu=target.gpu is None, mixed_precision="no", dynamo_backend="no")
        self.accelerator.gradient_accumulation_steps = 1  # the loss is divided by tokens, not by micro-batches
        self.plan = plan_under_adapters(model, plan) if config.lora else plan
        self.config, self.compiled = config, is_compiled(config, target)
        self.model, device = model, self.accelerator.device
        if config.lora_base == "fp8":
            store_base(model, self.plan, device)
        self.parallel: SingleDevice
        if self.parallel_config.is_sharded:
            self.parallel = FsdpModel(model, self.accelerator, self.ranks, self.parallel_config)
        else:
            self.parallel = (SingleDevice if self.parallel_config.is_single else DdpModel)(
                model, self.accelerator, self.ranks
            )
        self.parallel.place()
        self.loss = make_loss(model, task, sequence_length(model, config), device)
        self.parallel.reshard()
        self.packing = self.loss.packing
        if self.loss.why_not_fused:
            log.info("Using the model's own loss, not the fused one: %s.", self.loss.why_not_fused)

        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim >= 2], "weight_decay": config.weight_decay},
            {"params": [p for p in trained if p.ndim < 2]},  # norms and biases do not decay
        ]
        in_8_bits = config.optimizer == "adamw-8bit"
        self.adamw = AdamW(groups, config.lr, config.betas, seed=config.seed, in_8_bits=in_8_bits, device=device)
        self.optimizer = self.accelerator.prepare(self.adamw)
        if config.activation_checkpointing:
            require_blocks(model)
        self.steps_taken = 0
        self.float8_layers = self.fused_blocks = 0  # seen to run, on this process's first step
        self._is_proven, self._kinds_of_block = False, 1
        self._cast_cache = WeightCastCache()
        self.cuda_graph: CudaGraphRunner | None = None
        self._histories: dict[str, torch.Tensor] | None = None
        self.runs_ahead = target.gpu is not None
        self._queued: _QueuedStep | None = None

    def step(self, batches: Sequence[Batch], lr: float) -> list[StepResult]:
        """Returns the results that have become known. `drain` gives the rest.

        On a GPU a result is read one step late. Waiting for it would empty the GPU's queue, and the next forward
        pass would then run no faster than the host can launch it.
        """
        device = self.accelerator.device
        start = self._queued.end if self._queued else Timestamp(device)
        batches = [batch.to(device) for batch in batches]
        real = [batch for batch in batches if not batch.is_filler]
        tokens, labelled = map(int, self.ranks.total(sum(x.tokens for x in real), sum(x.labelled for x in real)))
        self._seed_dropout(0)
        is_first = not self._is_proven
        losses = (self._first_backward if is_first else self._backward)(batches, labelled)
        norm, losses = self.adamw.clip(self.config.clip, self.ranks.size), self._share(losses)
        values = torch.stack([norm, *losses]).to("cpu", non_blocking=True)
        queued = _QueuedStep(batches, lr, tokens, values, self.adamw.gradient_norms, start, Timestamp(device))
        results = self.drain()  # before this update: a step that was not finite is examined on its own weights
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        self.steps_taken += 1
        if is_first:
            self._spend_spare_memory()
        self._queued = queued
        return results if self.runs_ahead and not is_first else results + self.drain()

    def drain(self) -> list[StepResult]:
        """Waits for the result that `step` has not returned yet, if there is one."""
        queued, self._queued = self._queued, None
        if queued is None:
            return []
        queued.end.wait()
        grad_norm, *losses = queued.values.tolist()
        if not math.isfinite(grad_norm + sum(losses)):
            evidence = queued.batches, losses, queued.gradient_norms
            raise non_finite_error(self.steps_taken, self.loss, *evidence, self.ranks)
        speed = round(queued.tokens / queued.end.seconds_since(queued.start), 1)
        return [StepResult(self.steps_taken, queued.lr, sum(losses), grad_norm, queued.tokens, speed)]

    def convert(self) -> dict[str, torch.Tensor]:
        """Applies the plan the first time. Returns the histories of delayed scaling, which outlive `revert`."""
        if self._histories is None:
            apply_plan(self.model, self.plan)
            prepare_blocks(self.model, compiled=self.compiled, checkpointed=self.config.activation_checkpointing)
            self.parallel.begin(self.plan)
            self._histories = scaling_histories(self.model)
            self._kinds_of_block = kinds_of_block(self.model) if self.compiled else 1
            if self._kinds_of_block > 1:
                log.info("The plan runs blocks in %d different ways, and each is compiled.", self._kinds_of_block)
        return self._histories

    def evaluate(self, batches: Iterable[Batch], training: bool = False) -> dict[str, float]:
        """The mean loss, and a classifier's accuracy, of the model as it stands. Nothing is compiled for it.

        With `training`, dropout stays on.
        """
        totals: dict[str, float] = defaultdict(float)
        labelled = 0
        self.model.train(training)
        self._seed_dropout(0)
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                for batch in batches:
                    for name, value in self.loss.measures(batch.to(self.accelerator.device)).items():
                        totals[name] += 0.0 if batch.is_filler else value.item()
                    labelled += 0 if batch.is_filler else batch.labelled
        finally:
            self.parallel.reshard()
        self.model.train()
        count, *sums = self.ranks.total(labelled, *totals.values())
        return {name: total / count for name, total in zip(totals, sums, strict=True)}

    def finish(self) -> None:
        """Gives back the memory that was spent on speed, and unconverts the model."""
        self._cast_cache, self.cuda_graph = WeightCastCache(), None
        self.parallel.end()
        revert(self.model)

    def _share(self, losses: list[torch.Tensor]) -> list[torch.Tensor]:
        """The losses of all ranks in turn."""
        if self.ranks.size == 1:
            return losses
        table = losses[0].new_zeros(len(losses), self.ranks.size)
        table[:, self.ranks.rank] = torch.stack(losses)
        dist.all_reduce(table)
        return list(table.flatten())

    def _spend_spare_memory(self) -> None:
        device, micro_batches = self.accelerator.device, self.config.micro_batches
        if self.parallel_config.is_sharded:  # its weights come and go
            return
        spare = spare_bytes(device) - self.adamw.state_bytes()  # the first passes ran without it
        weights = weights_to_cache(self.model, self.plan, micro_batches, spare)
        self._cast_cache = WeightCastCache(weights)
        if device.type != "cuda" or not self.plan.prediction.uses_cuda_graph:
            return
        log_no_cuda_graph = functools.partial(_log_no_cuda_graph, self.plan)
        if not self.loss.is_fused or self.packing is not Packing.CU_SEQLENS:
            log_no_cuda_graph("the model makes its own loss or attention mask")
        elif passing_bytes(device, self.model) > spare - cast_bytes(weights):
            # A recording holds its memory, and an epoch's short last step needs as much again.
            log_no_cuda_graph("too little memory is free")
        else:
            self.cuda_graph = CudaGraphRunner(self.adamw.parameters(), micro_batches, log_no_cuda_graph)

    def _seed_dropout(self, turn: int) -> None:
        """By the seed, the step and the micro-batch: a checkpoint needs no generator's state, nor do ranks matter."""
        index = turn * self.ranks.size + self.ranks.rank
        seed = zlib.crc32(f"dropout {self.config.seed} {self.steps_taken}".encode(), index)
        torch.default_generator.manual_seed(seed)
        if self.accelerator.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _backward(self, batches: Sequence[Batch], labelled: int) -> list[torch.Tensor]:
        return self.cuda_graph(self._passes, batches) if self.cuda_graph else self._passes(batches, labelled)

    def _passes(self, batches: Sequence[Batch], labelled: int | torch.Tensor) -> list[torch.Tensor]:
        """Each micro-batch's share of the mean over all the step's labelled tokens."""

        def share(batch: Batch) -> torch.Tensor:
            return self.loss(batch) * 0.0 if batch.is_filler else self.loss(batch) / labelled

        losses = []
        may_be_recorded = self.accelerator.device.type == "cuda" and self.plan.prediction.uses_cuda_graph
        self._cast_cache.forget(self.adamw.parameters())  # also those of a recording that failed, which were never made
        with room_for_graphs(self._kinds_of_block), self._cast_cache.in_use():
            for turn, batch in enumerate(batches):
                if turn and not may_be_recorded:  # a recording cannot seed
                    self._seed_dropout(turn)
                forward = functools.partial(share, batch)
                losses.append(self.parallel.run_pass(forward, turn == 0, turn == len(batches) - 1, batch.is_filler))
        return losses

    def _first_backward(self, batches: Sequence[Batch], labelled: int) -> list[torch.Tensor]:
        self.convert()
        self._is_proven = True
        with observe_float8(self.parallel.weight_key) as seen:
            losses = self._backward(batches, labelled)
        prove_optimized(self.model, self.plan, self.adamw.parameters())
        self.float8_layers = prove_float8_ran(self.model, self.plan, seen, self.parallel.weight_key, self.ranks.each)
        self.fused_blocks = sum(isinstance(x, FusedBlock) and x.ran_fused for x in self.model.modules())
        return losses

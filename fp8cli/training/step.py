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
from accelerate import Accelerator
from transformers import PreTrainedModel

from fp8cli.errors import Fp8Error
from fp8cli.float8.convert import apply_plan, revert, scaling_histories
from fp8cli.float8.kept import KeptCasts
from fp8cli.float8.operands import watch_float8
from fp8cli.float8.proof import prove_float8_ran, prove_optimized
from fp8cli.fusion.block import FusedBlock
from fp8cli.hardware.target import Target
from fp8cli.planning.dimensions import context_limit, default_sequence
from fp8cli.planning.options import WORKLOAD
from fp8cli.planning.plan import Plan
from fp8cli.planning.planner import Request, make_plan
from fp8cli.planning.workload import Batching
from fp8cli.training.batches import Batch
from fp8cli.training.blocks import kinds_of_block, prepare_blocks, require_blocks, room_for_graphs
from fp8cli.training.clock import Moment
from fp8cli.training.config import StepConfig
from fp8cli.training.diagnosis import non_finite_error
from fp8cli.training.lora import plan_under_adapters
from fp8cli.training.loss import make_loss
from fp8cli.training.optimizer import AdamW
from fp8cli.training.packing import Packing
from fp8cli.training.replay import Replayer
from fp8cli.training.spare_memory import cast_bytes, passing_bytes, spare_bytes, weights_to_keep
from fp8cli.training.storing import store_base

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
    values: torch.Tensor  # the gradient's norm, then each micro-batch's loss; on the host once `end` has passed
    gradient_norms: dict[torch.Tensor, torch.Tensor]
    start: Moment
    end: Moment


def training_dtype(target: Target) -> torch.dtype:
    """Most CPUs are many times slower in bf16."""
    return torch.bfloat16 if target.gpu else torch.float32


def is_compiled(config: StepConfig, target: Target) -> bool:
    return target.gpu is not None if config.compile is None else config.compile


def sequence_length(model: PreTrainedModel, config: StepConfig) -> int:
    limit = context_limit(model)
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if limit and getattr(positions, "padding_idx", None) is not None:  # RoBERTa counts positions from there on
        limit -= getattr(positions, "padding_idx", 0) + 1
    if config.seq_len and limit and config.seq_len > limit:
        raise Fp8Error(f"--seq-len {config.seq_len} is more than this model's {limit} positions. Lower it.")
    return config.seq_len or min(default_sequence(model), limit or default_sequence(model))


def plan_for_training(model: PreTrainedModel, request: Request, config: StepConfig, width: int | None = None) -> Plan:
    """`model` has no adapters yet. `width` is that of rows which are not packed."""
    is_packed, width = width is None, width or sequence_length(model, config)
    workload = {name: getattr(config, name, None) for name in WORKLOAD}
    workload |= {"tokens": config.batch_size * width, "compile": is_compiled(config, request.target)}
    batching = Batching(width, config.micro_batches, can_replay=is_packed)
    return make_plan(model, request, batching=batching, **workload)


def _say_not_replayed(plan: Plan, reason: str) -> None:
    level = logging.WARNING if plan.prediction.waits_for_host else logging.DEBUG
    log.log(level, "Steps are not replayed as a CUDA graph, so this model runs slower than predicted: %s.", reason)


class Stepper:
    def __init__(
        self, model: PreTrainedModel, plan: Plan, target: Target, config: StepConfig, task: str = "causal"
    ) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise Fp8Error("fp8 trains in one process. Start it directly, without torchrun or accelerate launch.")
        # Spelled out, so that no accelerate config can add autocast, float8 or compilation of its own.
        self.accelerator = Accelerator(cpu=target.gpu is None, mixed_precision="no", dynamo_backend="no")
        self.accelerator.gradient_accumulation_steps = 1  # the loss is divided by tokens, not by micro-batches
        self.plan = plan_under_adapters(model, plan) if config.lora else plan
        self.config, self.compiled = config, is_compiled(config, target)
        if config.lora_base == "fp8":
            store_base(model, self.plan, self.accelerator.device)
        self.model = self.accelerator.prepare(model)
        self.loss = make_loss(model, task, sequence_length(model, config))
        self.packing = self.loss.packing
        if self.loss.why_not_fused:
            log.info("Using the model's own loss, not the fused one: %s.", self.loss.why_not_fused)

        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim >= 2], "weight_decay": config.weight_decay},
            {"params": [p for p in trained if p.ndim < 2]},  # norms and biases do not decay
        ]
        self.adamw = AdamW(
            groups, config.lr, config.betas, seed=config.seed, in_8_bits=config.optimizer == "adamw-8bit"
        )
        self.optimizer = self.accelerator.prepare(self.adamw)
        if config.activation_checkpointing:
            require_blocks(model)
        self.steps_taken = 0
        self.float8_layers = self.fused_blocks = 0  # seen to run, on this process's first step
        self._is_proven, self._kinds_of_block = False, 1
        self._kept = KeptCasts()
        self.replayer: Replayer | None = None
        self._histories: dict[str, torch.Tensor] | None = None
        self.runs_ahead = target.gpu is not None
        self._queued: _QueuedStep | None = None

    def step(self, batches: Sequence[Batch], lr: float) -> list[StepResult]:
        """Returns the results that have become known. `drain` gives the rest.

        On a GPU a result is read one step late. Waiting for it would empty the GPU's queue, and the next forward
        pass would then run no faster than the host can launch it.
        """
        device = self.accelerator.device
        start = self._queued.end if self._queued else Moment(device)
        batches = [batch.to(device) for batch in batches]
        self._seed_dropout()
        is_first = not self._is_proven
        losses = self._first_backward(batches) if is_first else self._backward(batches)
        values = torch.stack([self.adamw.clip(self.config.clip), *losses]).to("cpu", non_blocking=True)
        queued = _QueuedStep(batches, lr, values, self.adamw.gradient_norms, start, Moment(device))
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
            raise non_finite_error(self.steps_taken, self.loss, queued.batches, losses, queued.gradient_norms)
        tokens = sum(batch.tokens for batch in queued.batches)
        speed = round(tokens / queued.end.seconds_since(queued.start), 1)
        return [StepResult(self.steps_taken, queued.lr, sum(losses), grad_norm, tokens, speed)]

    def convert(self) -> dict[str, torch.Tensor]:
        """Applies the plan the first time. Returns the histories of delayed scaling, which outlive `revert`."""
        if self._histories is None:
            apply_plan(self.model, self.plan)
            prepare_blocks(self.model, compiled=self.compiled, checkpointed=self.config.activation_checkpointing)
            self._histories = scaling_histories(self.model)
            self._kinds_of_block = kinds_of_block(self.model) if self.compiled else 1
            if self._kinds_of_block > 1:
                log.info("The plan runs blocks in %d different ways, and each is compiled.", self._kinds_of_block)
        return self._histories

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The mean loss, and a classifier's accuracy, of the model as it stands. Nothing is compiled for it."""
        totals: dict[str, float] = defaultdict(float)
        labelled = 0
        self.model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for batch in batches:
                for name, value in self.loss.measures(batch.to(self.accelerator.device)).items():
                    totals[name] += value.item()
                labelled += batch.labelled
        self.model.train()
        return {name: total / labelled for name, total in totals.items()}

    def finish(self) -> None:
        """Gives back the memory that was spent on speed, and unconverts the model."""
        self._kept, self.replayer = KeptCasts(), None
        revert(self.model)

    def _spend_spare_memory(self) -> None:
        device, micro_batches = self.accelerator.device, self.config.micro_batches
        spare = spare_bytes(device) - self.adamw.state_bytes()  # the first passes ran without it
        weights = weights_to_keep(self.model, self.plan, micro_batches, spare)
        self._kept = KeptCasts(weights)
        if device.type != "cuda" or not self.plan.prediction.is_replayed:
            return
        say_not_replayed = functools.partial(_say_not_replayed, self.plan)
        if not self.loss.is_fused or self.packing is not Packing.BOUNDARIES:
            say_not_replayed("the model makes its own loss or attention mask")
        elif passing_bytes(device, self.model) > spare - cast_bytes(weights):
            # A recording holds its memory, and an epoch's short last step needs as much again.
            say_not_replayed("too little memory is free")
        else:
            self.replayer = Replayer(self.adamw.parameters(), micro_batches, say_not_replayed)

    def _seed_dropout(self) -> None:
        """From the seed and the step alone, so that a checkpoint needs no generator's state."""
        seed = zlib.crc32(f"dropout {self.config.seed} {self.steps_taken}".encode())
        torch.default_generator.manual_seed(seed)
        if self.accelerator.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _backward(self, batches: Sequence[Batch]) -> list[torch.Tensor]:
        if self.replayer:
            return self.replayer(self._passes, batches)
        return self._passes(batches, sum(batch.labelled for batch in batches))

    def _passes(self, batches: Sequence[Batch], labelled: int | torch.Tensor) -> list[torch.Tensor]:
        """Each micro-batch's share of the mean over all the step's labelled tokens."""
        losses = []
        self._kept.forget(self.adamw.parameters())  # also those of a recording that failed, which were never made
        with room_for_graphs(self._kinds_of_block), self._kept.in_use():
            for batch in batches:
                loss = self.loss(batch) / labelled
                self.accelerator.backward(loss)
                losses.append(loss.detach())
        return losses

    def _first_backward(self, batches: Sequence[Batch]) -> list[torch.Tensor]:
        self.convert()
        self._is_proven = True
        with watch_float8() as seen:
            losses = self._backward(batches)
        prove_optimized(self.model, self.plan, self.adamw.parameters())
        self.float8_layers = prove_float8_ran(self.model, self.plan, seen)
        self.fused_blocks = sum(isinstance(x, FusedBlock) and x.ran_fused for x in self.model.modules())
        return losses

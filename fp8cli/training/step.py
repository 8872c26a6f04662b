"""One optimizer step, through accelerate. `fp8 train` runs it, and `fp8 bench` times it."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from fp8cli.errors import Fp8Error
from fp8cli.float8.convert import apply_plan
from fp8cli.float8.operands import watch_float8
from fp8cli.float8.proof import prove_float8_ran, prove_optimized
from fp8cli.hardware.target import Target
from fp8cli.planning.cost import context_limit, default_sequence
from fp8cli.planning.plan import Plan
from fp8cli.planning.planner import Request, make_plan
from fp8cli.training.batches import Batch
from fp8cli.training.blocks import prepare_blocks
from fp8cli.training.config import StepConfig
from fp8cli.training.diagnosis import non_finite_error
from fp8cli.training.loss import CausalLoss
from fp8cli.training.optimizer import AdamW
from fp8cli.training.packing import set_up_packing

log = logging.getLogger(__name__)


class StepResult(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    tokens: int


def training_dtype(target: Target) -> torch.dtype:
    """Most CPUs are many times slower in bf16."""
    return torch.bfloat16 if target.gpu else torch.float32


def is_compiled(config: StepConfig, target: Target) -> bool:
    return target.gpu is not None if config.compile is None else config.compile


def sequence_length(model: PreTrainedModel, config: StepConfig) -> int:
    limit = context_limit(model)
    if config.seq_len and limit and config.seq_len > limit:
        raise Fp8Error(f"--seq-len {config.seq_len} is more than this model's {limit} positions. Lower it.")
    return config.seq_len or default_sequence(model)


def plan_for_training(model: PreTrainedModel, request: Request, config: StepConfig) -> Plan:
    return make_plan(
        model,
        request,
        tokens=config.batch_size * sequence_length(model, config),
        lora=None,
        compile=is_compiled(config, request.target),
        activation_checkpointing=config.activation_checkpointing,
    )


class Stepper:
    def __init__(self, model: PreTrainedModel, plan: Plan, target: Target, config: StepConfig) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise Fp8Error("fp8 trains in one process. Start it directly, without torchrun or accelerate launch.")
        # Spelled out, so that no accelerate config can add autocast, float8 or compilation of its own.
        self.accelerator = Accelerator(cpu=target.gpu is None, mixed_precision="no", dynamo_backend="no")
        self.accelerator.gradient_accumulation_steps = 1  # the loss is divided by tokens, not by micro-batches
        self.plan, self.config, self.compiled = plan, config, is_compiled(config, target)
        self.model = self.accelerator.prepare(model)
        self.packing = set_up_packing(model, sequence_length(model, config))
        self.loss = CausalLoss(model, self.packing)
        if self.loss.why_not_fused:
            log.info("Using the model's own loss, not the fused one: %s.", self.loss.why_not_fused)

        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim >= 2], "weight_decay": config.weight_decay},
            {"params": [p for p in trained if p.ndim < 2]},  # norms and biases do not decay
        ]
        self.adamw = AdamW(groups, config.lr, config.betas, seed=config.seed)
        self.optimizer = self.accelerator.prepare(self.adamw)
        prepare_blocks(model, compiled=self.compiled, checkpointed=config.activation_checkpointing)
        self.steps_done = 0
        self.float8_layers = 0  # seen to run, on the first step

    def step(self, batches: Sequence[Batch], lr: float) -> StepResult:
        """Returns when the loss is known; on a GPU the update may still be running."""
        batches = [batch.to(self.accelerator.device) for batch in batches]
        losses = self._backward(batches) if self.steps_done else self._first_backward(batches)
        fetch = _fetch_later(torch.stack([self.adamw.clip(self.config.clip), *losses]))
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        grad_norm, *values = fetch()
        self.steps_done += 1
        if not math.isfinite(grad_norm + sum(values)):
            raise non_finite_error(self.steps_done, self.loss, batches, values)
        self.optimizer.zero_grad(set_to_none=True)
        return StepResult(sum(values), grad_norm, sum(batch.tokens for batch in batches))

    def evaluate(self, batches: Iterable[Batch]) -> float:
        """The mean loss of the model as it stands, without compiling anything for it."""
        total, labelled = 0.0, 0
        self.model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for batch in batches:
                total += self.loss(batch.to(self.accelerator.device)).item()
                labelled += batch.labelled
        self.model.train()
        return total / labelled

    def _backward(self, batches: Sequence[Batch]) -> list[torch.Tensor]:
        """Each micro-batch's share of the mean over all the step's labelled tokens."""
        labelled, losses = sum(batch.labelled for batch in batches), []
        for batch in batches:
            loss = self.loss(batch) / labelled
            self.accelerator.backward(loss)
            losses.append(loss.detach())
        return losses

    def _first_backward(self, batches: Sequence[Batch]) -> list[torch.Tensor]:
        apply_plan(self.model, self.plan)
        with watch_float8() as seen:
            losses = self._backward(batches)
        prove_optimized(self.model, self.plan, self.adamw.parameters())
        self.float8_layers = prove_float8_ran(self.model, self.plan, seen)
        return losses


def _fetch_later(values: torch.Tensor) -> Callable[[], list[float]]:
    """Waits for these values alone, so that the host can start the next step while the GPU runs the optimizer."""
    if not values.is_cuda:
        return values.tolist
    copy, copied = values.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def fetch() -> list[float]:
        copied.synchronize()
        return copy.tolist()

    return fetch

"""Resolves a step's dtype, sequence length and plan for one model and target."""

import torch
from transformers import PreTrainedModel

from fp8cli.errors import Fp8Error
from fp8cli.hardware.target import Target
from fp8cli.model.dimensions import context_limit, default_sequence, first_position
from fp8cli.planner.planner import PlanRequest, make_plan
from fp8cli.planner.workload import Batching
from fp8cli.plans.options import PlanOptions
from fp8cli.plans.plan import Plan
from fp8cli.settings import options_of, subset
from fp8cli.training.config import StepConfig


def training_dtype(target: Target) -> torch.dtype:
    """Return bf16 on a GPU, and float32 on a CPU, since most CPUs are many times slower in bf16."""
    return torch.bfloat16 if target.gpu else torch.float32


def is_compiled(config: StepConfig, target: Target) -> bool:
    return target.gpu is not None if config.compile is None else config.compile


def sequence_length(model: PreTrainedModel, config: StepConfig) -> int:
    """Return --seq-len or its default, within the model's number of positions."""
    limit = context_limit(model)
    limit = limit and limit - first_position(model)
    if config.seq_len and limit and config.seq_len > limit:
        raise Fp8Error(f"--seq-len {config.seq_len} is more than this model's {limit} positions. Lower it.")
    return config.seq_len or min(default_sequence(model), limit or default_sequence(model))


def plan_for_training(
    model: PreTrainedModel, request: PlanRequest, config: StepConfig, width: int | None = None
) -> Plan:
    """Plan a model, before it gets adapters, for the config's batch. Give the rows' `width` if they are not packed."""
    is_causal, width = width is None, width or sequence_length(model, config)
    workload = subset(vars(config), options_of(PlanOptions))
    workload |= {"tokens": config.batch_size * width, "compile": is_compiled(config, request.target)}
    batching = Batching(width, config.micro_batches, parallel_config=config.parallel_config, is_causal=is_causal)
    return make_plan(model, request, batching=batching, **workload)

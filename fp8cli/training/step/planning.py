"""Resolves a step's dtype, sequence length and plan for one model and target."""

import logging
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from fp8cli.errors import Fp8Error
from fp8cli.hardware.target import Target
from fp8cli.model.dimensions import context_limit, default_sequence, first_position
from fp8cli.planner.adapters import adapts_head
from fp8cli.planner.planner import PlanRequest, make_plan
from fp8cli.planner.workload import Batching
from fp8cli.plans.options import PlanOptions
from fp8cli.plans.plan import Plan
from fp8cli.settings import options_of, subset
from fp8cli.training.config import StepConfig

log = logging.getLogger(__name__)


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
    model: PreTrainedModel, request: PlanRequest, config: StepConfig, width: int | None = None, adapted: Any = None
) -> Plan:
    """Plan a model, before it gets adapters, for the config's batch.

    Give the rows' `width` if they are not packed, and `adapted`, a PEFT model, for other than the default adapters.
    """
    is_causal, width = width is None, width or sequence_length(model, config)
    workload = subset(vars(config), options_of(PlanOptions))
    workload |= {"tokens": config.batch_size * width, "compile": is_compiled(config, request.target)}
    batching = Batching(width, config.micro_batches, parallel_config=config.parallel_config, is_causal=is_causal)
    batching = batching._replace(adapted=adapted and adapted.get_base_model())
    return make_plan(model, request, batching=batching, **workload)


def warn_of_slow_adapters(
    model: PreTrainedModel, request: PlanRequest, config: StepConfig, width: int | None, adapted: Any
) -> None:
    """Say what the LoRA settings take off the fused path, and what that is predicted to cost on the GPU."""
    if adapted is None:
        return
    quiet, on_gpu = replace(request, purpose="inspect"), replace(config, compile=config.compile is not False)
    own, usual = (plan_for_training(model, quiet, on_gpu, width, x).prediction for x in (adapted, None))
    unfused = {why: count for why, count in own.unfused_blocks.items() if why not in usual.unfused_blocks}
    if unfused and adapted.peft_config["default"].use_dora:  # The plan may then have no float8, and name only that.
        unfused = {"DoRA runs peft's own layers": sum(unfused.values())}
    causes = [f"{count} blocks are not fused ({why})" for why, count in unfused.items()]
    if not causes and (lost := Counter(usual.fused_units) - Counter(own.fused_units)):
        causes.append("the blocks lose fused units ({})".format(", ".join(f"{x} x{n}" for x, n in lost.items())))
    if adapts_head(adapted.get_base_model()):
        causes.append("the loss is not fused (the head has an adapter)")
    if causes:
        log.warning(
            "With these LoRA settings, %s. On %s, a step is predicted to take %.2fx as long as with plain LoRA, "
            "and %.1f GiB in place of %.1f.",
            *(" and ".join(causes), request.target.card.name, own.seconds / usual.seconds),
            *(own.memory_gib, usual.memory_gib),
        )

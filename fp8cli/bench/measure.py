"""Times one contender. It runs in a fresh process, so that memory and compile caches start empty."""

import functools
import os
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, PreTrainedModel

from fp8cli.bench.peers import Step, apply_liger, convert_with_torchao, peer_step, share_our_attention, unsloth_step
from fp8cli.bench.workloads import PRESETS
from fp8cli.data.examples import Sample
from fp8cli.errors import Fp8Error
from fp8cli.hf.configs import load_config
from fp8cli.hf.loading import build_model
from fp8cli.planner.memory import GIB
from fp8cli.planner.planner import resolve_request
from fp8cli.plans.recipes import RECIPES
from fp8cli.training.batching.batches import Batch, make_batch
from fp8cli.training.batching.packing import Packing
from fp8cli.training.config import StepConfig
from fp8cli.training.lora import add_adapters
from fp8cli.training.step.planning import plan_for_training, sequence_length, training_dtype
from fp8cli.training.step.results import Timestamp
from fp8cli.training.step.stepper import Stepper

WARMUP_STEPS = 3
SAMPLES_PER_PACKED_ROW = 8
_STEP_CHANGES: dict[str, dict[str, Any]] = {
    "fp8-eager": {"compile": False},
    "fp8-uncapped": {"max_memory": None},
    "fp8-unfused": {"fuse": False, "recompute_mlp": False},
    "fp8-recompute-mlp": {"recompute_mlp": True},
    "fp8-bf16": {"recompute_mlp": False, "lora_base": "bf16"},
}
_PLANNING_CHANGES: dict[str, dict[str, Any]] = {
    "fp8-head": {"head": "fp8"},
    "fp8-all": {"layers": "all"},
    "fp8-bf16-experts": {"exclude": ["*experts*"]},
}


@dataclass(frozen=True)
class BenchJob:
    """The model and the options that all contenders share."""

    model: str
    config: StepConfig
    planning: dict[str, Any]
    steps: int

    def build(self, device: torch.device | str, dtype: torch.dtype) -> PreTrainedModel:
        trusted = self.config.trust_remote_code
        if is_preset(self.model):
            return build_model(AutoConfig.for_model(**PRESETS[self.model].config), device, dtype)
        return build_model(load_config(self.model, trusted), device, dtype, trusted)


def is_preset(model: str) -> bool:
    return model in PRESETS and not Path(model, "config.json").exists()


def measure(job: BenchJob, contender: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="fp8-bench-", ignore_cleanup_errors=True) as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=str(Path(cache, "triton")))
        try:
            return time_contender(set_up(job, contender))
        except torch.OutOfMemoryError:
            return {"error": "out of GPU memory"}


class Contender(NamedTuple):
    step: Step
    steps: list[list[Batch]]  # Each step's micro-batches, warm-up steps first.
    device: torch.device
    stepper: Stepper | None
    peer_layers: int  # The number of layers that torchao converted.


def set_up(job: BenchJob, contender: str) -> Contender:
    config, planning = job.config, job.planning
    config = replace(config, **_STEP_CHANGES.get(contender, {}))
    if contender in _PLANNING_CHANGES:
        planning = {**planning, **_PLANNING_CHANGES[contender]}
    elif (recipe := contender.removeprefix("fp8-")) in ("bf16", *RECIPES):
        planning = {**planning, "recipe": recipe}
    request = resolve_request(planning, "train", job.model)
    target = request.target
    torch.manual_seed(config.seed)
    build = functools.partial(job.build, target.device, training_dtype(target))
    if contender == "unsloth":
        model, step = unsloth_step(build, config)
        return Contender(step, random_batches(model, config, WARMUP_STEPS + job.steps, False), model.device, None, 0)
    model = build()
    plan = plan_for_training(model, request, config) if contender.startswith("fp8") else None
    if plan and contender == "fp8-host-moments":
        plan = plan.with_savings(plan.prediction.fit.savings._replace(host_moments=1.0))
    if contender == "liger":
        apply_liger(model)
    if config.lora:
        add_adapters(model, config)

    stepper, float8_layers = None, 0
    if plan:
        stepper = Stepper(model, plan, target, config)
        step = functools.partial(stepper.step, lr=config.lr)
        if contender == "fp8-packed" and stepper.loss.packing is Packing.NONE:
            raise Fp8Error("This model cannot keep packed samples apart. Leave out --only fp8-packed.")
    else:
        if contender == "bf16-flex":
            model.set_attn_implementation("flex_attention")
        elif contender != "torchao-sdpa":
            share_our_attention(model, config)
        if contender == "bf16-looped-experts":
            model.set_experts_implementation("eager")
        if contender.startswith("torchao"):
            recipe = "rowwise" if "rowwise" in contender else "tensorwise"
            float8_layers = convert_with_torchao(model, contender.endswith("-head"), target.emulated, recipe)
        step = peer_step(model, config, compiled=contender not in ("bf16-eager", "liger"))

    steps = random_batches(model, config, WARMUP_STEPS + job.steps, contender == "fp8-packed")
    return Contender(step, steps, model.device, stepper, float8_layers)


def time_contender(contender: Contender) -> dict[str, Any]:
    step, steps, device, stepper, float8_layers = contender
    is_gpu, started = device.type != "cpu", time.perf_counter()
    step(steps[0])
    if is_gpu:
        torch.accelerator.synchronize()
    first_step = time.perf_counter() - started
    for batches in steps[1:WARMUP_STEPS]:
        if is_gpu:  # Reset before the last warm-up step, in which a CUDA graph allocates its memory.
            torch.accelerator.reset_peak_memory_stats()
        step(batches)
    seconds = _time_steps(step, steps[WARMUP_STEPS:], device)
    median = statistics.median(seconds)
    return {
        "step_ms": round(1e3 * median, 2),
        "step_ms_range": [round(1e3 * min(seconds), 2), round(1e3 * max(seconds), 2)],
        "tokens_per_second": round(sum(batch.tokens for batch in steps[0]) / median),
        "peak_memory_gib": round(torch.accelerator.max_memory_allocated() / GIB, 2) if is_gpu else None,
        "warmup_seconds": round(first_step, 2),
        "fp8_layers": stepper.converted.float8_layers if stepper else float8_layers,
        "fused_blocks": stepper.converted.fused_blocks if stepper else 0,
        "memory": stepper and stepper.converted.plan.to_dict()["memory"],
        "cuda_graph": bool(stepper and stepper.passes.cuda_graph and stepper.passes.cuda_graph.replays),
    }


def random_batches(model: PreTrainedModel, config: StepConfig, steps: int, packed: bool) -> list[list[Batch]]:
    generator, length = np.random.default_rng(config.seed), sequence_length(model, config)
    vocabulary = len(model.get_input_embeddings().get_parameter("weight"))
    rows = []
    for _ in range(steps * config.micro_batches * config.batch_size):
        cuts = np.unique(generator.integers(1, length, SAMPLES_PER_PACKED_ROW - 1 if packed else 0))
        rows.append([Sample("", part) for part in np.split(generator.integers(0, vocabulary, length), cuts)])
    size = config.batch_size
    batches = [make_batch(rows[at : at + size], packed, (size, length)) for at in range(0, len(rows), size)]
    return [batches[at : at + config.micro_batches] for at in range(0, len(batches), config.micro_batches)]


def _time_steps(step: Step, steps: list[list[Batch]], device: torch.device) -> list[float]:
    """Return each step's seconds by the device's clock, which adds no synchronization and counts idle gaps."""
    marks = [Timestamp(device)]
    for batches in steps:
        step(batches)
        marks.append(Timestamp(device))
    return [end.seconds_since(start) for start, end in pairwise(marks)]

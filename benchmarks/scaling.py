"""What the strategies cost each GPU.

python benchmarks/scaling.py calculate    # memory and traffic of 8B, 70B and 405B, as `fp8 inspect` has them
python benchmarks/scaling.py overhead     # a step under each strategy over NCCL, with one process; needs a GPU
python benchmarks/scaling.py one-rank     # the memory of one rank among others that do not exist; needs a GPU
"""

import argparse
import contextlib
import functools
import gc
import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate import init_empty_weights
from accelerate.state import AcceleratorState
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

from fp8cli.bench.measure import WARMUP_STEPS, Contender, random_batches, time_contender
from fp8cli.commands.rank import as_rank
from fp8cli.compat.sharded_loading import loading_shard
from fp8cli.distributed.rank_info import RankInfo
from fp8cli.distributed.ranks import Ranks
from fp8cli.planner.memory import GIB
from fp8cli.planner.planner import PlanRequest, resolve_request
from fp8cli.plans.plan import Plan
from fp8cli.training.config import StepConfig
from fp8cli.training.lora import add_adapters
from fp8cli.training.step.planning import plan_for_training, training_dtype
from fp8cli.training.step.results import StepResult
from fp8cli.training.step.stepper import Stepper

# Llama 3.1's width, MLP width, layers and heads.
SHAPES = {
    "8B": (4096, 14336, 32, 32),
    "70B": (8192, 28672, 80, 64),
    "405B": (16384, 53248, 126, 128),
    "8B, 8 layers": (4096, 14336, 8, 32),
}
CHECKPOINTED = {"activation_checkpointing": True}
CALCULATED = [
    ("8B", {"processes": 8, "strategy": "ddp", **CHECKPOINTED}),
    ("8B", {"processes": 8, "strategy": "fsdp"}),
    ("8B", {"processes": 32, "strategy": "hsdp", "num_machines": 4}),
    ("70B", {"processes": 16, "strategy": "fsdp", **CHECKPOINTED}),
    ("70B", {"processes": 64, "strategy": "fsdp", **CHECKPOINTED}),
    ("405B", {"processes": 256, "strategy": "fsdp", "batch_size": 2, **CHECKPOINTED}),
]
OVERHEADS = [
    ("8B, 8 layers", {}),
    ("8B, 8 layers", {"strategy": "ddp"}),
    ("8B, 8 layers", {"strategy": "fsdp", "float8_all_gather": False}),
    ("8B, 8 layers", {"strategy": "fsdp"}),
    ("8B, 8 layers", {"strategy": "fsdp", "cpu_offload": True}),
]
ONE_RANK = [
    ("8B", {"processes": 8, "strategy": "fsdp"}),
    ("8B", {"processes": 8, "strategy": "fsdp", "grad_accum": 2, "float8_all_gather": False, **CHECKPOINTED}),
    ("70B", {"processes": 16, "strategy": "fsdp", **CHECKPOINTED}),
    ("70B", {"processes": 8, "strategy": "fsdp", "lora": 16, **CHECKPOINTED}),
    ("70B", {"processes": 10, "strategy": "fsdp", **CHECKPOINTED}),
    ("405B", {"processes": 256, "strategy": "fsdp", "batch_size": 2, **CHECKPOINTED}),
]


class UncheckedStepper(Stepper):
    """Ranks that do not exist send no numbers that mean anything."""

    def drain(self) -> list[StepResult]:
        return []


def planned(shape: str, config: StepConfig, arch: str = "auto") -> tuple[Any, Plan, PlanRequest]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = dict(zip(names, SHAPES[shape], strict=True), vocab_size=128256, num_key_value_heads=8)
    request = resolve_request({"arch": arch}, "train", shape)
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=training_dtype(request.target))
    return model, plan_for_training(model, request, config), request


def calculate(rows: slice) -> None:
    print("| Model | GPUs | Strategy | Checkpointing | Memory | Traffic | Traffic, bf16 gather | Fewest GPUs |")
    for shape, flags in CALCULATED[rows]:
        on, off = (
            planned(shape, StepConfig(**flags, compile=True, float8_all_gather=gathers), "h100")[1].prediction
            for gathers in (True, False)
        )
        cells = [shape, flags["processes"], f"`{flags['strategy']}`", "yes" if CHECKPOINTED.keys() & flags else "no"]
        cells += [f"{x:.1f}" for x in (on.memory_gib, on.footprint.traffic_gib, off.footprint.traffic_gib)]
        print("|", " | ".join(map(str, [*cells, on.footprint.fewest_gpus])), "|")


def set_up(shape: str, flags: dict[str, Any], steps: int, stepper_class: type[Stepper] = Stepper) -> Contender:
    config = StepConfig(**flags)
    model, plan, request = planned(shape, config)
    device, dtype, parallel_config = (
        request.target.device,
        training_dtype(request.target),
        plan.prediction.footprint.parallel_config,
    )
    with (
        loading_shard(0, parallel_config.shards, dtype, device)
        if parallel_config.is_sharded
        else contextlib.nullcontext()
    ):
        for module in model.modules():
            for name, empty in list(module.named_parameters(recurse=False)):
                values = torch.empty_like(empty, device=device).normal_(empty.ndim == 1, 0.02)
                parameter = nn.Parameter(values)
                vars(parameter)["_is_hf_initialized"] = True  # as if it were loaded
                setattr(module, name, parameter)
    del values, parameter
    if config.lora:
        add_adapters(model, config)
    batches = random_batches(model, config, steps, packed=False)
    stepper = stepper_class(model, plan, request.target, config, ranks=Ranks())
    return Contender(functools.partial(stepper.step, lr=config.lr), batches, device, stepper, 0)


def two_steps(contender: Contender) -> dict[str, Any]:
    """The second is the first to run beside the optimizer's state."""
    try:
        for batches in contender.steps:
            torch.accelerator.reset_peak_memory_stats()
            contender.step(batches)
    except torch.OutOfMemoryError:
        return {"error": "out of GPU memory"}
    return {
        "peak_memory_gib": round(torch.accelerator.max_memory_allocated() / GIB, 2),
        "reserved_gib": round(torch.accelerator.max_memory_reserved() / GIB, 2),
        "allocator_retries": torch.accelerator.memory_stats()["num_alloc_retries"],
    }


@contextlib.contextmanager
def among_absent_ranks(size: int) -> Iterator[None]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def report(shape: str, flags: dict[str, Any], result: dict[str, Any]) -> None:
    print(json.dumps({"device": torch.cuda.get_device_name(), "shape": shape, "flags": flags, **result}), flush=True)
    AcceleratorState._reset_state(reset_partial_state=True)
    gc.collect()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_accumulated_memory_stats()


def overhead(rows: slice) -> None:
    for shape, flags in OVERHEADS[rows]:
        with as_rank(RankInfo()) if flags else contextlib.nullcontext():
            result = time_contender(set_up(shape, flags, WARMUP_STEPS + 10))
        report(shape, flags, result)


def one_rank(rows: slice) -> None:
    for shape, flags in ONE_RANK[rows]:
        with among_absent_ranks(flags["processes"]):
            result = two_steps(set_up(shape, flags, 2, UncheckedStepper))
        report(shape, flags, result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = {"calculate": calculate, "overhead": overhead, "one-rank": one_rank}
    parser.add_argument("what", choices=commands)
    parser.add_argument("--rows", type=int, nargs=2, default=(0, None), metavar=("FIRST", "END"), help="counted from 0")
    arguments = parser.parse_args()
    commands[arguments.what](slice(*arguments.rows))

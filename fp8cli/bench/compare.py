"""Runs the contenders one after another on one workload."""

import contextlib
import importlib.util
import logging
import multiprocessing
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any

import torch

from fp8cli.bench.measure import BenchJob, is_preset, measure
from fp8cli.bench.worker import load_libraries
from fp8cli.bench.workloads import CONTENDERS, PRESETS, peer_package
from fp8cli.errors import Fp8Error, UsageError, first_line, require_extra, suggest
from fp8cli.hf.tasks import own_task
from fp8cli.limits import MOST_BENCH_TOKENS
from fp8cli.planner.planner import PlanRequest, resolve_request
from fp8cli.settings import options_of, read_settings, subset, to_plain, without
from fp8cli.training.config import StepConfig
from fp8cli.training.output.record import versions
from fp8cli.training.step.planning import is_compiled, plan_for_training, sequence_length

log = logging.getLogger(__name__)

SCHEMA = 1


def make_job(model: str, step_flags: Mapping[str, Any], planning: Mapping[str, Any], steps: int) -> BenchJob:
    defaults = PRESETS[model].step if is_preset(model) else {}
    return BenchJob(model, StepConfig(**{**defaults, **read_settings(StepConfig, step_flags)}), dict(planning), steps)


def compare(
    model: str, step_flags: Mapping[str, Any], planning: Mapping[str, Any], steps: int, only: Sequence[str]
) -> dict[str, Any]:
    """Time each contender in a fresh process, and return the report that `fp8 bench --json` prints."""
    job = make_job(model, step_flags, planning, steps)
    config = job.config
    request = resolve_request(planning, "train", model)
    target = request.target
    names = _contenders(only, is_compiled(config, target), request)
    meta_model = job.build("meta", torch.bfloat16)
    if own_task(meta_model) != "causal":
        raise Fp8Error(
            f"fp8 bench takes causal language models, and this is a {type(meta_model).__name__}. Name another."
        )
    if steps * config.rows_per_step * sequence_length(meta_model, config) > MOST_BENCH_TOKENS:
        raise UsageError(
            f"These steps would hold more than the limit of {MOST_BENCH_TOKENS:,} tokens. "
            "Lower --steps, --grad-accum, --batch-size or --seq-len."
        )
    if config.lora:
        require_extra("peft", "lora", "--lora")
    plan = plan_for_training(meta_model, request, config)

    results = []
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in names]
        # All workers do their imports at once, and are idle before anything is timed.
        loadings = [worker.submit(load_libraries, name) for name, worker in zip(names, workers, strict=True)]
        wait(loadings)
        for name, worker, loading in zip(names, workers, loadings, strict=True):
            log.info("Timing %s: %s.", name, CONTENDERS[name])
            try:
                loading.result()
                result = worker.submit(measure, job, name).result()
                if "step_ms" in result:  # Log it at once, in case the benchmark is stopped.
                    memory = f", {result['peak_memory_gib']} GiB" if result["peak_memory_gib"] else ""
                    log.info("%s: %.1f ms a step%s.", name, result["step_ms"], memory)
            except Exception as error:  # One contender's failure must not lose the others' results.
                log.debug("%s failed", name, exc_info=True)
                result = {"error": first_line(error)}
            results.append({"name": name, **result})
            worker.shutdown()
    recorded = subset(to_plain(config), options_of(StepConfig, bench=True, in_bench_report=True))
    return {
        "schema": SCHEMA,
        "model": model,
        "device": target.gpu.name if target.gpu else "cpu",
        "arch": plan.arch,
        "emulated": plan.emulated,
        "recipe": plan.recipe,
        "versions": versions("torchao", *filter(None, map(peer_package, names)), *["peft"] * bool(config.lora)),
        "batch_size": config.batch_size,
        "seq_len": sequence_length(meta_model, config),
        "grad_accum": config.micro_batches,
        "lora": config.lora,
        **without(recorded, "batch_size", "seq_len", "grad_accum"),
        "steps": steps,
        "predicted_speedup": plan.predicted_speedup,
        "predicted_memory_gib": plan.prediction.memory_gib,
        "results": results,
    }


def _contenders(only: Sequence[str], compiled: bool, request: PlanRequest) -> list[str]:
    has_torchao = importlib.util.find_spec("torchao") is not None
    for name in only:
        if name not in CONTENDERS:
            raise UsageError(f"--only '{name}' is not a contender. {suggest(name, CONTENDERS)}")
        if (package := peer_package(name)) and importlib.util.find_spec(package) is None:
            raise Fp8Error(f"--only {name} needs {package}. Run: pip install {package}")
    wanted = set(only) or {"bf16-eager", "fp8-bf16", "fp8"}
    if compiled and not only:
        wanted |= {"bf16-compiled", "fp8-eager"}
        if has_torchao:
            peer = "torchao-rowwise" if request.recipe.name == "rowwise" else "torchao"
            wanted |= {peer, f"{peer}-head"} if request.options.head == "fp8" else {peer}
        else:
            log.info("torchao is not installed, so it is not timed.")
    return [name for name in CONTENDERS if name in wanted]

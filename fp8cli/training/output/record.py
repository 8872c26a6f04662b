"""Builds the contents of run.json at the start of a run."""

import contextlib
import platform
import secrets
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from fp8cli import __version__
from fp8cli.hardware.archs import dtype_name
from fp8cli.plans.options import LayerOptions
from fp8cli.settings import options_of, subset, to_plain
from fp8cli.training.config import TrainConfig
from fp8cli.training.job import Job
from fp8cli.training.resuming import INPUTS, absolute, absolute_input
from fp8cli.training.step.stepper import Stepper


def versions(*others: str) -> dict[str, str]:
    """Return the versions of Python, the main packages and any `others` that are installed."""
    found = {"fp8cli": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("triton", "transformers", "accelerate", *others):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def describe_run(job: Job, stepper: Stepper, steps: int, rows: int, output: Path) -> dict[str, Any]:
    config, plan, target = job.config, job.plan, job.request.target
    settings = subset(to_plain(config), options_of(TrainConfig, in_run_record=True))
    options = subset(to_plain(plan.options), options_of(LayerOptions))
    resolved = {"steps": steps, "grad_accum": config.micro_batches, "lora_alpha": config.alpha, "output": str(output)}
    resolved |= {"epochs": config.epochs or (None if config.steps else 1.0)}
    resolved |= {"emulate": target.emulated and target.gpu is not None}
    classifier = (
        {"classes": list(job.model.classes), "pad_token_id": job.model.tokenizer.pad_token_id}
        if job.model.classes
        else {}
    )
    return {
        "status": "running",
        "id": secrets.token_hex(8),
        "started": job.started.isoformat(timespec="seconds"),
        "config": settings | options | resolved,
        "paths": {name: absolute_input(settings[name]) for name in INPUTS if getattr(config, name)},
        "plan_file": absolute(job.request.saved.source) if job.request.saved else None,
        "versions": versions(*["peft"] * bool(config.lora)),
        "device": target.gpu.name if target.gpu else "cpu",
        "dtype": dtype_name(stepper.model.dtype),
        "arch": plan.arch,
        "emulated": plan.emulated,
        "recipe": plan.recipe if plan.float8_layers else "bf16",
        "centers_head": plan.centers_head,
        "world_size": stepper.parallel.accelerator.num_processes,
        "strategy": stepper.parallel.config.strategy,
        "shards": stepper.parallel.config.shards,
        "global_batch_size": config.rows_per_step,
        "task": config.task,
        **classifier,
        **({"base": absolute(job.model.base), "lora_settings": job.model.lora_settings} if config.lora else {}),
        "packing": stepper.loss.packing.value,
        "data_format": job.data_format,
        "stop_tokens": sorted(job.corpus.report.stop_tokens),
        "data": job.corpus.facts() | {"rows": rows},
        **({"eval_data": job.held_out.facts()} if job.held_out else {}),
        "fp8_layers": 0,
    }

"""Measures a LoRA step under each kind of setting, beside the planner's estimate. Needs a GPU.

python benchmarks/lora_settings.py --model 8b-8
"""

import argparse
import functools
import gc
import json
from typing import Any

import torch

from fp8cli.bench.measure import WARMUP_STEPS, BenchJob, Contender, random_batches, time_contender
from fp8cli.bench.workloads import PRESETS
from fp8cli.planner.planner import resolve_request
from fp8cli.training.config import StepConfig
from fp8cli.training.lora import adapted_copy, add_adapters
from fp8cli.training.step.planning import plan_for_training
from fp8cli.training.step.stepper import Stepper

STEPS = 10
# Each has options of `fp8 train`, and the contents of --lora-config.
ROWS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "plain": ({}, {}),
    "q_proj and v_proj": ({"lora_targets": ("q_proj", "v_proj")}, {}),
    "dropout": ({"lora_dropout": 0.05}, {}),
    "rsLoRA, ranks by layer": ({}, {"use_rslora": True, "rank_pattern": {"k_proj": 8, "down_proj": 32}}),
    "modules to save": ({}, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "head as a target": ({"lora_targets": ("all-linear", "lm_head")}, {}),
    "DoRA": ({}, {"use_dora": True}),
}


def measure(preset: str, options: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    config, request = StepConfig(seq_len=2048, batch_size=4, lora=16, **options), resolve_request({}, "train")
    job = BenchJob(preset, config, {}, STEPS)
    meta_model, model = (job.build(device, torch.bfloat16) for device in ("meta", "cuda"))
    plan = plan_for_training(meta_model, request, config, adapted=adapted_copy(meta_model, config, "causal", settings))
    batches = random_batches(model, config, WARMUP_STEPS + STEPS, packed=False)
    add_adapters(model, config, settings=settings)
    stepper = Stepper(model, plan, request.target, config)
    found = time_contender(Contender(functools.partial(stepper.step, lr=1e-5), batches, model.device, stepper, 0))
    predicted = {"predicted_ms": round(1e3 * plan.prediction.seconds, 1), "predicted_gib": plan.prediction.memory_gib}
    return {name: found[name] for name in ("step_ms", "peak_memory_gib", "fused_blocks", "cuda_graph")} | predicted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="8b-8")
    parser.add_argument("--rows", choices=ROWS, nargs="+", default=list(ROWS))
    arguments = parser.parse_args()
    for name in arguments.rows:
        result = measure(arguments.model, *ROWS[name])
        print(json.dumps({"row": name, "device": torch.cuda.get_device_name(), **result}), flush=True)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()

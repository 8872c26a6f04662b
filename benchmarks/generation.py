"""Times `generate` on a model that a plugin has converted, against an unconverted copy. Needs a GPU.

Generation waits for the host, whose speed drifts, so the models take turns in one process.
"""

import argparse
import copy
import json
import statistics
import time
from typing import Any

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import fp8cli
from fp8cli.bench.workloads import PRESETS


def seconds_to_generate(model: Any, prompts: torch.Tensor, tokens: int) -> float:
    start = time.perf_counter()
    model.generate(input_ids=prompts, min_new_tokens=tokens, max_new_tokens=tokens).cpu()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=PRESETS)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--stored", action="store_true", help="give each copy LoRA, and the plugin --lora-base fp8")
    flags = parser.parse_args()
    with torch.device("cuda"):
        plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(**PRESETS[flags.shape].config), dtype="bfloat16")
        prompts = torch.randint(plain.config.vocab_size, (flags.batch_size, 32))
        if flags.stored:
            plain = get_peft_model(plain, LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))
    models = {"bf16": plain.eval(), "plugin": copy.deepcopy(plain), "float8": copy.deepcopy(plain)}
    fp8cli.convert(models["float8"])
    with fp8cli.patch(**({"lora_base": "fp8", "layers": "all"} if flags.stored else {})):
        Accelerator().prepare(models["plugin"])
        times: dict[str, list[float]] = {name: [] for name in models}
        for _ in range(1 + flags.rounds):
            for name, model in models.items():
                times[name].append(seconds_to_generate(model, prompts, flags.tokens))
    for name, own in times.items():
        ratios = [a / b for a, b in zip(own[1:], times["bf16"][1:], strict=True)]
        result = {"row": name, "device": torch.cuda.get_device_name(), **vars(flags)}
        result["ms"] = 1000 * statistics.median(own[1:])
        print(json.dumps(result | {"against_bf16": statistics.median(ratios), "range": [min(ratios), max(ratios)]}))


if __name__ == "__main__":
    main()

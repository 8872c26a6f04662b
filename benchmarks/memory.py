"""Peak memory of fp8 export, at Llama-3-70B's widths with 2 and with 6 layers. Needs no GPU.

python benchmarks/memory.py WORK_DIR
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

SEVENTY_B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}


def write_wide_model(work: Path, layers: int) -> None:
    """Random weights, and a LoRA adapter of rank 16 for them."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device("meta"):
        config = LlamaConfig(vocab_size=128256, num_hidden_layers=layers, **SEVENTY_B)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.normal_(std=0.02)
    model.save_pretrained(work / "base", max_shard_size="5GB")
    model.name_or_path = str(work / "base")
    adapted = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(work / "adapter", save_embedding_layers=False)


def apart(function: Callable[..., None], *arguments: object) -> None:
    """In another process: a child's peak starts from its parent's size."""
    process = multiprocessing.Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{function.__name__} failed.")


def measure(label: str, *arguments: object) -> None:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "fp8cli", *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed.")
    print(f"{label}: peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {time.perf_counter() - started:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    work = parser.parse_args().work.resolve()
    work.mkdir(parents=True)
    for layers in (2, 6):
        apart(write_wide_model, work, layers)
        for name in ("bf16", "fp8-dynamic", "fp8-block"):
            measure(f"{layers} layers, {name}", "export", work / "adapter", "-o", work / "out", "--format", name)
            shutil.rmtree(work / "out")
        shutil.rmtree(work / "base")


if __name__ == "__main__":
    main()

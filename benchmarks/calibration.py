"""Sets the cost model's predictions beside measured steps, on whole models with random weights. Needs an 80 GB GPU.

python benchmarks/calibration.py measure FILE    # times compiled bf16 and fp8 train, and adds a line for each shape
python benchmarks/calibration.py compare FILE    # needs no GPU
"""

import argparse
import gc
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from fp8cli.bench.compare import make_job
from fp8cli.bench.measure import set_up, time_contender
from fp8cli.hardware.target import resolve_target
from fp8cli.hf.loading import build_model
from fp8cli.planner.planner import make_plan, resolve_request

SEQ_LEN = 2048
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_SIZES += ("head_dim", "vocab_size", "tie_word_embeddings")
# The model's type and sizes, the rows of a step, and LoRA's rank.
FITTED = {
    "Qwen2.5-0.5B": ("qwen2", (896, 4864, 24, 14, 2, 64, 151936, True), 4, None),
    "Llama-3.2-1B": ("llama", (2048, 8192, 16, 32, 8, 64, 128256, True), 4, None),
    "Qwen2.5-1.5B": ("qwen2", (1536, 8960, 28, 12, 2, 128, 151936, True), 4, None),
    "Llama-3-8B": ("llama", (4096, 14336, 32, 32, 8, 128, 128256, False), 2, None),
    "Llama-3-8B, LoRA": ("llama", (4096, 14336, 32, 32, 8, 128, 128256, False), 4, 16),
    "SmolLM2-135M": ("llama", (576, 1536, 30, 9, 3, 64, 49152, True), 4, None),
}
HELD_OUT = {
    "Llama-3.2-3B": ("llama", (3072, 8192, 28, 24, 8, 128, 128256, True), 4, None),
    "Qwen3-4B": ("qwen3", (2560, 9728, 36, 32, 8, 128, 151936, True), 2, None),
    "Mistral-7B": ("mistral", (4096, 14336, 32, 32, 8, 128, 32768, False), 2, None),
}
SHAPES = FITTED | HELD_OUT


def config_of(name: str) -> Any:
    model_type, sizes, *_ = SHAPES[name]
    return AutoConfig.for_model(model_type, max_position_embeddings=8192, **dict(zip(_SIZES, sizes, strict=True)))


def measure(name: str) -> dict[str, Any]:
    *_, rows, lora = SHAPES[name]
    line: dict[str, Any] = {"shape": name, "card": resolve_target("auto").card.name}
    with tempfile.TemporaryDirectory() as folder:
        config_of(name).save_pretrained(folder)
        job = make_job(folder, {"batch_size": rows, "seq_len": SEQ_LEN, "lora": lora}, {}, steps=5)
        for contender in ("bf16-compiled", "fp8"):
            torch.cuda.reset_peak_memory_stats()
            line[contender] = time_contender(set_up(job, contender))
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    return line


def predicted_and_measured(line: dict[str, Any]) -> list[tuple[float, float]]:
    """Of the speed-up, and of the peak memory."""
    name, ours = line["shape"], line["fp8"]
    *_, rows, lora = SHAPES[name]
    model = build_model(config_of(name), "meta", torch.bfloat16)
    plan = make_plan(model, resolve_request({"arch": line["card"], "tokens": rows * SEQ_LEN, "lora": lora}, "inspect"))
    return [
        (plan.predicted_speedup, line["bf16-compiled"]["step_ms"] / ours["step_ms"]),
        (plan.prediction.memory_gib, ours["peak_memory_gib"]),
    ]


def compare(line: dict[str, Any]) -> str:
    name, rows, pairs = line["shape"], SHAPES[line["shape"]][2], predicted_and_measured(line)
    cells = [f"{predicted:.2f} | {measured:.2f} | {predicted / measured - 1:+.0%}" for predicted, measured in pairs]
    return f"| {name}{' (held out)' * (name in HELD_OUT)} | {rows * SEQ_LEN} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["measure", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments = parser.parse_args()
    for name in arguments.shapes if arguments.what == "measure" else ():
        line = measure(name)
        with arguments.file.open("a") as file:
            print(json.dumps(line), file=file)
    print("| Shape | Tokens | Speed-up: predicted | Measured | Error | GiB: predicted | Measured | Error |")
    for text in arguments.file.read_text().splitlines():
        if (line := json.loads(text))["shape"] in arguments.shapes:
            print(compare(line))


if __name__ == "__main__":
    main()

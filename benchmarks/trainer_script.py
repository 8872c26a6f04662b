"""An ordinary Trainer script, which knows nothing of float8. trainer.py times it with and without `fp8 run`."""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

WARM_UP_STEPS = 3


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.step_ends.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=json.loads)
    parser.add_argument("result", type=Path)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--seq-len", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--compile", action="store_true")
    flags = parser.parse_args()

    has_gpu, steps = torch.cuda.is_available(), WARM_UP_STEPS + flags.steps
    torch.manual_seed(0)
    with torch.device("cuda" if has_gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**flags.config), dtype=torch.bfloat16)
    rows = torch.randint(model.config.vocab_size, (steps * flags.batch_size, flags.seq_len))
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=flags.batch_size,
            max_steps=steps,
            bf16=True,
            use_cpu=not has_gpu,
            torch_compile=flags.compile,
            save_strategy="no",
            disable_tqdm=True,
        )
        data: Any = [{"input_ids": row, "labels": row} for row in rows]
        loss = Trainer(model, arguments, train_dataset=data, callbacks=[clock]).train().training_loss

    times = [1000 * (end - start) for start, end in itertools.pairwise(clock.step_ends[WARM_UP_STEPS - 1 :])]
    result = {
        "device": torch.cuda.get_device_name() if has_gpu else "CPU",
        "ms": statistics.median(times),
        "ms_range": [min(times), max(times)],
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if has_gpu else 0.0,
        "loss": loss,
    }
    flags.result.write_text(json.dumps(result))


if __name__ == "__main__":
    main()

"""Measures how long a checkpoint holds `fp8 train` up, against one copy of as many bytes to pinned host memory.

    python benchmarks/checkpoints.py WORK_DIR --model 8b-8

Needs a GPU, and disk space for ten times the model. The run is a real one, on random weights and tokens. A save's
hold-up is the time that the steps around it take beyond as many ordinary steps.
"""

import argparse
import json
import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, PreTrainedTokenizerFast

from fp8cli.bench.workloads import PRESETS
from fp8cli.cli import app
from fp8cli.hf.loading import build_model
from fp8cli.training.memory.host import pinned_zeros
from fp8cli.training.output.record import versions
from fp8cli.training.step.stepper import Stepper

SEQ_LEN, ROWS = 2048, 4
BEFORE, AFTER = 2, 4  # the steps around a save


def write_inputs(work: Path, preset: str) -> None:
    config = AutoConfig.for_model(**PRESETS[preset].config)
    build_model(config, "cuda", torch.bfloat16).save_pretrained(work / "model")
    words = Tokenizer(models.WordLevel({str(token): token for token in range(100)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(work / "model")
    rows = np.random.default_rng(0).integers(0, config.vocab_size, (64 * ROWS, SEQ_LEN))
    (work / "train.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    torch.cuda.empty_cache()


def copy_seconds(size: int) -> float:
    source, times = torch.empty(size, dtype=torch.uint8, device="cuda"), []
    target = pinned_zeros((size,), torch.uint8, source.device)
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", choices=PRESETS, default="8b-8")
    parser.add_argument("--every", type=int, default=550, help="steps between saves; more than a write takes")
    parser.add_argument("--saves", type=int, default=2)
    arguments = parser.parse_args()
    work, every = arguments.work, arguments.every
    write_inputs(work, arguments.model)
    starts, is_writing, take_step = [], [], Stepper.step

    def timed_step(*given: Any) -> Any:
        starts.append(time.perf_counter())
        is_writing.append((work / "run" / "checkpoints" / ".writing").exists())
        return take_step(*given)

    Stepper.step = timed_step
    command = ["train", work / "model", "--data", work / "train.jsonl", "-o", work / "run", "--lr", 1e-6]
    command += ["--seq-len", SEQ_LEN, "--batch-size", ROWS, "--save-every", every, "--keep-checkpoints", 1]
    if app([*map(str, command), "--steps", str(every * arguments.saves + 2 * AFTER)], standalone_mode=False):
        raise SystemExit("The run failed.")

    seconds = [end - start for start, end in pairwise(starts)]
    quiet, busy = (
        [x for x, flag in zip(seconds, is_writing, strict=False) if flag == state] for state in (False, True)
    )
    step, saves = statistics.median(quiet), range(every, len(seconds), every)
    held_up = [sum(seconds[at - BEFORE : at + AFTER]) - (BEFORE + AFTER) * step for at in saves]
    size = sum(path.stat().st_size for path in max((work / "run" / "checkpoints").iterdir()).iterdir())
    copy = copy_seconds(size)
    result = {"model": arguments.model, "device": torch.cuda.get_device_name(), "checkpoint_gb": size / 1e9}
    result |= {"copy_seconds": copy, "held_up_seconds": held_up, "worst_ratio": max(held_up) / copy}
    result |= {"step_seconds": step, "mean_step_seconds_while_writing": statistics.mean(busy)}
    result |= {"write_seconds": sum(busy) / max(len(saves) - 1, 1), "versions": versions()}
    print(json.dumps(result))


if __name__ == "__main__":
    main()

"""Peak memory of whole commands as their input grows. Needs no GPU.

python benchmarks/memory.py data WORK_DIR      # fp8 train on 100 MB and on 1 GB, in each format
python benchmarks/memory.py export WORK_DIR    # fp8 export of Llama-3-70B's widths, with 2 and with 6 layers
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECORD = 2000  # characters
SEVENTY_B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}


def texts(megabytes: int, length: int) -> Iterator[str]:
    """Python's standard library, over and over."""
    source = "".join(
        path.read_text(errors="ignore") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    )
    pieces = [source[start : start + length] for start in range(0, len(source), length)]
    for number, piece in enumerate(itertools.islice(itertools.cycle(pieces), megabytes * 10**6 // length)):
        yield f"{number} {piece}"


def write_data(path: Path, megabytes: int, length: int = RECORD) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"text": list(texts(megabytes, length))}), path)  # one row group
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([text] for text in itertools.chain(["text"], texts(megabytes, length)))
        elif path.suffix == ".txt":
            file.writelines(texts(megabytes, length))
        else:
            for text in texts(megabytes, length):
                turns = [
                    {"role": "user", "content": text[: length // 4]},
                    {"role": "assistant", "content": text[length // 4 :]},
                ]
                file.write(json.dumps({"messages": turns} if path.stem == "chat" else {"text": text}) + "\n")


def write_small_model(folder: Path) -> None:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)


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
    parser.add_argument("what", choices=["data", "export"])
    parser.add_argument("work", type=Path)
    parser.add_argument("--files", nargs="+", default=["chat.jsonl", "text.txt", "text.csv", "text.parquet"])
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    work.mkdir(parents=True)
    os.environ["FP8_CACHE"] = str(work / "cache")
    if arguments.what == "data":
        apart(write_small_model, work / "model")
        for name, megabytes in itertools.product(arguments.files, (100, 1000)):
            apart(write_data, work / name, megabytes)
            flags = ["--steps", 2, "--seq-len", 256, "--batch-size", 1, "-o", work / "run", "--overwrite"]
            measure(f"{name}, {megabytes} MB", "train", work / "model", "--data", work / name, *flags)
            (work / name).unlink()
        return
    for layers in (2, 6):
        apart(write_wide_model, work, layers)
        for name in ("bf16", "fp8-dynamic", "fp8-block"):
            measure(f"{layers} layers, {name}", "export", work / "adapter", "-o", work / "out", "--format", name)
            shutil.rmtree(work / "out")
        shutil.rmtree(work / "base")


if __name__ == "__main__":
    main()

"""How fast data becomes rows of tokens, against the bare tokenizer, and how fast it comes from the cache. Needs no GPU.

python benchmarks/tokenizing.py WORK_DIR [--megabytes 1000] [--files text.jsonl text.txt chat.jsonl]

The bare tokenizer is the faster of transformers' batch call and the `encode_batch` beneath it, on all cores, on texts
that are already in memory. Its ids are not stored. Each start is a fresh process, timed after its imports.
"""

import argparse
import contextlib
import csv
import datetime
import itertools
import json
import multiprocessing
import os
import shutil
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BARE_MEGABYTES, BATCH = 100, 1024


def texts(megabytes: int, length: int) -> Iterator[str]:
    """Python's standard library, over and over."""
    source = "".join(
        path.read_text(errors="ignore") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    )
    pieces = [source[start : start + length] for start in range(0, len(source), length)]
    for number, piece in enumerate(itertools.islice(itertools.cycle(pieces), megabytes * 10**6 // length)):
        yield f"{number} {piece}"


def write_data(path: Path, megabytes: int, length: int) -> None:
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


def bare_rate(model: Path, megabytes: int, length: int) -> float:
    """In MB a second."""
    from transformers import AutoTokenizer

    tokenizer, own = AutoTokenizer.from_pretrained(model), list(texts(megabytes, length))
    calls = (
        lambda batch: tokenizer(batch, add_special_tokens=False, return_attention_mask=False, verbose=False).input_ids,
        lambda batch: [x.ids for x in tokenizer.backend_tokenizer.encode_batch(batch, add_special_tokens=False)],
    )
    seconds = []
    for call in calls:
        started = time.perf_counter()
        for start in range(0, len(own), BATCH):
            call(own[start : start + BATCH])
        seconds.append(time.perf_counter() - started)
    return megabytes / min(seconds)


def start(model: Path, data: Path) -> tuple[float, float]:
    """The seconds from the settings to the first batch, and the peak GB of this process and its workers together."""
    from fp8cli.planner.planner import resolve_request
    from fp8cli.training.batching.batches import Position
    from fp8cli.training.config import merge_settings
    from fp8cli.training.job import prepare

    peak, process = [0], psutil.Process()

    def watch() -> None:
        while True:
            with contextlib.suppress(psutil.Error):  # Shared pages count once in the sum of the proportional sizes.
                peak[0] = max(peak[0], sum(x.memory_full_info().pss for x in (process, *process.children())))
            time.sleep(2)

    threading.Thread(target=watch, daemon=True).start()
    config, _ = merge_settings({}, {"model": str(model), "data": data, "seq_len": 2048})
    request, started = resolve_request({"recipe": "bf16"}, "train", str(model)), time.perf_counter()
    with contextlib.ExitStack() as resources:
        job = prepare(config, request, datetime.datetime.now(), resources)
        job.corpus.facts()
        next(job.batcher(job.corpus, can_pack=True).steps(1, 0, Position()))
    return time.perf_counter() - started, peak[0] / 1e9


def in_a_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--files", nargs="+", default=["text.jsonl", "text.txt", "chat.jsonl"])
    parser.add_argument("--megabytes", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--record", type=int, default=2000, help="characters")
    parser.add_argument("--model", type=Path, help="a folder with a config and a tokenizer; default: SmolLM2's")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    work.mkdir(parents=True)
    os.environ["FP8_CACHE"] = str(work / "cache")
    if not (model := arguments.model):
        in_a_fresh_process(write_small_model, model := work / "model")
    for name, megabytes in itertools.product(arguments.files, arguments.megabytes):
        in_a_fresh_process(write_data, work / name, megabytes, arguments.record)
        bare = in_a_fresh_process(bare_rate, model, min(megabytes, BARE_MEGABYTES), arguments.record)
        (first, peak), (cached, _) = (in_a_fresh_process(start, model, work / name) for _ in range(2))
        row = {"file": name, "megabytes": megabytes, "record": arguments.record, "cores": len(os.sched_getaffinity(0))}
        measures = {"bare_mb_per_s": bare, "mb_per_s": megabytes / first, "ratio": megabytes / first / bare}
        measures |= {"first_s": first, "cached_s": cached, "peak_gb": peak}
        print(json.dumps(row | {key: round(value, 2) for key, value in measures.items()}), flush=True)
        (work / name).unlink()
        shutil.rmtree(work / "cache")


if __name__ == "__main__":
    main()

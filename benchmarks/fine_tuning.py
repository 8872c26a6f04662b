"""Fine-tunes pretrained models in bf16 and with the defaults, and compares the held-out losses of the saved weights.

    python benchmarks/fine_tuning.py WORK_DIR --seeds 0 1 2

The task is to write the docstring of a function of Python's standard library, given its name and signature. Each run
is `fp8 train`, and its output is judged by plain transformers in bf16. Without a GPU, an H100's float8 is emulated.
Results gather in WORK_DIR/results.jsonl, so several of these scripts can share the runs between them.
"""

import argparse
import ast
import functools
import itertools
import json
import random
import shutil
import statistics
import sysconfig
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8cli.cli import app
from fp8cli.float8 import scaled_mm
from fp8cli.kernels.cast import tensorwise
from fp8cli.kernels.optim import adamw
from fp8cli.training import loading

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
METHODS = {"whole": ["--lr", "1e-4"], "lora": ["--lora", "16", "--lr", "5e-4"]}
VARIANTS = {"bf16": ["--recipe", "bf16"], "defaults": []}
HELD_OUT_MODULES = 0.1
SHORTEST, LONGEST = 80, 500  # characters of a docstring


def docstrings(path: Path) -> list[dict[str, str]]:
    functions = [x for x in ast.walk(ast.parse(path.read_bytes())) if isinstance(x, ast.FunctionDef)]
    return [
        {"prompt": f"Document {path.stem}.{x.name}({ast.unparse(x.args)}).\n", "completion": text}
        for x in functions
        if SHORTEST <= len(text := ast.get_docstring(x) or "") <= LONGEST
    ]


def write_data(work: Path) -> None:
    """Write train.jsonl and eval.jsonl, which share no module."""
    library = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3"}
    files = sorted(path for path in library.rglob("*.py") if not left_out & set(path.relative_to(library).parts))
    random.Random(0).shuffle(files)
    split = round(HELD_OUT_MODULES * len(files))
    for name, part in (("eval", files[:split]), ("train", files[split:])):
        records = [record for path in part for record in docstrings(path)]
        random.Random(0).shuffle(records)
        (work / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def compute_as_on_a_gpu() -> torch.library.Library:
    """Make a CPU run keep its weights in bf16, as a GPU run does, and speed it up. Keep the result alive."""
    loading.training_dtype = lambda _target: torch.bfloat16
    scaled_mm.emulated_scaled_mm = _scaled_mm
    adamw.mix = torch.compile(adamw.mix, dynamic=True)
    adamw.round_stochastically = torch.compile(adamw.round_stochastically, dynamic=True)
    tensorwise.multiplied = torch.compile(tensorwise.multiplied, dynamic=True)
    # Few CPUs have fast bf16 GEMMs. A float32 GEMM with a rounded result computes what a GPU's tensor cores do.
    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "addmm"):
        library.impl(name, functools.partial(_in_float32, getattr(torch.ops.aten, name).out), "CPU")
    F.scaled_dot_product_attention = functools.partial(_attend_in_float32, F.scaled_dot_product_attention)
    return library


def _attend_in_float32(attend: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> Any:
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.float()
    return attend(query.float(), key.float(), value.float(), attn_mask, **options).to(query.dtype)


def _in_float32(gemm: Any, *operands: torch.Tensor, **factors: float) -> torch.Tensor:
    out = gemm(*(x.float() for x in operands), **factors, out=torch.empty(0))
    return out.to(operands[0].dtype)


def _scaled_mm(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, dtype: torch.dtype, _arch: str) -> Any:
    out = (_as_float32(a) @ _as_float32(b.t()).t()).mul_(scale_a * scale_b)
    return (out if bias is None else out.add_(bias)).to(dtype)


def _as_float32(x: torch.Tensor) -> torch.Tensor:
    return _values_of(x.dtype).index_select(0, x.view(torch.uint8).flatten().int()).view(x.shape)


@functools.cache
def _values_of(dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(256, dtype=torch.uint8).view(dtype).float()


@torch.no_grad()
def held_out_loss(folder: Path | str, data: Path) -> float:
    """Return the loss of the completions and their end tokens. transformers loads an adapter's folder through peft."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    total, count = 0.0, 0
    for line in data.read_text().splitlines():
        prompt, completion = json.loads(line).values()
        given, answer = tokenizer([prompt, completion + tokenizer.eos_token], add_special_tokens=False).input_ids
        ids = torch.tensor(given + answer, device=model.device)
        logits = model(ids[None, :-1], logits_to_keep=len(answer)).logits[0].float()
        total += F.cross_entropy(logits, ids[len(given) :], reduction="sum").item()
        count += len(answer)
    return total / count


def measure(work: Path, model: str, method: str, variant: str, seed: int, steps: int) -> None:
    output = work / f"{Path(model).name}-{method}-{variant}-{seed}"
    try:
        output.mkdir()  # Whoever makes the folder takes the run.
    except FileExistsError:
        return
    command = ["train", model, "--data", work / "train.jsonl", "-o", output / "run", "--seed", seed, "--steps", steps]
    command += ["--seq-len", 384, "--batch-size", 2, "--warmup", 0.1, *METHODS[method], *VARIANTS[variant]]
    if app([*map(str, command), *["--arch", "h100"] * (not torch.cuda.is_available())], standalone_mode=False):
        raise SystemExit(f"{output} failed.")
    record = json.loads((output / "run" / "run.json").read_text())
    result = {"model": model, "method": method, "variant": variant, "seed": seed, "steps": steps}
    result |= {name: record[name] for name in ("device", "dtype", "recipe", "fp8_layers", "versions")}
    result["held_out_loss"] = held_out_loss(output / "run", work / "eval.jsonl")
    with (work / "results.jsonl").open("a") as file:
        file.write(json.dumps(result) + "\n")
    shutil.rmtree(output / "run")


def report(results: Path) -> None:
    losses: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for result in map(json.loads, results.read_text().splitlines()):
        losses[result["model"], result["method"]][result["variant"]].append(result["held_out_loss"])
    for (model, method), by_variant in sorted(losses.items()):
        for variant, values in sorted(by_variant.items()):
            mean = statistics.mean(values)
            change = mean / statistics.mean(by_variant.get("bf16", values)) - 1
            spread = f"spread {(max(values) - min(values)) / mean:.2%} over {len(values)} seeds"
            print(f"{model}, {method}, {variant}: {mean:.4f} ({change:+.2%}), {spread}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--methods", choices=METHODS, nargs="+", default=list(METHODS))
    parser.add_argument("--variants", choices=VARIANTS, nargs="+", default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    if not work.exists():
        work.mkdir(parents=True)
        write_data(work)
    _gemms = None if torch.cuda.is_available() else compute_as_on_a_gpu()
    for seed, *setting in itertools.product(arguments.seeds, arguments.models, arguments.methods, arguments.variants):
        measure(work, *setting, seed, arguments.steps)
    report(work / "results.jsonl")


if __name__ == "__main__":
    main()
